"""How a warpgroup works through one stage. Instructions run asynchronously, in groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...descriptions.wgmma import WgmmaTile
from ...expressions.script import Buffer, Expr, Window, store, unrolled, when
from ...intrinsics.fragments import each_lane
from ...intrinsics.hopper_ptx import (
    await_products,
    commit_and_await,
    commit_products,
    fence_registers,
)
from ...intrinsics.wgmma import Wgmma
from ..cuda.operands import allocate_fragments, fragment_at, registers_of
from ..cuda.panels import Cursor, Panel
from ..cuda.plan import Place
from .operands import BoxedPanel


@dataclass(frozen=True)
class Stage:
    """What a warpgroup has in hand. `release_previous` is due once the last stage is read."""

    tiles: Mapping[Panel, Buffer]
    sums: Buffer
    place: Place
    cursor: Cursor
    release_previous: Callable[[], None]


class Products:
    """Both operands come from shared memory, and a stage's instructions form one group."""

    def __init__(self, tile: WgmmaTile, a: BoxedPanel, b: BoxedPanel) -> None:
        self.tile, self.a, self.b = tile, a, b
        self.tiling = a.panel.plan.tiling

    @property
    def registers(self) -> int:
        """What a thread needs besides its accumulators."""
        return 0

    @property
    def decoding_slots(self) -> float:
        """The instructions that a thread issues to decode eight weights."""
        return 0

    def multiply(self, stage: Stage) -> None:
        """Add a stage's products to the accumulators; some may still be running on return."""
        fence_registers()
        with unrolled("step", self.tiling.steps) as step, unrolled("i", self.tiling.tiles_a) as i:
            self._issue(fragment_at(stage.sums, i, 0), stage, step, i)
        commit_and_await(pending=1)
        stage.release_previous()

    def _window(self, boxed: BoxedPanel, stage: Stage, row: Expr, step: Expr) -> Window:
        k = (stage.place.warp_k * self.tiling.steps + step) * self.tile.shape[2]
        return boxed.window(stage.tiles[boxed.panel], stage.cursor.slot, row, k)

    def _issue(
        self, sums: Window, stage: Stage, step: Expr, i: Expr, overwrites: bool = False
    ) -> None:
        a = self._window(self.a, stage, stage.place.warp_a + i * self.tile.shape[0], step)
        b = self._window(self.b, stage, 0, step)
        Wgmma(self.tile, self.a.slabs, self.b.slabs, overwrites).place(sums, a, b)


class PromotedProducts(Products):
    """For float8, which wgmma sums coarsely: each stage's sum is added on in true float32."""

    @property
    def registers(self) -> int:
        return registers_of(self.tile.layout("C"), "float32")

    def multiply(self, stage: Stage) -> None:
        layout = self.tile.layout("C")
        part = fragment_at(allocate_fragments("part", (), layout, "float32"))
        with unrolled("i", self.tiling.tiles_a) as i:
            fence_registers()
            self._issue(part, stage, 0, i, overwrites=True)
            with unrolled("step", self.tiling.steps - 1) as step:
                self._issue(part, stage, step + 1, i)
            commit_products()
            with when(i == 0):  # here it delays no instruction
                stage.release_previous()
            await_products(0)
            with each_lane(layout.lanes) as lane, unrolled("element", layout.elements) as element:
                total = stage.sums[i, 0, lane, element]
                store(total, total + part[lane, element])
