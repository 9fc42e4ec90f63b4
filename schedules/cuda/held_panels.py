"""A panel's way to shared memory in two moves, with a thread's share in registers between them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from ...expressions.script import Buffer, Expr, alias, dtype_of, scratch, store, unrolled
from ...intrinsics.fragments import each_lane
from ...intrinsics.transfers import neighbours
from ..tiles import ceil_div, clamped, is_inside, rows_in_use
from .panels import Cursor, Panel
from .plan import Place

_WIDEST_LOAD = 16  # bytes; a narrower one is taken to cost as much


class HeldPanel:
    """Loads are clamped to the source, not guarded, since LLVM waits for one in a branch."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel
        self._words = panel.chunk_bytes // 4  # 0 where elements move one by one
        self._rounds = int(ceil_div(panel.chunks, panel.threads))

    @property
    def registers(self) -> int:
        """What a thread needs for its share."""
        return self._rounds * (self._words or 1)

    @property
    def requested_bytes(self) -> int:
        """What a stage's loads cost."""
        return self.panel.chunks * _WIDEST_LOAD

    def allocate(self) -> None:
        """Declare the registers."""
        self._held = scratch(self.panel.source.name + "_held", self.registers, "uint32")

    def load(self, place: Place, k_tile: Expr) -> None:
        """Start the loads of a K tile."""
        panel, source = self.panel, self.panel.source
        rows, columns = (1, panel.chunk_width)[:: -1 if source.transposed else 1]
        with self._each_chunk(place, k_tile) as (held, _, row, column):
            element = panel.element(
                place,
                clamped(row, source.rows, rows_in_use(source.rows, panel.block_rows), rows),
                clamped(column, source.columns, panel.columns, columns),
            )
            if self._words:
                store(held, self._vector("source", element))
            else:
                store(held, tirx.reinterpret(self._element_bits, element).astype("uint32"))

    def store(self, tile: Buffer, place: Place, cursor: Cursor) -> None:
        """Put the K tile that was loaded into its slot."""
        panel = self.panel
        with self._each_chunk(place, cursor.k_tile) as (held, in_tile, _, column):
            target = tile[(cursor.slot, *in_tile)]
            if (within_k := is_inside(column, panel.source.columns, panel.columns)) is not True:
                held = tirx.Select(within_k, held, tirx.const(0).astype(dtype_of(held)))
            if self._words:
                store(self._vector("target", target), held)
            else:
                bits = self._element_bits
                store(alias("target", target, 1, bits)[0], held.astype(bits))

    @contextmanager
    def _each_chunk(self, place: Place, k_tile: Expr) -> Iterator[tuple[Expr, Any, Expr, Expr]]:
        """Its registers, and what `Panel.locate` says. Spare threads repeat the first chunks."""
        panel, words = self.panel, self._words or 1
        with each_lane(panel.plan.tile.lanes) as lane, unrolled("round", self._rounds) as number:
            held = self._held[neighbours(number * words, words)]
            chunk = panel.own_chunk(place, lane, number) % panel.chunks
            yield held, *panel.locate(place, k_tile, chunk)

    @property
    def _element_bits(self) -> str:
        return f"uint{8 * self.panel.element_bytes}"

    def _vector(self, name: str, first: Expr) -> Expr:
        return alias(name, first, self._words)[neighbours(0, self._words)]
