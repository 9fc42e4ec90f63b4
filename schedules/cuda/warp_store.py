"""An epilogue for persistent blocks: no block-wide barrier, and memory apart from the pipeline's.

Each warp rounds one row of fragments at a time, and turns it into whole vectors in a small tile.
"""

from __future__ import annotations

from math import prod

from tvm.script.ir_builder import tirx as T

from ...expressions.script import Buffer, Expr, alias, item_bytes, store, unrolled, when
from ...intrinsics.fragments import each_lane
from ...intrinsics.transfers import neighbours
from ..problem import evaluate_at, target_of
from ..tiles import ceil_div, is_inside
from .plan import Place, Plan
from .results import evaluate_run, rounded_result

_VECTOR = 8  # 16-bit results in one store


class WarpStore:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        (self._output,) = plan.matmul.outputs
        self.dtype = self._output.buffer.dtype
        self._rows, width, _ = plan.tile.shape
        self._columns = plan.tiling.tiles_b * width
        self.shape = plan.warps, self._rows, self._columns + _VECTOR  # padded across the banks
        self.bytes = 2 * prod(self.shape)

    @staticmethod
    def suits(plan: Plan) -> bool:
        """Whether each warp has whole sums, for one 16-bit output that runs along B."""
        matmul, output = plan.matmul, plan.matmul.outputs[0]
        return (
            plan.tiling.warps_k == plan.tiling.split_k == len(matmul.outputs) == 1
            and not plan.grouped_rows
            and item_bytes(output.buffer.dtype) == 2
            and matmul.vector_width(target_of(output), matmul.b.rows, _VECTOR) == _VECTOR
        )

    def emit(self, staging: Buffer, sums: Buffer, place: Place) -> None:
        """Write the warp's results."""
        with each_lane() as lane, unrolled("i", self.plan.tiling.tiles_a) as i:
            self._stage(staging, sums, place, i, lane)
            T.evaluate(T.cuda.warp_sync())
            self._write(staging, place, i, lane)
            T.evaluate(T.cuda.warp_sync())

    def _stage(self, staging: Buffer, sums: Buffer, place: Place, i: Expr, lane: Expr) -> None:
        plan, layout = self.plan, self.plan.tile.layout("C")
        with (
            unrolled("j", plan.tiling.tiles_b) as j,
            unrolled("pair", layout.elements // 2) as pair,
        ):
            row, column = layout.position(lane, 2 * pair)
            column += j * layout.shape[1]
            a, b = place.warp_a + i * self._rows + row, place.warp_b + column

            def value_at(half: Expr) -> Expr:
                return rounded_result(plan, place, a, b + half, sums[i, j, lane, 2 * pair + half])

            values = evaluate_run(2, value_at, plan.chip.has_cvt_rs)
            target = alias("staged", staging[place.warp, row, column], 1)
            store(target[0], alias("word", values[0], 1)[0])

    def _write(self, staging: Buffer, place: Place, i: Expr, lane: Expr) -> None:
        plan, matmul = self.plan, self.plan.matmul
        per_row = self._columns // _VECTOR
        with unrolled("round", ceil_div(self._rows * per_row, plan.tile.lanes)) as number:
            vector = number * plan.tile.lanes + lane
            row, column = vector // per_row, vector % per_row * _VECTOR
            a = place.first_a + place.warp_a + i * self._rows + row
            b = place.first_b + place.warp_b + column
            inside = (
                is_inside(a, matmul.a.rows, plan.block_a),
                is_inside(b, matmul.b.rows, plan.block_b),
            )
            with when(row < self._rows, *inside):
                position = matmul.batch.at(place.batch), matmul.a.rows.at(a), matmul.b.rows.at(b)
                target = alias("output", evaluate_at(target_of(self._output), *position), 4)
                source = alias("staged", staging[place.warp, row, column], 4)
                store(target[neighbours(0, 4)], source[neighbours(0, 4)])
