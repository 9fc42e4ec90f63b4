"""An operand's way from its buffers into values of the accumulator's type, plain or MX-coded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cpu_vectors import VectorUnit
from ...descriptions.repacking import HEADROOM, REPACKED, SLOTS, word_and_slot
from ...expressions.llvm_vectors import SCOPE, picked, registers, span, viewed_as
from ...expressions.narrow_floats import widened_float16
from ...expressions.repacked import in_slot_order, plain_scale
from ...expressions.script import Buffer, Expr, Window, store, when
from ...intrinsics.llvm_upcast import LlvmUpcast
from ..problem import Matmul, Operand, evaluate_at
from .blocks import Chunk, Rows, ceil_div, serial

STEP = 32  # elements along K that are read at once, unless an MX block has fewer


@dataclass(frozen=True)
class Step:
    """A run along K, `offset` into its chunk. One that is not `whole` goes past the end of K."""

    chunk: Chunk
    offset: Expr
    whole: bool


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads an operand. Rows past its end repeat the last one, and columns past K are zero."""

    matmul: Matmul
    operand: Operand
    dtype: str
    unit: VectorUnit
    in_order: bool = True

    @cached_property
    def upcast(self) -> LlvmUpcast | None:
        """The intrinsic that decodes the operand, if it is in an MX format."""
        if self.operand.quantized is None:
            return None
        fmt = self.operand.quantized.fmt
        return LlvmUpcast(
            fmt, "float32", self.step, SCOPE, SCOPE, unit=self.unit, in_order=self.in_order
        )

    @property
    def step(self) -> int:
        """Elements along K in one `Step`, the same for both operands."""
        quantized = self.matmul.b.quantized
        return quantized.fmt.block_size if quantized else STEP

    def steps(self, chunk: Chunk) -> Iterator[Step]:
        """Open a loop over a chunk's whole steps, and then the branch for a partial one."""
        with serial("step", chunk.depth // self.step) as number:
            yield Step(chunk, number * self.step, whole=True)
        if self.matmul.k.size is None or self.matmul.k.size % self.step:
            with when(chunk.depth % self.step > 0):
                yield Step(chunk, chunk.depth // self.step * self.step, whole=False)

    def read(self, row: Expr, step: Step) -> Buffer:
        """One step of one row, in registers."""
        values = registers("values", (self.step,), self.dtype)
        first = step.chunk.first + step.offset
        if self.upcast is not None:
            self._decode(self.upcast, values, row, step)
        elif step.whole:
            with T.vectorized(self.step) as i:
                store(values[i], self._element(row, first + i, step.chunk))
        else:
            with serial("i", self.step) as i:
                store(values[i], self._element_or_zero(row, first + i, step.chunk))
        return values

    def prefetch(self, row: Expr, step: Step) -> None:
        """Ask for the cache line at which a step of a row starts."""
        self.prefetch_at(row, step.chunk.first + step.offset, step.chunk)

    def prefetch_at(self, row: Expr, k: Expr, chunk: Chunk) -> None:
        """Ask for an element's cache line."""
        load = self.operand.quantized.codes if self.operand.quantized else self.operand.value
        if self.matmul.stride(load, self.operand.rows) is not None or self.operand.quantized:
            address = tirx.address_of(self._at(load, row, k, chunk))
            read, keep_in_all_caches, data = 0, 3, 1
            T.evaluate(
                tirx.call_intrin("void", "tirx.prefetch", address, read, keep_in_all_caches, data)
            )

    def pack(
        self, target: Callable[[Expr, Expr, Expr], Expr], rows: Rows, tile: int, chunk: Chunk
    ) -> None:
        """Copy whole tiles of rows to `target(tile's number, row in the tile, column)`."""
        tiles = ceil_div(rows.count, tile)
        if self.matmul.runs_along_rows(self.operand) and self.upcast is None and tile > 1:
            columns = ceil_div(chunk.depth, self.step) * self.step
            with serial("column", columns) as column, serial("tile", tiles) as number:
                first, k = rows.first + number * tile, chunk.first + column
                with T.If(tirx.all(number < rows.count // tile, column < chunk.depth)):
                    with T.Then(), T.vectorized(tile) as i:
                        store(target(number, i, column), self.element_inside(first + i, k, chunk))
                    with T.Else(), serial("i", tile) as i:
                        store(target(number, i, column), self._element_or_zero(first + i, k, chunk))
            return
        with serial("tile", tiles) as number, serial("row", tile) as row:
            for step in self.steps(chunk):
                values = self.read(rows.first + number * tile + row, step)
                with T.vectorized(self.step) as i:
                    store(target(number, row, step.offset + i), values[i])

    def element_inside(self, row: Expr, k: Expr, chunk: Chunk) -> Expr:
        """An element of a row that exists. With no clamp on it, neighbours load as a vector."""
        return self._widened(self._at(self.operand.value, row, k, chunk, inside=True))

    def _decode(self, upcast: LlvmUpcast, values: Buffer, row: Expr, step: Step) -> None:
        """Codes pass through registers, so that the intrinsic needs no particular layout."""
        quantized, fmt, chunk = self.operand.quantized, upcast.fmt, step.chunk
        assert quantized is not None
        first = chunk.first + step.offset
        codes = registers("codes", (fmt.block_bytes,), "uint8")
        scale = registers("scale", (1,), "uint8")
        stored = self._at(quantized.scales, row, first, chunk)
        if fmt is REPACKED:
            _restore(codes, lambda k: self._at(quantized.codes, row, first + k, chunk))
            stored = plain_scale(stored, HEADROOM).astype("uint8")
        else:
            with T.vectorized(fmt.block_bytes) as i:
                k = first + i * fmt.codes_per_byte
                store(codes[i], self._at(quantized.codes, row, k, chunk))
        store(scale[0], stored)
        exact = registers("exact", (self.step,), "float32")
        upcast.place(*(Window(buffer, (0,)) for buffer in (exact, scale, codes)))
        with np.errstate(all="ignore"):
            rounds = not np.array_equal(fmt.table.astype(self.operand.dtype), fmt.table, True)
        with T.vectorized(self.step) as i:
            value = exact[i].astype(self.operand.dtype) if rounds else exact[i]
            store(values[i], value.astype(self.dtype))

    def _element(self, row: Expr, k: Expr, chunk: Chunk) -> Expr:
        return self._widened(self._at(self.operand.value, row, k, chunk))

    def _widened(self, value: Expr) -> Expr:
        if self.operand.dtype == "float16" and not self.unit.converts_float16:
            value = widened_float16(value)
        return value.astype(self.dtype)

    def _element_or_zero(self, row: Expr, k: Expr, chunk: Chunk) -> Expr:
        value, zero = self._element(row, k, chunk), tirx.const(0, self.dtype)
        return tirx.if_then_else(k < self.matmul.k.extent, value, zero)

    def _at(self, value: Expr, row: Expr, k: Expr, chunk: Chunk, inside: bool = False) -> Expr:
        axis = self.operand.rows
        row = row if inside else tirx.min(row, axis.extent - 1)
        return evaluate_at(value, chunk.batch, axis.at(row), self.matmul.k.at(k))


def _restore(codes: Buffer, word_at: Callable[[Expr], Expr]) -> None:
    """Fill `codes` with a repacked block's bytes as the checkpoint had them."""
    count = REPACKED.block_size // SLOTS
    words = registers("words", (count,), "uint32")
    with T.vectorized(count) as i:
        store(words[i], word_at(i * SLOTS).astype("uint32"))
    pairs = viewed_as("uint8", in_slot_order(words[span(0, count)]))
    places = map(word_and_slot, range(0, REPACKED.block_size, 2))
    order = [(word * SLOTS + slot) // 2 for word, slot in places]
    store(codes[span(0, len(order))], picked([pairs], order))
