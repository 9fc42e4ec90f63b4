"""The kernel for chips without asynchronous copies.

A K tile waits in registers while the one before it is multiplied, and then goes to the stage of
shared memory that is not being read. So there are two stages, and one barrier for each K tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from tvm import tirx

from ...expressions.script import Buffer, Expr, when
from ..sources import Source
from ..tiles import ceil_div
from .epilogue import Epilogue
from .held_panels import HeldPanel
from .mma_kernel import MmaKernel
from .panels import Cursor, Panel
from .plan import Place, Plan
from .synchronization import sync_block

# Round figures for one of CDNA's compute units, in a cycle. None of them was measured.
_PRODUCTS = 1024
_DECODED = 24
_SHARED_BYTES = 128
_GLOBAL_BYTES = 32
_SIMDS = 4
_LOAD_LATENCY = 1000


class HeldCopyKernel(MmaKernel):
    def __init__(self, plan: Plan, sources_a: Sequence[Source], source_b: Source) -> None:
        super().__init__(plan, sources_a, source_b)
        self._held = [HeldPanel(panel) for panel in self.panels]

    def _chosen_epilogue(self) -> Epilogue:
        """Shared memory is scarce, so the results take no more of it than the stages did."""
        return Epilogue(self.plan, room=self._pipeline_bytes)

    @cached_property
    def registers(self) -> int:
        return super().registers + sum(held.registers for held in self._held)

    def cycles(self) -> float:
        plan, tiling, (blocks, k_tiles) = self.plan, self.plan.tiling, self.load
        together = min(blocks, self.resident_blocks)
        of_a, of_b = (sum(panel.bytes for panel in x.panels) for x in (self.a, self.b))
        arithmetic = plan.block_a * plan.block_b * plan.block_k / _PRODUCTS
        arithmetic += self._decoded_weights / _DECODED
        per_k_tile = (
            arithmetic * max(1, _SIMDS / (together * plan.warps))
            + (of_a * (tiling.warps_b + 1) + of_b * (tiling.warps_a + 1)) / _SHARED_BYTES
            + sum(held.requested_bytes for held in self._held) / _GLOBAL_BYTES
        )
        results = plan.block_a * plan.block_b * tiling.warps_k * 8 / _SHARED_BYTES
        main_loop = k_tiles * max(together * per_k_tile, _LOAD_LATENCY)
        return float(ceil_div(blocks, together) * (_LOAD_LATENCY + main_loop) + blocks * results)

    def _fill_pipeline(self, tiles: dict[Panel, Buffer], place: Place) -> None:
        for held in self._held:
            held.allocate()
        with when(self.plan.k_tiles > 0):
            self._load(place, 0)

    def _await_tile(self, tiles: dict[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        is_first = isinstance(cursor.k_tile, int)
        with when(not is_first or self.plan.k_tiles > 0):
            for held in self._held:
                held.store(tiles[held.panel], place, cursor)
            self._load(place, cursor.k_tile + 1)
        sync_block()

    def _copy_ahead(self, tiles: dict[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        """The loads went out as soon as their registers were free."""

    def _load(self, place: Place, k_tile: Expr) -> None:
        """Past the end, the last K tile is read again, which keeps branches out of the loop."""
        for held in self._held:
            held.load(place, tirx.min(k_tile, self.plan.k_tiles - 1))
