"""The load and the upcast of repacked MXFP4, for mma.sync and wgmma alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..descriptions.cuda_chips import WARP_LANES
from ..descriptions.layouts import Layout, Step
from ..descriptions.repacking import HEADROOM, IN_BFLOAT16, REMAINING, ROTATIONS, WORD_DTYPE
from ..expressions import cuda_decode
from ..expressions.repacked import decode_slot
from ..expressions.script import Buffer, Expr, Window, alias, store, u32
from .cuda_upcast import CudaUpcast
from .fragments import each_lane
from .intrinsic import Parameter
from .transfers import Load, load_matrices


class WordLoad(Load):
    """One block of each of a tile's rows of A. A lane gets its own word of two of them."""

    @property
    def dtype(self) -> str:
        return WORD_DTYPE

    @property
    def layout(self) -> Layout:
        lanes = tuple((row, k // 2) for row, k in self.tile.layout("A").lane_steps)
        return Layout(lanes, ((8, 0),))

    def simultaneous_steps(self) -> tuple[Step, ...]:
        return self.layout.lane_steps[2:5]

    def implement(self, *buffers: Buffer) -> None:
        fragment, memory = buffers
        with each_lane(self.tile.lanes) as lane:
            words = alias("words", fragment[lane, 0], 2)
            load_matrices([words[0], words[1]], memory[lane // WARP_LANES * 16 + lane % 16, 0])


@dataclass(frozen=True)
class WordUpcast(CudaUpcast):
    """A word's elements over 2^HEADROOM as bfloat16, in the order of its slots."""

    def parameters(self) -> Sequence[Parameter]:
        return [*super().parameters()[:-1], Parameter("word", (1,), WORD_DTYPE, self.source_scope)]

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        (values, scale, word), (slot,) = buffers, indices
        return values[slot], decode_slot(word[0], slot, scale[0], self.dtype, HEADROOM)

    def implement(self, *buffers: Buffer) -> None:
        values, scale, words = buffers
        word = words[0].astype("uint32")
        placed = [word >> u32(n) | word << u32(32 - n) if n else word for n in ROTATIONS]
        shifts = {to - of for of, to in zip(REMAINING, IN_BFLOAT16, strict=True)}
        placed.append((word & _in_both_halves(REMAINING)) * u32(sum(1 << n for n in shifts)))
        pairs = [pair & _in_both_halves(IN_BFLOAT16) for pair in placed]
        factor = scale[0] * _in_both_halves([7])  # into the exponent field
        out = alias("out", values[0], len(pairs))
        for index, pair in enumerate(pairs):
            store(out[index], cuda_decode.multiply_bfloat16(pair, factor))


def _in_both_halves(places: Sequence[int]) -> Expr:
    return cuda_decode.twice(sum(1 << place for place in places))
