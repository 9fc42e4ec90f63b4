"""An epilogue that overlaps the next tile: results go out by TMA, 64 x 64 at a time.

A warpgroup rounds its sums into registers, and starts to write them. Given the registers, it
holds the last squares back until the tensor cores are at work on its next tile.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import product
from math import prod

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.script import (
    Buffer,
    Expr,
    Window,
    alias,
    scratch,
    store,
    u32,
    unrolled,
    when,
)
from ...expressions.stochastic import Rounding
from ...intrinsics.fragments import each_lane
from ...intrinsics.hopper_ptx import fence_async_proxy, store_matrices
from ..cuda.plan import Place, Plan
from ..cuda.results import evaluate_run, rounded_result, tame_nans
from ..cuda.synchronization import sync_some
from .residuals import Reader, Runs
from .squares import RUN, RUN_COLUMNS, SIDE, SQUARE_RUNS, Squares
from .tensor_maps import Strided

_BUFFERS = 2


class AsyncStore:
    """For a function with one 16-bit output. Each warpgroup fills its own squares in turn."""

    def __init__(self, plan: Plan, tensor: Strided, free_registers: int) -> None:
        self.plan, self._tensor = plan, tensor
        (output,) = plan.matmul.outputs
        self.dtype = output.buffer.dtype
        self._runs = plan.tiling.tiles_a * plan.block_b // RUN_COLUMNS
        self._squares = Squares(plan)
        self._buffers = min(_BUFFERS, self._squares.count)
        self.shape = plan.warps, self._buffers, SIDE, SIDE
        self.bytes = 2 * prod(self.shape)
        self.read_residuals: Reader = lambda *_: nullcontext(())

        per_square = SQUARE_RUNS * RUN // 2
        self._held = min(
            plan.tiling.holds, self._squares.count - 1, max(free_registers, 0) // per_square
        )
        self.registers = self._held * per_square

    @staticmethod
    def suits(plan: Plan) -> bool:
        """Whether warpgroups have whole sums, and at least one square of them."""
        has_whole_sums = plan.tiling.warps_k == plan.tiling.split_k == 1
        return has_whole_sums and plan.block_b >= SIDE

    def encode(self) -> None:
        """On the host: describe the output."""
        self.maps = [self._tensor.encode("output_map", (SIDE, SIDE))]

    def allocate(self) -> None:
        """Declare the registers that outlast a tile."""
        self._words = scratch("results", self._runs * RUN // 2, "uint32")
        self._origin = scratch("origin", 3, "int32")
        for registers in (self._words, self._origin):
            with unrolled("n", int(registers.shape[0])) as n:
                store(registers[n], u32(0).astype(registers.dtype))

    def write_held(self, staging: Buffer, warp: Expr, k_tile: Expr, has_previous: Expr) -> None:
        """While the tensor cores have one of a tile's first K tiles: write a square of the last."""
        if not self._held:
            return
        with each_lane(self.plan.tile.lanes) as lane, when(k_tile < self._held):
            for n in range(self._held):
                with when(has_previous, k_tile == tirx.min(n, self.plan.k_tiles - 1)):
                    self._write(staging, warp, lane, self._squares.count - self._held + n)

    def emit(self, staging: Buffer, sums: Buffer, place: Place) -> None:
        """Round the warpgroup's sums, and start writing each square as soon as it is rounded."""
        tiles = self.plan.tiling.tiles_a
        with each_lane(self.plan.tile.lanes) as lane:
            # Unless a wait precedes the rounding, ptxas 13.0 serialises the wgmma of narrow tiles.
            _await_reads(lane, pending=self._buffers - 1)
            if is_tame := self._rounds_bare_sums:
                places = product(range(tiles), range(self.plan.block_b // 2))
                tame_nans([sums[i, 0, lane, element] for i, element in places])
            for n, index in enumerate((place.first_a + place.warp_a, place.first_b, place.batch)):
                store(self._origin[n], tirx.convert(index).astype("int32"))
            with unrolled("i", tiles) as i, unrolled("run", self._runs // tiles) as own:
                run = i * (self._runs // tiles) + own
                square = i * self._squares.per_tile + own // SQUARE_RUNS
                with self.read_residuals(place.warp, lane, square, own) as residuals:
                    value_at = partial(self._value, sums, residuals, place, lane, run)
                    values = evaluate_run(RUN, value_at, has_cvt_rs=False, is_tame=is_tame)
                words = alias("words", values[0], RUN // 2)
                with unrolled("n", RUN // 2) as n:
                    store(self._words[run * (RUN // 2) + n], words[n])
                is_last = tirx.any((own + 1) % SQUARE_RUNS == 0, own + 1 == self._runs // tiles)
                with when(is_last, square < self._squares.count - self._held):
                    self._write(staging, place.warp, lane, square)

    def finish(self, staging: Buffer, warp: Expr, has_previous: Expr) -> None:
        """After the last tile: write what is held, and keep the staging buffers until read."""
        with each_lane(self.plan.tile.lanes) as lane:
            for square in range(self._squares.count - self._held, self._squares.count):
                with when(has_previous):
                    self._write(staging, warp, lane, square)
            _await_reads(lane, pending=0)

    @property
    def _rounds_bare_sums(self) -> bool:
        """Whether the sums themselves are rounded stochastically to bfloat16."""
        matmul = self.plan.matmul
        rounding = Rounding.of(matmul.outputs[0].value)
        return self.dtype == "bfloat16" and bool(rounding and rounding.value.same_as(matmul.result))

    def _write(self, staging: Buffer, warp: Expr, lane: Expr, square: Expr) -> None:
        plan, squares, buffer = self.plan, self._squares, square % self._buffers
        i, first_b = squares.start(square)
        if self._squares.count % self._buffers:  # the last square has had this buffer too
            with when(square == 0):
                _await_reads(lane, pending=0)
        _await_reads(lane, pending=self._buffers - 1)
        sync_some(warp + 1, plan.tile.lanes)
        with unrolled("part", SQUARE_RUNS) as part:
            run = (i * plan.block_b + first_b) // RUN_COLUMNS + part
            target = staging[(warp, buffer, *squares.named_by(lane, RUN_COLUMNS * part))]
            store_matrices(target, Window(self._words, (run * (RUN // 2),)), squares.transposed)
        T.evaluate(fence_async_proxy())
        sync_some(warp + 1, plan.tile.lanes)
        with when(lane == 0):
            corner = squares.corner(square, *(self._origin[n] for n in range(3)))
            self.maps[0].store(staging[warp, buffer, 0, 0], corner)

    def _value(
        self, sums: Buffer, residuals: Runs, place: Place, lane: Expr, run: Expr, n: Expr
    ) -> Expr:
        layout = self.plan.tile.layout("C")
        i, element = run * RUN // layout.elements, run * RUN % layout.elements + n
        a, b = layout.position(lane, element)
        total, loaded = sums[i, 0, lane, element], [(load, own[n]) for load, own in residuals]
        return rounded_result(self.plan, place, place.warp_a + i * SIDE + a, b, total, loaded)


def _await_reads(lane: Expr, pending: int) -> None:
    """Let the first lane wait until TMA has read all but the latest squares."""
    with when(lane == 0):
        T.evaluate(T.ptx["cp.async.bulk.wait_group.read"](pending))
