"""The C++ of each intrinsic that is emulated. `d` is its result, and `s` its operands."""

import re
from collections.abc import Iterable, Iterator

from ...descriptions.formats import E2M1, E4M3, E5M2
from ...descriptions.mfma import MFMA_INSTRUCTIONS, MfmaInstruction
from ...descriptions.rocm_chips import RocmChip
from ..errors import EmulationError
from ..fragments import fragment_tables
from .retargeting import symbol_of

_STATEMENTS = {
    r"workitem\.id\.([xyz])": r"d->words[0] = emu::thread_index().\1;",
    r"workgroup\.id\.([xyz])": r"d->words[0] = emu::block_index().\1;",
    r"s\.barrier": "emu::sync_live_threads();",
    r"wave\.barrier": "emu::sync_warp(emu::converge());",
    r"s\.waitcnt": "",
    r"perm": "amdgcn::permute(d, s);",
    r"mbcnt\.lo": "amdgcn::count_lower_lanes(0, d, s);",
    r"mbcnt\.hi": "amdgcn::count_lower_lanes(32, d, s);",
    r"readlane\.[if]\d+": "d->both = emu::shuffle(emu::converge(), s[0].both, s[1].words[0]);",
    r"ballot\.i64": "amdgcn::ballot(d, s);",
    r"ds\.bpermute": (
        "d->words[0] = emu::shuffle(emu::converge(), s[1].words[0], s[0].words[0] / 4);"
    ),
}
_CONVERSION = re.compile(r"llvm\.amdgcn\.cvt\.scalef32\.pk\.(f16|bf16|f32)\.(fp4|fp8|bf8)")
_SOURCES = {"fp4": E2M1, "fp8": E4M3, "bf8": E5M2}


def define_instructions(names: Iterable[str], chip: RocmChip) -> Iterator[str]:
    """A C function for each intrinsic. Raises EmulationError for one that is not emulated."""
    for name in names:
        yield f'extern "C" void {symbol_of(name)}(amdgcn::Slot* d, const amdgcn::Slot* s) {{'
        yield _body(name, chip)
        yield "}"


def _body(name: str, chip: RocmChip) -> str:
    for pattern, statement in _STATEMENTS.items():
        if match := re.fullmatch(r"llvm\.amdgcn\." + pattern, name):
            return match.expand(statement)
    if match := _CONVERSION.fullmatch(name):
        element = _SOURCES[match[2]]
        values = _listed(f"{x:#x}" for x in element.values.view("uint64"))
        return (
            f"static const uint64_t values[] = {values};\n"
            f"amdgcn::convert_scaled(values, {element.bits}, emu::Type::{match[1]}, d, s);"
        )
    for one in MFMA_INSTRUCTIONS:
        if one.llvm_name == name and chip.name in one.chips:
            return _mfma(one, chip)
    raise EmulationError(f"the kernel uses {name}, which is not emulated")


def _mfma(one: MfmaInstruction, chip: RocmChip) -> str:
    tables, fragments = fragment_tables(one)
    fields = _listed([one.m, one.n, one.k, int(chip.mfma_flushes_subnormals), fragments])
    return f"{tables}\namdgcn::mfma({fields}, d, s);"


def _listed(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"
