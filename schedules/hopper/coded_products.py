"""A warpgroup's way through a stage whose A is in an MX format."""

from __future__ import annotations

from dataclasses import replace

from ...descriptions.repacking import REPACKED
from ...descriptions.wgmma import WgmmaTile
from ...expressions.script import Buffer, Expr, Window, unrolled, when
from ...intrinsics.hopper_ptx import commit_and_await, fence_registers
from ...intrinsics.wgmma import Wgmma
from ..cuda.mx_operand import MxOperand
from ..cuda.operands import allocate_fragments, fragment_at, registers_of
from .operands import BoxedPanel
from .products import Products, Stage

_WIDEST_PART = 64  # columns of a block's own sum
_LOOKAHEAD_REGISTERS = 8  # without these, ptxas 13.0 serialises a long stage of two tiles


class CodedProducts(Products):
    """A is decoded in registers. Each step is a group, decoded while the one before it runs."""

    def __init__(self, tile: WgmmaTile, a: BoxedPanel, b: BoxedPanel, weights: MxOperand) -> None:
        super().__init__(tile, a, b)
        self.weights = weights

    @property
    def registers(self) -> int:
        in_flight = self.tiling.tiles_a * registers_of(self.weights.layout, self.tile.storage("A"))
        is_long = self.tiling.tiles_a > 1 and self.tiling.steps > 2
        return self.weights.registers + in_flight + _LOOKAHEAD_REGISTERS * is_long

    @property
    def decoding_slots(self) -> float:
        fmt, dtype = self.weights.upcast.fmt, self.weights.upcast.dtype
        if fmt.name == "mxfp4":
            return 23 if dtype == "bfloat16" else 27
        return 16 if fmt is REPACKED else 36

    def multiply(self, stage: Stage) -> None:
        weights, steps = self.weights, self.tiling.steps
        weights.allocate()
        weights.fetch(stage.tiles, stage.place, stage.cursor)
        with unrolled("step", steps) as step:
            with when(step + 1 < steps):
                weights.fetch(stage.tiles, stage.place, replace(stage.cursor, step=step + 1))
            self._multiply_step(stage, weights.decode(step), step)
            with when(step == 0):
                stage.release_previous()

    def _multiply_step(self, stage: Stage, values: Buffer, step: Expr) -> None:
        fence_registers()
        with unrolled("i", self.tiling.tiles_a) as i:
            Wgmma(self.tile, None, self.b.slabs).place(
                fragment_at(stage.sums, i, 0),
                fragment_at(values, i),
                self._window(self.b, stage, 0, step),
            )
        commit_and_await(pending=1)


class BlockScaledProducts(CodedProducts):
    """For float16, which cannot hold every scaled weight: the scale meets each block's sum."""

    @property
    def registers(self) -> int:
        return super().registers + registers_of(self._part.layout("C"), "float32")

    @property
    def _part(self) -> WgmmaTile:
        repeats, most = self.tile.n_repeats, _WIDEST_PART // self.tile.instruction.n
        return replace(self.tile, n_repeats=max(n for n in range(1, most + 1) if repeats % n == 0))

    def _multiply_step(self, stage: Stage, values: Buffer, step: Expr) -> None:
        tile, layout = self._part, self._part.layout("C")
        part = fragment_at(allocate_fragments("part", (), layout, "float32"))
        with (
            unrolled("i", self.tiling.tiles_a) as i,
            unrolled("n", self.tile.n_repeats // tile.n_repeats) as n,
        ):
            fence_registers()
            b = self._window(self.b, stage, n * tile.shape[1], step)
            Wgmma(tile, None, self.b.slabs, overwrites=True).place(part, fragment_at(values, i), b)
            commit_and_await(pending=0)
            sums = Window(stage.sums, (i, 0, 0, n * layout.elements))
            self.weights.add_scaled(sums, part, step, i)
