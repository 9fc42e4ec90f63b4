"""MX operands that decode in fewer instructions, given scales such as real weights have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tvm.script.ir_builder import tirx as T

from ...descriptions.formats import SCALE_BIAS, MxFormat
from ...descriptions.repacking import REPACKED
from ...descriptions.wgmma import WgmmaTile
from ...expressions.script import Buffer, Expr, alias, named, store, unrolled
from ...intrinsics.block_upcast import BLOCK_BYTES, LOOKED_UP_SCALES, MXFP4, BlockUpcast
from ...intrinsics.cuda_upcast import CudaUpcast, modest_scales
from ...intrinsics.fragments import each_lane
from ...intrinsics.transfers import neighbours
from ...intrinsics.upcast import RegisterUpcast
from ..cuda.mx_operand import MxOperand
from ..cuda.operands import BUFFERS, allocate_fragments, fragment_at
from ..cuda.panels import Cursor, Panel
from ..cuda.plan import Place

_TYPICAL_EXPONENT = -6  # of the largest weight in a block


class ModestOperand(MxOperand):
    """Applies each of the `accepted` scale bytes, after its headroom, with one multiply."""

    def __init__(self, general: MxOperand, accepted: range) -> None:
        self.accepted = accepted
        super().__init__(general.panels, general.load)

    @staticmethod
    def beside(general: MxOperand) -> ModestOperand | None:
        """None where it would gain nothing."""
        fmt, dtype = general.upcast.fmt, general.upcast.dtype
        if (fmt, dtype) == (MXFP4, "bfloat16"):
            return _LookedUpOperand(general, LOOKED_UP_SCALES)
        accepted = None if fmt is REPACKED else modest_scales(fmt, dtype)
        return None if accepted is None else ModestOperand(general, accepted)

    def _chosen_upcast(self, fmt: MxFormat) -> RegisterUpcast:
        general = super()._chosen_upcast(fmt)
        assert isinstance(general, CudaUpcast)
        if not general.scaled:  # typical weights go to the middle of float16's range
            typical = SCALE_BIAS + _TYPICAL_EXPONENT - fmt.element.largest_exponent
            self.headroom = self.accepted[len(self.accepted) // 2] - typical
        return replace(general, scaled=True, modest=True)


class _LookedUpOperand(ModestOperand):
    """For BlockUpcast: a lane holds the whole blocks of its rows."""

    def allocate(self) -> None:
        shape = BUFFERS, self.count, self.layout.lanes, len(self._firsts) * BLOCK_BYTES
        self.fragments = named("blocks", T.alloc_buffer(shape, "uint8", scope="warp", layout=None))
        self._allocate_scales()

    def fetch(self, tiles: Mapping[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        column = (place.warp_k * self.plan.tiling.steps + cursor.step) * BLOCK_BYTES
        with each_lane(self.layout.lanes) as lane, unrolled("i", self.count) as i:
            for n, first in enumerate(self._firsts):
                row = place.warp_a + i * self.layout.shape[0] + self.layout.row_index(lane, first)
                source = alias("source", tiles[self.panels[0]][cursor.slot, row, column], 4)
                block = self.fragments[cursor.step % BUFFERS, i, lane, n * BLOCK_BYTES]
                store(alias("block", block, 4)[neighbours(0, 4)], source[neighbours(0, 4)])
        self._fetch_scales(tiles, place, cursor)

    def decode(self, step: Expr) -> Buffer:
        assert isinstance(self.plan.tile, WgmmaTile)
        values = allocate_fragments("weights", (self.count,), self.layout, self.upcast.dtype)
        with unrolled("i", self.count) as i:
            held = (fragment_at(x, step % BUFFERS, i) for x in (self.scales, self.fragments))
            BlockUpcast(self.plan.tile).place(fragment_at(values, i), *held)
        return values
