"""A tile's stages take a shorter decode, until one has a scale that real weights seldom have."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from operator import or_

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cuda_chips import WARP_LANES
from ...expressions.cuda_decode import ptx
from ...expressions.script import Buffer, Expr, alias, named, scratch, store, u32, unrolled, when
from ...intrinsics.fragments import each_lane
from ...intrinsics.hopper_ptx import await_products
from ..cuda.plan import Place
from ..tiles import is_inside
from .coded_products import CodedProducts
from .modest_operands import ModestOperand
from .products import Products, Stage

_EACH_BYTE = 0x01010101


class Shortcut:
    def __init__(self, general: CodedProducts, weights: ModestOperand) -> None:
        self.plan, self._weights = weights.plan, weights
        self._products = CodedProducts(general.tile, general.a, general.b, weights)

    @classmethod
    def before(cls, general: Products) -> Shortcut | None:
        """None where it would gain nothing."""
        if isinstance(general, CodedProducts) and (modest := ModestOperand.beside(general.weights)):
            return cls(general, modest)
        return None

    def run(
        self,
        place: Place,
        sums: Buffer,
        awaited: Callable[[Expr], Stage],
        multiply: Callable[[Products, Stage, Expr], None],
    ) -> Expr:
        """Multiply a tile's first stages, and return how many."""
        rows, state = self._rows_left(place), scratch("shortcut", 2, "int32")
        done, end = state[0], state[1]
        store(done, 0)
        store(end, self.plan.k_tiles)
        with T.While(done < end):
            stage = awaited(done)
            with T.If(self._suits(stage, rows)):
                with T.Then():
                    multiply(self._products, stage, done)
                    store(done, done + 1)
                with T.Else():
                    await_products(0)
                    store(end, 0)
        await_products(0)
        self._remove_headroom(sums)
        return named("done", T.Bind(done))

    def _rows_left(self, place: Place) -> Expr | None:
        """From the warpgroup's first on; None if every tile is whole."""
        plan, first = self.plan, place.first_a + place.warp_a
        if is_inside(first, plan.matmul.a.rows, plan.block_a * plan.tiling.multicast) is True:
            return None
        # As an instruction, or the compiler would divide the tile's number in every stage.
        return ptx("mov.b32", (plan.matmul.a.rows.extent - first).astype("int32"), dtype="int32")

    def _suits(self, stage: Stage, rows: Expr | None) -> Expr:
        """Each warp looks at all of its warpgroup's rows, so they agree without a barrier."""
        weights, panel = self._weights, self._weights.panels[1]
        lowest, words = weights.accepted.start - weights.headroom, panel.shape[1] // 4
        nudges = sorted({0, 0x80 - len(weights.accepted)})
        strange = scratch("strange", 1, "uint32")[0]
        store(strange, u32(0))
        with each_lane(weights.layout.lanes) as lane:
            for first in range(0, weights.count * weights.layout.shape[0], WARP_LANES):
                row = first + lane % WARP_LANES
                with when(rows is None or row < rows):
                    start = stage.tiles[panel][stage.cursor.slot, stage.place.warp_a + row, 0]
                    found = alias("found", start, words)
                    # A byte out of range gets its top bit. Only such a one can spoil a neighbour.
                    tops = (
                        found[n] + u32((nudge - lowest) * _EACH_BYTE % 2**32)
                        for n, nudge in product(range(words), nudges)
                    )
                    store(strange, reduce(or_, tops, strange))
        is_strange = (strange & u32(0x80 * _EACH_BYTE)) != u32(0)
        return T.cuda.any_sync(u32(2**32 - 1), is_strange.astype("int32")) == 0

    def _remove_headroom(self, sums: Buffer) -> None:
        weights = self._weights
        if weights.headroom:
            with (
                each_lane(weights.layout.lanes) as lane,
                unrolled("i", weights.count) as i,
                unrolled("element", int(sums.shape[-1])) as element,
            ):
                total = sums[i, 0, lane, element]
                store(total, total * tirx.const(2.0**-weights.headroom, "float32"))
