"""wgmma as an intrinsic. The caller fences before it, and commits and waits after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..descriptions.wgmma import SWIZZLE_BYTES, WgmmaTile
from ..expressions.script import Buffer, Expr, Window, alias, dtype_of, item_bytes
from .fragments import GuardedIntrinsic, each_lane, fragment_parameter, per_register
from .intrinsic import Parameter

_SWIZZLE_MODE_128 = 1 << 62
_ATOM_BYTES = 8 * SWIZZLE_BYTES


@dataclass(frozen=True)
class Slabs:
    """An operand in shared memory: slabs of `lines` 128-byte lines, swizzled as TMA writes them.

    A line runs along K, or if `transposed`, along the operand's rows.
    """

    lines: int
    transposed: bool

    def shape(self, rows: int, k: int, dtype: str) -> tuple[int, int, int]:
        """The part that one instruction reads."""
        width = SWIZZLE_BYTES // item_bytes(dtype)
        return (rows // width, k, width) if self.transposed else (1, rows, k)

    def position(self, row: Expr, k: Expr, dtype: str) -> tuple[Expr, Expr, Expr]:
        """The slab, line and column of an element."""
        width = SWIZZLE_BYTES // item_bytes(dtype)
        return (row // width, k, row % width) if self.transposed else (k // width, row, k % width)

    def descriptor(self, first: Expr) -> Expr:
        """The matrix descriptor of the part that starts at an element."""
        address = T.cuda.cvta_generic_to_shared(first.source.data) >> tirx.const(4, "uint32")
        (offset,) = first.source.offset_of(list(first.indices))
        between_slabs = self.lines * SWIZZLE_BYTES if self.transposed else 16
        # Fourteen bits hold the address; a block's rank in its cluster lies above them.
        low = (address & tirx.const(0x3FFF, "uint32")) | tirx.const(
            between_slabs >> 4 << 16, "uint32"
        )
        low += (offset // (16 // item_bytes(dtype_of(first)))).astype("uint32")
        return low.astype("uint64") | tirx.const(
            _ATOM_BYTES >> 4 << 32 | _SWIZZLE_MODE_128, "uint64"
        )


@dataclass(frozen=True)
class Wgmma(GuardedIntrinsic):
    """C += A B, or C = A B if it `overwrites`. A is in registers if `a` is None."""

    tile: WgmmaTile
    a: Slabs | None
    b: Slabs
    overwrites: bool = False

    def name_parts(self) -> Sequence[str]:
        sources = (
            "r" if slabs is None else f"t{slabs.lines}" if slabs.transposed else "s"
            for slabs in (self.a, self.b)
        )
        return (
            "wgmma",
            self.tile.shape_name,
            self.tile.instruction.in_dtype,
            *sources,
            "first" * self.overwrites,
        )

    def parameters(self) -> Sequence[Parameter]:
        tile, (m, n, k), dtype = self.tile, self.tile.shape, self.tile.storage("A")

        def operand(name: str, slabs: Slabs | None, rows: int) -> Parameter:
            if slabs is None:
                return fragment_parameter(name, tile.layout(name), dtype)
            return Parameter(name, slabs.shape(rows, k, dtype), dtype, "shared.dyn")

        sums = fragment_parameter("C", tile.layout("C"), tile.storage("C"))
        return sums, operand("A", self.a, m), operand("B", self.b, n)

    def loops(self) -> tuple[str, tuple[int, ...]]:
        return "SSR", self.tile.shape

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        (i, j, k), tile, dtype = indices, self.tile, self.tile.storage("A")
        c = buffers[0][tile.layout("C").owner(i, j)]
        a = buffers[1][self.a.position(i, k, dtype) if self.a else tile.layout("A").owner(i, k)]
        b = buffers[2][self.b.position(j, k, dtype)]
        so_far = tirx.Select(k == 0, tirx.const(0, tile.storage("C")), c) if self.overwrites else c
        return c, so_far + a.astype(tile.storage("C")) * b.astype(tile.storage("C"))

    def implement(self, *buffers: Buffer) -> None:
        (c, a, b), tile, dtype = buffers, self.tile, self.tile.storage("A")
        count, run = tile.layout("C").elements, per_register(dtype)
        with each_lane(tile.lanes) as lane:
            sums = alias("c", c[lane, 0], count, "float32" if "float" in dtype else "uint32")
            for repeat in range(tile.k_repeats):
                k = repeat * tile.instruction.k
                if self.a is None:
                    words = alias("a", a[lane, 0], tile.layout("A").elements // run)
                    operands = [
                        words[i // run] for i in tile.element_indices("A", 0, repeat)[::run]
                    ]
                else:
                    operands = [self.a.descriptor(a[self.a.position(0, k, dtype)])]
                operands += [
                    self.b.descriptor(b[self.b.position(0, k, dtype)]),
                    tirx.const(repeat > 0 or not self.overwrites, "bool"),
                ]
                if "float" in dtype:  # neither operand is negated
                    operands += [1, 1]
                if tile.can_transpose:
                    operands += [int(x.transposed) for x in (self.a, self.b) if x]
                T.evaluate(T.ptx[tile.mnemonic](*(sums[i] for i in range(count)), *operands))
