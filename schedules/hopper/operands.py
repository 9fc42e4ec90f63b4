"""The tiles that TMA loads, and the load that gives wgmma's lanes their 4-bit codes."""

from __future__ import annotations

from tvm import tirx

from ...descriptions.layouts import Layout, Step
from ...descriptions.wgmma import SWIZZLE_BYTES
from ...expressions.cuda_decode import ptx
from ...expressions.script import Buffer, Expr, Window, alias, scratch, store, unrolled
from ...intrinsics.fragments import each_lane
from ...intrinsics.transfers import Load
from ...intrinsics.wgmma import Slabs
from ..cuda.panels import Cursor, Panel
from ..cuda.plan import Place
from .tensor_maps import Strided


class BoxedPanel:
    """A panel that arrives as boxes at most 128 bytes wide. `blocks` blocks each load a share."""

    def __init__(self, panel: Panel, tensor: Strided, blocks: int = 1) -> None:
        self.panel, self._tensor, self._blocks = panel, tensor, blocks
        lines, length = panel.shape
        width = min(length, SWIZZLE_BYTES // panel.element_bytes)
        self.shape = length // width, lines, width
        self.slabs = Slabs(lines, panel.source.transposed)

    def encode(self) -> None:
        """On the host: describe the source."""
        _, lines, width = self.shape
        self.map = self._tensor.encode(
            self.panel.source.name + "_map", (lines // self._blocks, width)
        )

    def load(self, tile: Buffer, place: Place, cursor: Cursor, barrier: Expr, rank: Expr) -> None:
        """Start this block's share of a K tile's loads."""
        count, lines, width = self.shape
        along, across = cursor.k_tile * self.panel.columns, self.panel.first_row(place)
        if self.slabs.transposed:
            along, across = across, along
        line = rank * (lines // self._blocks) if self._blocks > 1 else 0
        with unrolled("slab", count) as slab:
            # A tile of one slab may be declared without that dimension.
            target = tile[(cursor.slot, *[slab] * (len(tile.shape) - 3), line, 0)]
            corner = along + slab * width, across + line, place.batch
            self.map.load(target, corner, barrier, self._blocks)

    def window(self, tile: Buffer, slot: Expr, row: Expr, k: Expr) -> Window:
        """The part of a stage from a row and a K on."""
        return Window(tile, (slot, *self.slabs.position(row, k, self.panel.dtype)))


class CodeGather(Load):
    """One block of 4-bit codes for each row. In K's own order, a lane holds every fourth byte."""

    @property
    def dtype(self) -> str:
        return "uint8"

    @property
    def layout(self) -> Layout:
        values = self.tile.layout("A")
        lanes, elements = (
            tuple((row, k // 2) for row, k in steps if (row, k) != (0, 1))
            for steps in (values.lane_steps, values.element_steps)
        )
        return Layout(lanes, elements)

    def simultaneous_steps(self) -> tuple[Step, ...]:
        return self.layout.lane_steps[2:5]

    def implement(self, *buffers: Buffer) -> None:
        fragment, memory = buffers
        with each_lane(self.tile.lanes) as lane:
            own = self.layout.col_index(lane, 0).astype("uint32") * tirx.const(0x11, "uint32")
            selector = own + tirx.const(0x40, "uint32")
            for first in range(0, self.layout.elements, 4):
                source = alias("source", memory[self.layout.row_index(lane, first), 0], 4)
                block = scratch("block", 4, "uint32")
                store(block[tirx.Ramp(0, 1, 4)], source[tirx.Ramp(0, 1, 4)])
                halves = [ptx("prmt.b32", block[i], block[i + 1], selector) for i in (0, 2)]
                word = ptx("prmt.b32", *halves, tirx.const(0x5410, "uint32"))
                store(alias("codes", fragment[lane, first], 1)[0], word)
