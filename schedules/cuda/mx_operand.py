"""An A operand that stays coded until it is in registers. A step is 32 elements along K."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import or_

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.formats import E8M0, MxFormat
from ...descriptions.repacking import REPACKED
from ...descriptions.rocm_chips import RocmChip
from ...expressions.cuda_decode import ptx
from ...expressions.script import Buffer, Expr, Window, named, store, unrolled
from ...intrinsics.cuda_upcast import MODEST_SCALES, CudaUpcast
from ...intrinsics.fragments import each_lane
from ...intrinsics.mma import Compute, Fill
from ...intrinsics.repacked import WordLoad, WordUpcast
from ...intrinsics.rocm_upcast import RocmUpcast
from ...intrinsics.transfers import CodeLoad, Load
from ...intrinsics.upcast import RegisterUpcast
from .operands import BUFFERS, SHARED, DenseOperand, allocate_fragments, fragment_at
from .panels import Cursor, Panel
from .plan import Place

_RUN = 8  # neighbours in a row that a lane decodes at once
_DECODING_REGISTERS = 8


class MxOperand(DenseOperand):
    """Its panels are the codes and the scales; `load` brings a lane the codes of its elements."""

    headroom = 0  # weights come out 2 to this power too large

    def __init__(self, panels: Sequence[Panel], load: Load | None = None) -> None:
        plan, quantized = panels[0].plan, panels[0].plan.matmul.a.quantized
        assert quantized is not None
        fmt = quantized.fmt
        if fmt is REPACKED:
            load = WordLoad(plan.tile, "A", SHARED)
        load = load or CodeLoad(plan.tile, "A", SHARED, codes_per_byte=fmt.codes_per_byte)
        super().__init__(panels, load)
        self.layout = plan.tile.layout("A")
        self._blocks = self.layout.col_index(0, _RUN - 1) // fmt.block_size + 1  # that a run meets
        self._firsts = range(0, self.layout.elements, _RUN)  # of each run that a lane holds
        self.upcast = self._chosen_upcast(fmt)
        self._for_modest_scales = None
        may_pay = plan.issue_bound and fmt.name == "mxfp4" and self.upcast.dtype == "bfloat16"
        if may_pay and isinstance(self.upcast, CudaUpcast):
            self._for_modest_scales = replace(self.upcast, modest=True)
        # A lane needs the scales of its runs, or else of its sums' rows, which may be others.
        self._scaled_elements: Sequence[int] = range(0, self.layout.elements, _RUN // self._blocks)
        if not self.upcast.scaled:
            sums = plan.tile.layout("C")
            of_rows = {sums.row_index(0, element): element for element in range(sums.elements)}
            self._scaled_elements = list(of_rows.values())

    def _chosen_upcast(self, fmt: MxFormat) -> RegisterUpcast:
        chip, dtype = self.plan.chip, self.plan.tile.storage("A")
        # float16 cannot hold every scaled weight, so there the scale meets each block's sum.
        scaled = dtype != "float16" or self.plan.matmul.a.dtype == dtype or fmt.scale is not E8M0
        common = fmt, dtype, _RUN, "warp", "warp"
        if isinstance(chip, RocmChip):
            return RocmUpcast(*common, scaled, chip.has_scaled_cvt)
        if fmt is REPACKED:
            return WordUpcast(*common)
        return CudaUpcast(*common, scaled, chip.has_fp8_cvt, blocks=self._blocks)

    @property
    def registers(self) -> int:
        scales, decoded = BUFFERS * len(self._scaled_elements), self.layout.elements // 2
        return super().registers + self.count * (scales + decoded) + _DECODING_REGISTERS

    def allocate(self) -> None:
        super().allocate()
        self._allocate_scales()

    def _allocate_scales(self) -> None:
        shape = (BUFFERS, self.count, self.layout.lanes, len(self._scaled_elements))
        scales = T.alloc_buffer(shape, self.upcast.scale_dtype, scope="warp", layout=None)
        self.scales = named("scales", scales)

    def fetch(self, tiles: Mapping[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        super().fetch(tiles, place, cursor)
        self._fetch_scales(tiles, place, cursor)

    def _fetch_scales(self, tiles: Mapping[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        panel, (rows, length) = self.panels[1], self.layout.shape
        first_k = (place.warp_k * self.plan.tiling.steps + cursor.step) * length
        with each_lane(self.layout.lanes) as lane, unrolled("fragment", self.count) as number:
            for held, first in enumerate(self._scaled_elements):
                if self.upcast.scaled:
                    row, k = self.layout.position(lane, first)
                else:  # the step is one block
                    row, k = self.plan.tile.layout("C").row_index(lane, first), 0
                row += place.warp_a + number * rows
                column = (first_k + k) // self.upcast.fmt.block_size
                line, along = (column, row) if panel.source.transposed else (row, column)
                along += panel.skew(place, cursor.k_tile, line)
                scale = tiles[panel][cursor.slot, line, along].astype(self.scales.dtype)
                store(self.scales[cursor.step % BUFFERS, number, lane, held], scale + self.headroom)

    def decode(self, step: Expr) -> Buffer:
        """Fragments with the warp's weights for a step."""
        storage = self.plan.tile.storage("A")
        values = allocate_fragments("weights", (self.count,), self.layout, storage)
        held = list(product(range(self.count), range(len(self._firsts))))
        buffer = step % BUFFERS

        def emit(upcast: RegisterUpcast, lane: Expr) -> None:
            with unrolled("i", self.count) as i, unrolled("row", len(self._firsts)) as row:
                codes = row * (self.load.layout.elements // len(self._firsts))
                upcast.place(
                    Window(values, (i, lane, row * _RUN)),
                    *[Window(self.scales, (buffer, i, lane, row * self._blocks))] * upcast.scaled,
                    Window(self.fragments, (buffer, i, lane, codes)),
                )

        with each_lane(self.layout.lanes) as lane:
            emit(self._for_modest_scales or self.upcast, lane)
            if self._for_modest_scales:
                # Decode again if a scale was too large. The loop runs at most once; an `if` would
                # be predicated, and so cost its issue slots even when it is skipped.
                scales = reduce(or_, (self.scales[buffer, i, lane, row] for i, row in held))
                too_large = ptx("and.b32", scales, tirx.const(MODEST_SCALES, "uint32"))
                with T.While(too_large != 0):
                    emit(self.upcast, lane)
                    store(too_large, too_large & (too_large - 1))
        return values

    def multiply(self, sums: Buffer, b: DenseOperand, step: Expr) -> None:
        tile, values = self.plan.tile, self.decode(step)
        with unrolled("i", self.count) as i, unrolled("j", b.count) as j:
            operands = fragment_at(values, i), b.current(step, j)
            if self.upcast.scaled:
                Compute(tile).place(fragment_at(sums, i, j), *operands)
            else:
                part = fragment_at(allocate_fragments("part", (), tile.layout("C"), "float32"))
                Fill(tile).place(part)
                Compute(tile).place(part, *operands)
                self.add_scaled(fragment_at(sums, i, j), part, step, i)

    def add_scaled(self, sums: Window, part: Window, step: Expr, i: Expr) -> None:
        """Add the products of a step's bare elements, times their scales, to as many sums."""
        layout = self.plan.tile.layout("C")
        with each_lane(layout.lanes) as lane:
            scales = {
                layout.row_index(0, first): self.upcast.scale_value(
                    self.scales[step % BUFFERS, i, lane, held]
                )
                for held, first in enumerate(self._scaled_elements)
            }
            for element in range(int(part.buffer.shape[-1])):
                scale = scales[layout.row_index(0, element)]
                self.upcast.add_scaled(sums[lane, element], part[lane, element], scale)
