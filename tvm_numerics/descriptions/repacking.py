"""MXFP4 with each block's 128 bits of codes in the order that NVIDIA's tensor cores decode fastest.

A block is four 32-bit words. Word t holds the pairs of elements that start at 2 t + 8 p, which are
lane t's part of a row of an A fragment. Pair 0 lies where two bfloat16 have their sign, lowest two
exponent bits and highest mantissa bit, and pairs 1 and 2 do so after a rotation. One multiply
carries the remaining bits, pair 3, there.

Read so, an element is 2^126 times too small. Its scale byte is the exponent field of the bfloat16
that makes up for this too, short of HEADROOM, by which the sums are multiplied. The scales are
transposed, so that those of a tile are neighbours.
"""

from dataclasses import dataclass
from functools import cached_property

from .arguments import require_one_of
from .formats import E2M1, FORMATS, MxFormat
from .layouts import Index, doublings
from .mma import MmaTile

WORD_DTYPE = "int32"
SLOTS = 8  # elements in a word: slot 2 p + h is half h of pair p
IN_BFLOAT16 = 6, 7, 8, 15  # the places of a code's bits, lowest first
ROTATIONS = 0, 3, 6
REMAINING = 4, 0, 1, 3
HEADROOM = 16
SCALE_SHIFT = 126 - HEADROOM  # added to a checkpoint's scale byte

# By slot, the place in the word of each bit of the code.
PLACES = (
    *(
        tuple((place + half + rotation) % 32 for place in IN_BFLOAT16)
        for rotation in ROTATIONS
        for half in (0, 16)
    ),
    *(tuple(place + half for place in REMAINING) for half in (0, 16)),
)


def word_and_slot(k: Index) -> tuple[Index, Index]:
    """Where a row keeps its element k."""
    return k // 32 * 4 + k % 8 // 2, k % 32 // 8 * 2 + k % 2


# Users store these arrays, so another layout needs another name.
REPACKED = MxFormat("mxfp4_repacked_v1", E2M1)


def find_weight_format(argument: str, name: str) -> MxFormat:
    """The format that a user named for a matmul's weights, which may be the repacked one."""
    require_one_of(argument, name, [*FORMATS, REPACKED.name])
    return FORMATS.get(name, REPACKED)


@dataclass(frozen=True)
class InOrderTile(MmaTile):
    """A tile that repeats along K and keeps K in the instruction's order, as wgmma does."""

    @property
    def shape_name(self) -> str:
        return "m{}n{}k{}".format(*self.shape)

    @cached_property
    def _k_order(self) -> list[int]:
        return doublings(1, self.shape[2])
