"""Panels: the part of one input that a block needs for one stage, as shared memory holds it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from ...expressions.script import Expr, item_bytes
from ..problem import evaluate_at, flat_offset
from ..sources import Source
from ..tiles import ceil_div, rows_in_use
from .plan import Place, Plan

WIDEST_COPY = 16  # cp.async moves 4, 8 or 16 aligned bytes
NARROWEST_COPY = 4
_SHORTEST_SKEWED = 9  # the elements of shorter lines come faster one by one


def has_whole_words(source: Source) -> bool:
    """Whether cp.async can fetch any run of the source's rows without leaving its buffer."""
    return source.alignment > 0 and source.ends_at_multiple_of(NARROWEST_COPY)


@dataclass(frozen=True)
class Cursor:
    """A K tile, the pipeline slot that it passes through, and a step within it."""

    slot: Expr
    k_tile: Expr
    step: Expr = 0


@dataclass(frozen=True, eq=False)
class Panel:
    """A source's tile in shared memory. Columns past K read as zero; rows past the end are junk.

    A panel that can be read element by element may be loose: when its lines are not aligned for
    cp.async, the chunks around them are copied, and each then starts `skew` elements into the tile.
    """

    source: Source
    plan: Plan
    role: str  # "A" or "B"
    threads: int  # that share a copy
    loose_bytes: int = 0  # the size of those chunks; 0 if it may not be loose

    @property
    def block_rows(self) -> int:
        """The rows of the source that one block needs."""
        return self.plan.block_a if self.role == "A" else self.plan.block_b

    def first_row(self, place: Place) -> Expr:
        """The first of those rows."""
        return place.first_a if self.role == "A" else place.first_b

    @property
    def dtype(self) -> str:
        """The type of the tile's elements."""
        return self.source.dtype

    @property
    def element_bytes(self) -> int:
        """The size of an element."""
        return item_bytes(self.dtype)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The tile's shape for one stage."""
        if self.source.transposed:
            return self.columns, self._with_skew(self.block_rows)
        return self.stored_rows, self._with_skew(self.columns)

    @property
    def stored_rows(self) -> int:
        """The rows of the tile. With early loads, B's few repeat, to leave the next kernel room."""
        used = rows_in_use(self.source.rows, self.block_rows)
        is_sparse = self.role == "B" and self.plan.tiling.early and not self.source.transposed
        repeats = is_sparse and used < 8 and not self.is_skewed
        return 1 << (used - 1).bit_length() if repeats else self.block_rows

    @property
    def bytes(self) -> int:
        """The size of one stage."""
        return self.shape[0] * self.shape[1] * self.element_bytes

    @property
    def used_bytes(self) -> int:
        """What a stage takes from the source."""
        return rows_in_use(self.source.rows, self.block_rows) * self.columns * self.element_bytes

    @property
    def is_asynchronous(self) -> bool:
        """Whether cp.async can copy it; otherwise each element passes through a register."""
        return self.plan.chip.has_async_copies and self.chunk_bytes > 0

    @property
    def chunk_bytes(self) -> int:
        """The whole words that a thread moves at once, or 0 where it moves single elements."""
        if self.is_skewed:
            return self.loose_bytes
        return self._aligned_bytes if self._aligned_bytes >= NARROWEST_COPY else 0

    @property
    def chunk_width(self) -> int:
        """The elements of a chunk."""
        return self.chunk_bytes // self.element_bytes or 1

    @property
    def chunks(self) -> int:
        """How many chunks a stage has."""
        return prod(self._chunk_grid)

    def own_chunk(self, place: Place, lane: Expr, number: Expr) -> Expr:
        """The running thread's n-th chunk, which may be past the last."""
        return number * self.threads + place.warp * self.plan.tile.lanes + lane

    def locate(self, place: Place, k_tile: Expr, chunk: Expr) -> tuple[Any, Expr, Expr]:
        """Where a chunk starts in the tile, and its row and column in the source."""
        per_line = self._chunk_grid[1]
        line, along = chunk // per_line, chunk % per_line * self.chunk_width
        start = along - self.skew(place, k_tile, line)
        return (line, along), *self._in_source(place, k_tile, line, start)

    def skew(self, place: Place, k_tile: Expr, line: Expr) -> Expr:
        """Where in a line of the tile its first element lies."""
        if not self.is_skewed:
            return 0
        offset = flat_offset(self.element(place, *self._in_source(place, k_tile, line, 0)))
        # Without the casts, TVM's index simplifier may divide by zero on it.
        return (offset.astype("int64") % self.chunk_width).astype("int32")

    def _in_source(self, place: Place, k_tile: Expr, line: Expr, along: Expr) -> tuple[Expr, Expr]:
        row, column = (along, line) if self.source.transposed else (line, along)
        return self.first_row(place) + row, k_tile * self.columns + column

    @property
    def columns(self) -> int:
        """The columns of the source in one K tile."""
        return self.plan.block_k // self.source.k_per_column

    @property
    def _aligned_bytes(self) -> int:
        line = self.block_rows if self.source.transposed else self.columns
        return min(self.source.alignment, line * self.element_bytes)

    @cached_property
    def is_skewed(self) -> bool:
        """Whether its rows start at varying offsets in the tile."""
        along = self.source.rows if self.source.transposed else self.source.columns
        can_skew = self.loose_bytes > 0 and len(along.iterators) == 1
        if self.loose_bytes == NARROWEST_COPY:  # a last chunk that is not whole has no other way
            can_skew &= has_whole_words(self.source)
        else:
            can_skew &= along.bound is None or along.bound >= _SHORTEST_SKEWED
        is_ragged = 0 < self._aligned_bytes < NARROWEST_COPY
        return can_skew and is_ragged and self.plan.chip.has_async_copies

    @property
    def _chunk_grid(self) -> tuple[int, int]:
        """The lines of the tile that are copied, and the chunks of each."""
        rows = rows_in_use(self.source.rows, self.block_rows)
        lines, length = (self.columns, rows) if self.source.transposed else (rows, self.columns)
        return lines, self._with_skew(length) // self.chunk_width

    def _with_skew(self, length: int) -> int:
        if not self.is_skewed:
            return length
        most_skew = self.chunk_width - self._aligned_bytes // self.element_bytes
        return int(ceil_div(length + most_skew, self.chunk_width) * self.chunk_width)

    def has_row(self, place: Place, row: Expr) -> Expr:
        """Whether a row exists. A cluster's blocks lie side by side along A, maybe past its end."""
        cluster = self.plan.tiling.multicast if self.role == "A" else 1
        return place.has_row(
            row, self.source.rows, rows_in_use(self.source.rows, self.block_rows) * cluster
        )

    def element(self, place: Place, row: Expr, column: Expr) -> Expr:
        """The source's value at a row and column of the problem."""
        source = self.source
        return evaluate_at(
            source.value,
            self.plan.matmul.batch.at(place.batch),
            source.rows.at(row),
            source.columns.at(column),
        )
