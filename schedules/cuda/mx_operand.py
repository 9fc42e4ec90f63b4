"""An A operand that stays coded until it is in registers. A step is 32 elements along K."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product
from operator import or_

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.formats import E8M0
from ...descriptions.layouts import Step
from ...descriptions.mma import MmaTile, instructions_for
from ...descriptions.repacking import REPACKED
from ...expressions.cuda_decode import ptx
from ...expressions.script import Buffer, Expr, Window, alias, named, store, unrolled
from ...intrinsics.cuda_upcast import MODEST_SCALES, CudaUpcast
from ...intrinsics.fragments import each_lane
from ...intrinsics.mma import Compute, Fill
from ...intrinsics.repacked import WordLoad, WordUpcast
from ...intrinsics.transfers import Load
from .operands import BUFFERS, SHARED, DenseOperand, allocate_fragments, fragment_at
from .panels import Cursor, Panel
from .plan import Place

_RUN = 8  # elements of one row that a lane holds in a step
_DECODING_REGISTERS = 8


class _ByteCodeLoad(Load):
    """A packed tile's A fragment of one-byte codes: eight neighbours of each of a lane's rows."""

    @property
    def dtype(self) -> str:
        return "uint8"

    def simultaneous_steps(self) -> tuple[Step, ...]:
        return self.layout.lane_steps[:4]

    def implement(self, *buffers: Buffer) -> None:
        fragment, memory = buffers
        with each_lane() as lane:
            for first in range(0, self.layout.elements, _RUN):
                source = alias("source", memory[self.layout.position(lane, first)], 1, "uint64")
                store(alias("codes", fragment[lane, first], 1, "uint64")[0], source[0])


class MxOperand(DenseOperand):
    """Its panels are the codes and the scales; `load` brings a lane the codes of its elements."""

    def __init__(self, panels: Sequence[Panel], load: Load | None = None) -> None:
        plan = panels[0].plan
        operand, dtype = plan.matmul.a, plan.tile.storage("A")
        assert operand.quantized is not None
        fmt = operand.quantized.fmt
        if fmt is REPACKED:
            load = WordLoad(plan.tile, "A", SHARED)
        elif load is None and fmt.codes_per_byte == 1:
            load = _ByteCodeLoad(plan.tile, "A", SHARED)
        # Loading 4-bit codes like a fragment of bytes hands each lane one word of each of its rows.
        bytes_tile = MmaTile(instructions_for(plan.chip.sm, "uint8", "int32")[0])
        super().__init__(panels, load or Load(bytes_tile, "A", SHARED))
        # float16 cannot hold every scaled weight, so there the scale meets each block's sum.
        scaled = dtype != "float16" or operand.dtype == dtype or fmt.scale is not E8M0
        self.upcast = CudaUpcast(fmt, dtype, _RUN, "warp", "warp", scaled, plan.chip.has_fp8_cvt)
        if fmt is REPACKED:
            self.upcast = WordUpcast(fmt, dtype, _RUN, "warp", "warp")
        self._hopes_for_modest_scales = plan.issue_bound and scaled and fmt.name == "mxfp4"
        self.decoded_a_cycle = 48 if fmt is REPACKED else 25  # by one multiprocessor, beside wgmma
        self.layout = plan.tile.layout("A")
        self._firsts = range(0, self.layout.elements, _RUN)  # of each row that a lane holds

    @property
    def registers(self) -> int:
        scales, decoded = BUFFERS * len(self._firsts), self.layout.elements // 2
        return super().registers + self.count * (scales + decoded) + _DECODING_REGISTERS

    def allocate(self) -> None:
        super().allocate()
        shape = (BUFFERS, self.count, self.layout.lanes, len(self._firsts))
        scales = T.alloc_buffer(shape, self.upcast.scale_dtype, scope="warp", layout=None)
        self.scales = named("scales", scales)

    def fetch(self, tiles: Mapping[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        super().fetch(tiles, place, cursor)
        panel, (rows, length) = self.panels[1], self.layout.shape
        first_k = (place.warp_k * self.plan.tiling.steps + cursor.step) * length
        with each_lane(self.layout.lanes) as lane, unrolled("fragment", self.count) as number:
            for held, first in enumerate(self._firsts):
                row, k = self.layout.position(lane, first)
                row += place.warp_a + number * rows
                column = (first_k + k) // self.upcast.fmt.block_size
                column += panel.skew(place, place.first_a + row, cursor.k_tile)
                place_in_tile = (column, row) if panel.source.transposed else (row, column)
                scale = tiles[panel][(cursor.slot, *place_in_tile)].astype(self.scales.dtype)
                store(self.scales[cursor.step % BUFFERS, number, lane, held], scale)

    def decode(self, step: Expr) -> Buffer:
        """Fragments with the warp's weights for a step."""
        storage = self.plan.tile.storage("A")
        values = allocate_fragments("weights", (self.count,), self.layout, storage)
        held = list(product(range(self.count), range(len(self._firsts))))
        buffer = step % BUFFERS

        def emit(upcast: CudaUpcast, lane: Expr) -> None:
            with unrolled("i", self.count) as i, unrolled("row", len(self._firsts)) as row:
                codes = row * (self.load.layout.elements // len(self._firsts))
                upcast.place(
                    Window(values, (i, lane, row * _RUN)),
                    *[Window(self.scales, (buffer, i, lane, row))] * upcast.scaled,
                    Window(self.fragments, (buffer, i, lane, codes)),
                )

        with each_lane(self.layout.lanes) as lane:
            emit(
                replace(self.upcast, modest=True) if self._hopes_for_modest_scales else self.upcast,
                lane,
            )
            if self._hopes_for_modest_scales:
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
                self._add_scaled(fragment_at(sums, i, j), part, step, i)

    def _add_scaled(self, sums: Window, part: Window, step: Expr, i: Expr) -> None:
        layout = self.plan.tile.layout("C")
        with each_lane() as lane:
            scales = {
                self.layout.row_index(0, first): self.upcast.scale_value(
                    self.scales[step % BUFFERS, i, lane, held]
                )
                for held, first in enumerate(self._firsts)
            }
            for element in range(layout.elements):
                total, scale = sums[lane, element], scales[layout.row_index(0, element)]
                # In PTX, because TVM's compiler flags would flush the smallest scale to zero.
                T.evaluate(T.ptx.fma.rn.f32(total, part[lane, element], scale, total))
