"""The kernel for a few rows of MXFP4 or MXFP6, where the instructions that decode are the limit.

One multiply applies every scale of the size that real weights have. A block takes that short way
until a K tile arrives with a larger one, and the general way from there on.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial, reduce
from operator import or_

from tvm.script.ir_builder import tirx as T

from ...expressions.script import Buffer, Expr, alias, scratch, store, u32, when
from ...intrinsics.cuda_upcast import MODEST_SCALES, CudaUpcast, modest_scales
from ...intrinsics.transfers import neighbours
from ..sources import Source
from .copies import each_own_chunk
from .mma_kernel import MmaKernel
from .mx_operand import MxOperand
from .panels import Cursor, Panel
from .plan import Place, Plan
from .synchronization import await_own_copies


class ScreenedKernel(MmaKernel):
    def __init__(self, plan: Plan, sources_a: Sequence[Source], source_b: Source) -> None:
        super().__init__(plan, sources_a, source_b)
        self._has_large_scale: Expr | None = None  # while the short way is being emitted

    def _run_pipeline(self, tiles: dict[Panel, Buffer], sums: Buffer, place: Place) -> None:
        modest = self._modest_operand()
        if modest is None:
            return super()._run_pipeline(tiles, sums, place)
        state = scratch("screening", 2, "int32")
        done, self._has_large_scale = state[0], state[1]
        store(done, 0)
        self._start_pipeline(tiles, place)

        def multiply(number: Expr, *slots: Expr) -> None:
            with when(self._has_large_scale == 0):
                self._multiply_tile(modest, tiles, sums, place, number, *slots)
                store(done, number + 1)

        self._run_unrolled(multiply)
        self._has_large_scale = None
        self._run_rolled(partial(self._multiply_tile, self.a, tiles, sums, place), done)

    def _modest_operand(self) -> MxOperand | None:
        """A's own registers with the short decode; None where there is none that pays."""
        if not (self._unrolls and isinstance(self.a, MxOperand)):
            return None
        modest, upcast = copy(self.a), self.a.upcast
        if type(upcast) is not CudaUpcast or upcast.dtype != "bfloat16":
            return None
        modest.upcast = replace(upcast, modest=True)
        return modest if modest_scales(upcast.fmt, upcast.dtype) == range(MODEST_SCALES) else None

    def _await_tile(self, tiles: dict[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        """Each thread looks at the scales that it has copied, and the barrier tells the others."""
        if self._has_large_scale is None:
            return super()._await_tile(tiles, place, cursor)
        panel, seen = self.a.panels[1], scratch("seen", 1, "uint32")[0]
        count = panel.chunk_bytes // 4
        store(seen, u32(0))
        await_own_copies(self.plan.tiling.stages - 2)
        with each_own_chunk(panel, place, cursor.k_tile) as chunk, when(*chunk.exists):
            landed = alias("landed", tiles[panel][(cursor.slot, *chunk.in_tile)], count)
            words = scratch("words", count, "uint32")
            store(words[neighbours(0, count)], landed[neighbours(0, count)])
            store(seen, reduce(or_, (words[n] for n in range(count)), seen))
        is_large = (seen & u32(MODEST_SCALES * 0x01010101)) != u32(0)
        store(
            self._has_large_scale, T.cuda.syncthreads_or(is_large.astype("int32")).astype("int32")
        )
