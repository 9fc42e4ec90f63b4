"""The MXFP4 upcast for wgmma, whose lanes each need every fourth byte of a block."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..descriptions.formats import FORMATS
from ..descriptions.wgmma import WgmmaTile
from ..expressions.cuda_decode import multiply_bfloat16, permute, ptx, twice
from ..expressions.mx_decode import decode
from ..expressions.script import Buffer, Expr, Window, alias, store, u32
from .fragments import GuardedIntrinsic, each_lane, fragment_parameter
from .intrinsic import Parameter

MXFP4 = FORMATS["mxfp4"]
BLOCK_BYTES = MXFP4.block_size // MXFP4.codes_per_byte
ROWS = 2  # of which a lane holds elements
# Over 2^128, an element's magnitude is all in the lower byte of a bfloat16.
_SHRINK, _LAST_PLACE = 128, -133
LOOKED_UP_SCALES = range(255 - _SHRINK)  # those that leave a finite factor to make up for that
_FLAGS = 0x40404040


@dataclass(frozen=True)
class BlockUpcast(GuardedIntrinsic):
    """An A fragment of bfloat16, where a lane has its rows' whole blocks, and LOOKED_UP_SCALES.

    Each code picks its magnitude from a table, which takes a fifth fewer instructions than to
    gather a lane's bytes into a word and mask that.
    """

    tile: WgmmaTile

    def name_parts(self) -> Sequence[str]:
        return "wgmma", "upcast", MXFP4.name, "bfloat16"

    def parameters(self) -> Sequence[Parameter]:
        lanes = self.tile.lanes
        return (
            fragment_parameter("values", self.tile.layout("A"), "bfloat16"),
            Parameter("scales", (lanes, ROWS), "uint32", "warp"),
            Parameter("blocks", (lanes, ROWS * BLOCK_BYTES), "uint8", "warp", BLOCK_BYTES),
        )

    def loops(self) -> tuple[str, tuple[int, ...]]:
        return "SS", (self.tile.lanes, self.tile.layout("A").elements)

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        (values, scales, blocks), (lane, i), layout = buffers, indices, self.tile.layout("A")
        row = i // (layout.elements // ROWS)
        byte = blocks[lane, row * BLOCK_BYTES + layout.col_index(lane, i) // 2]
        return values[lane, i], decode(MXFP4, byte, i, scales[lane, row], "bfloat16")

    def implement(self, *buffers: Buffer) -> None:
        values, scales, blocks = buffers
        lower_bytes = np.ldexp(MXFP4.element.magnitudes, -_SHRINK - _LAST_PLACE).astype(np.uint8)
        small, large = map(int, lower_bytes.view("<u4"))
        with each_lane(self.tile.lanes) as lane:
            words, out = (alias("words", x[lane, 0], 4 * ROWS) for x in (blocks, values))
            first = self.tile.layout("A").col_index(lane, 0).astype("uint32") // u32(2)
            # This adds nothing. ptxas would set a register anew for each use of a plain constant.
            smalls, flags = (ptx("mad.hi.u32", first, u32(1), u32(x)) for x in (small, _FLAGS))
            for n in range(0, 4 * ROWS, 2):
                codes = permute(words[n], words[n + 1], first * u32(0x11) + u32(0x40))
                magnitudes = permute(smalls, u32(large), codes & u32(0x7777))
                # A negative code picks a flag's sign, 0. The factor's own sign turns that round.
                signs = permute(flags, u32(_FLAGS), codes) * u32(2)
                factor = scales[lane, n // 4] * twice(0x80) + twice(0x8000 | _SHRINK << 7)
                for pair, selector in enumerate((0x5140, 0x7362), n):
                    store(
                        out[pair], multiply_bfloat16(permute(magnitudes, signs, selector), factor)
                    )
