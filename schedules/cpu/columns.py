"""The inner loops for a few rows times weights that are stored as [K, N]."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cpu_vectors import VectorUnit
from ...expressions.llvm_vectors import bound, registers
from ...expressions.script import Buffer, Expr, item_bytes, store, unrolled
from .blocks import Blocks, Chunk, Rows, ceil_div, serial, workspace
from .operands import Reader

_CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class ColumnBlocks(Blocks):
    """Vectors run along b's rows, so that memory is read in order, `lines` steps of K at a time.

    That much of a tile of b waits in registers while each of a's rows is multiplied by it.
    """

    unit: VectorUnit
    lines: int
    prefetch: bool

    @cached_property
    def _weights(self) -> Reader:
        return Reader(self.matmul, self.matmul.b, self.dtype, self.unit)

    def allocate(self) -> tuple[Buffer, ...]:
        block_a, block_b = self.block_sizes
        return (
            workspace("packed", (block_a, self.block_k + 16), self.dtype),
            workspace("partial", (block_b // self.tile_b, block_a, self.tile_b), self.dtype),
        )

    def accumulate(self, sums: Buffer, a: Rows, b: Rows, chunk: Chunk, *spaces: Buffer) -> None:
        (packed, partial), tile_b, lines = spaces, self.tile_b, self.lines
        reader = Reader(self.matmul, self.matmul.a, self.dtype, self.unit)
        reader.pack(lambda row, _, k: packed[row, k], a, 1, chunk)
        with (
            serial("tile", ceil_div(b.count, tile_b)) as tile,
            serial("row", a.count) as i,
            T.vectorized(tile_b) as lane,
        ):
            store(partial[tile, i, lane], tirx.const(0, self.dtype))
        with serial("step", chunk.depth // lines) as step:
            self._sweep(partial, packed, a, b, chunk, step * lines, lines)
        if self.matmul.k.size is None or self.matmul.k.size % lines:
            with serial("line", chunk.depth % lines) as line:
                self._sweep(partial, packed, a, b, chunk, chunk.depth // lines * lines + line, 1)
        with serial("column", b.count) as j, serial("row", a.count) as i:
            lane = b.first + j - self._first_row(b, j // tile_b)
            store(sums[j, i], sums[j, i] + partial[j // tile_b, i, lane])

    def _first_row(self, b: Rows, tile: Expr) -> Expr:
        """A tile that would pass b's end overlaps the one before it instead."""
        return tirx.min(b.first + tile * self.tile_b, self.matmul.b.rows.extent - self.tile_b)

    def _sweep(
        self, partial: Buffer, packed: Buffer, a: Rows, b: Rows, chunk: Chunk, k: Expr, lines: int
    ) -> None:
        """Add the products of some steps of K, across the block."""
        weights, tile_b = self._weights, self.tile_b
        per_line = _CACHE_LINE // item_bytes(weights.operand.dtype)
        with serial("tile", ceil_div(b.count, tile_b)) as tile:
            first = bound("first", self._first_row(b, tile))
            held = registers("held", (lines, tile_b), self.dtype)
            with unrolled("line", lines) as line:
                at = chunk.first + k + line
                if self.prefetch:
                    ahead = tirx.min(at + lines, self.matmul.k.extent - 1)
                    with unrolled("part", ceil_div(tile_b, per_line)) as part:
                        weights.prefetch_at(first + part * per_line, ahead, chunk)
                with T.vectorized(tile_b) as lane:
                    store(held[line, lane], weights.element_inside(first + lane, at, chunk))
            with serial("row", a.count) as i, unrolled("line", lines) as line:
                with T.vectorized(tile_b) as lane:
                    total = partial[tile, i, lane]
                    store(total, total + held[line, lane] * packed[i, k + line])
