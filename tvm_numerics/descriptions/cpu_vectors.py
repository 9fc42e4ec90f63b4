"""The vector units of CPUs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class VectorUnit:
    """A CPU has the unit if LLVM gives it all of `features`.

    `byte_shuffles` names, by the bytes that it handles, each LLVM intrinsic that looks bytes up in
    a table of 16. On x86 each 16 bytes of indices have their own copy of the table. `float_permute`
    names the one that looks up a register of 16 float32 by the low four bits of each index.
    """

    name: str
    features: frozenset[str]
    bytes: int
    registers: int
    byte_shuffles: tuple[tuple[int, str], ...] = ()
    converts_float16: bool = False
    has_fma: bool = False
    float_permute: str = ""


_PSHUFB = ((16, "llvm.x86.ssse3.pshuf.b.128"), (32, "llvm.x86.avx2.pshuf.b"))
_VPERMPS = "llvm.x86.avx512.permvar.sf.512"
_TBL = ((16, "llvm.aarch64.neon.tbl1"),)
_AVX2 = frozenset({"avx2", "fma", "f16c"})

# Best first. The last needs nothing: LLVM splits its vectors into whatever the CPU has.
VECTOR_UNITS = {
    unit.name: unit
    for unit in (
        VectorUnit("avx512", _AVX2 | {"avx512bw"}, 64, 32, _PSHUFB, True, True, _VPERMPS),
        VectorUnit("avx2", _AVX2, 32, 16, _PSHUFB, True, True),
        VectorUnit("neon", frozenset({"neon", "aarch64"}), 16, 32, _TBL, True, True),
        VectorUnit("ssse3", frozenset({"ssse3"}), 16, 16, _PSHUFB[:1]),
        VectorUnit("portable", frozenset(), 16, 16),
    )
}
