"""The tiles that TMA loads, and the load that gives wgmma's lanes their MX codes."""

from __future__ import annotations

from tvm import tirx

from ...descriptions.layouts import Step
from ...descriptions.wgmma import SWIZZLE_BYTES
from ...expressions.cuda_decode import permute
from ...expressions.script import Buffer, Expr, Window, alias, scratch, store, u32, unrolled, when
from ...intrinsics.fragments import each_lane
from ...intrinsics.transfers import CodeLoad, neighbours
from ...intrinsics.wgmma import Slabs
from ..cuda.panels import Cursor, Panel
from ..cuda.plan import Place
from ..tiles import ceil_div
from .tensor_maps import Strided

_SWIZZLE_LINES = 8  # a box starts where the swizzle's pattern does


class BoxedPanel:
    """A panel that arrives as boxes at most 128 bytes wide. `blocks` blocks each load a share.

    TMA takes several times as long to fill a line past the edge with zeros as to load one. So
    the last tile has a map with a shorter box, and its other lines keep what they held.
    """

    def __init__(self, panel: Panel, tensor: Strided, blocks: int = 1) -> None:
        self.panel, self._tensor, self._blocks = panel, tensor, blocks
        lines, length = panel.shape
        width = min(length, SWIZZLE_BYTES // panel.element_bytes)
        self.shape = length // width, lines, width
        self.slabs = Slabs(lines, panel.source.transposed)

    def encode(self) -> None:
        """On the host: describe the source."""
        rows, lines = self.panel.source.rows, self.shape[1]
        self._shares: list[Expr] = []  # the lines of each map's box
        if not (self._trims_edge and rows.bound and rows.bound <= lines):
            self._shares.append(lines // self._blocks)
        if self._trims_edge:
            left, unit = (rows.extent - 1) % lines + 1, _SWIZZLE_LINES if self._blocks > 1 else 1
            self._shares.append(ceil_div(left, unit * self._blocks) * unit)
        # wgmma itself would truncate float32, which biases every product toward zero.
        name, rounds_to_tf32 = self.panel.source.name + "_map", self.panel.dtype == "float32"
        self.maps = [
            self._tensor.encode(name, (share, self.shape[2]), rounds_to_tf32)
            for share in self._shares
        ]

    def bytes_at(self, place: Place) -> Expr:
        """What a K tile's loads bring to each block."""
        first, last = (tirx.convert(self._shares[n]).astype("int32") for n in (0, -1))
        share = tirx.Select(self._is_whole(place), first, last)
        return share * (self.panel.bytes // self.shape[1] * self._blocks)

    def load(self, tile: Buffer, place: Place, cursor: Cursor, barrier: Expr, rank: Expr) -> None:
        """Start this block's share of a K tile's loads."""
        count, lines, width = self.shape
        along, across = cursor.k_tile * self.panel.columns, self.panel.first_row(place)
        if self.slabs.transposed:
            along, across = across, along
        elif self._trims_edge and self.panel.plan.tiling.multicast > self._blocks:
            # A cluster's last block may lie wholly past the edge.
            across = tirx.min(across, (self.panel.source.rows.extent - 1) // lines * lines)
        is_whole = self._is_whole(place)
        for tensor, share, is_used in zip(
            self.maps, self._shares, (is_whole, tirx.Not(is_whole)), strict=False
        ):
            line = rank * share if self._blocks > 1 else 0
            with when(is_used), unrolled("slab", count) as slab:
                # A tile of one slab may be declared without that dimension.
                target = tile[(cursor.slot, *[slab] * (len(tile.shape) - 3), line, 0)]
                corner = along + slab * width, across + line, place.batch
                tensor.load(target, corner, barrier, self._blocks)

    @property
    def _trims_edge(self) -> bool:
        plan, rows = self.panel.plan, self.panel.source.rows
        if self.slabs.transposed or plan.grouped_rows or plan.matmul.indexes_by_result:
            return False
        return rows.size is None or rows.size % self.shape[1] > 0

    def _is_whole(self, place: Place) -> Expr:
        """Whether the tile takes the first of the maps."""
        if len(self.maps) == 1:
            return tirx.const(True)
        return self.panel.first_row(place) <= self.panel.source.rows.extent - self.shape[1]

    def window(self, tile: Buffer, slot: Expr, row: Expr, k: Expr) -> Window:
        """The part of a stage from a row and a K on."""
        return Window(tile, (slot, *self.slabs.position(row, k, self.panel.dtype)))


class CodeGather(CodeLoad):
    """32 codes of each row. In K's own order, a lane holds every fourth pair of them."""

    def simultaneous_steps(self) -> tuple[Step, ...]:
        return self.layout.lane_steps[2:5]

    def implement(self, *buffers: Buffer) -> None:
        fragment, memory = buffers
        gather = self._pick_bytes if self.codes_per_byte == 2 else self._load_pairs
        with each_lane(self.tile.lanes) as lane:
            gather(fragment, memory, lane)

    def _pick_bytes(self, fragment: Buffer, memory: Buffer, lane: Expr) -> None:
        selector = self.layout.col_index(lane, 0).astype("uint32") * u32(0x11) + u32(0x40)
        for first in range(0, self.layout.elements, 4):
            source = alias("source", memory[self.layout.row_index(lane, first), 0], 4)
            block = scratch("block", 4, "uint32")
            store(block[neighbours(0, 4)], source[neighbours(0, 4)])
            halves = [permute(block[i], block[i + 1], selector) for i in (0, 2)]
            store(
                alias("codes", fragment[lane, first], 1)[0], permute(halves[0], halves[1], 0x5410)
            )

    def _load_pairs(self, fragment: Buffer, memory: Buffer, lane: Expr) -> None:
        for first in range(0, self.layout.elements, 4):
            lower, upper = (
                alias("pair", memory[self.layout.position(lane, i)], 1, "uint16")[0].astype(
                    "uint32"
                )
                for i in (first, first + 2)
            )
            store(alias("codes", fragment[lane, first], 1)[0], lower | upper << u32(16))
