"""Fragment layouts as users meet them, and as buffers in "warp" scope."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..descriptions.arguments import require_one_of
from ..descriptions.cuda_chips import WARP_LANES
from ..descriptions.dtypes import ELEMENT_TYPES
from ..descriptions.layouts import Layout
from ..descriptions.mfma import MFMA_INSTRUCTIONS
from ..descriptions.mma import MMA_INSTRUCTIONS, OPERANDS, tiles_of
from ..expressions.script import Buffer, Expr, named
from .intrinsic import Intrinsic, Parameter

# A block annotation that our pipeline removes. TVM's pipelines, which would misplace barriers and
# registers, stop at a pragma whose value is a list, and quote its key.
PIPELINE_GUARD = 'pragma_ [tvm-numerics: compile these intrinsics with tir_pipeline="numerics"]'


class GuardedIntrinsic(Intrinsic):
    """An intrinsic that only `tir_pipeline="numerics"` lowers correctly."""

    def _implement(self, *buffers: Buffer) -> None:
        T.sblock_attr({PIPELINE_GUARD: []})
        super()._implement(*buffers)


class Fragment(Layout):
    """A layout with its TIR index maps."""

    @classmethod
    def of(cls, layout: Layout) -> Fragment:
        """Add the index maps to a layout."""
        return cls(layout.lane_steps, layout.element_steps)

    @property
    def index_map(self) -> Any:
        """(row, column) to (lane, element index), within one fragment."""
        return tirx.IndexMap.from_func(self._owner_expressions, index_dtype="int32")

    @property
    def inverse_index_map(self) -> Any:
        """(lane, element index) to (row, column)."""
        return tirx.IndexMap.from_func(lambda lane, i: self.position(lane, i), index_dtype="int32")

    def tiled_index_map(self, *indices: Expr) -> list[Expr]:
        """The map for `sch.transform_layout` on a buffer that holds many fragments.

        (..., row, column) goes to (..., fragment row, fragment column, lane, element index).
        """
        *outer, row, col = indices
        rows, cols = self.shape
        return [*outer, row // rows, col // cols, *self._owner_expressions(row % rows, col % cols)]

    def _owner_expressions(self, row: Expr, col: Expr) -> list[Expr]:
        """The index of a lane's only element would be a Python 0, which IndexMap rejects."""
        return [tirx.const(0, row.ty.dtype) + index for index in self.owner(row, col)]


def fragment(shape: str, dtype: str, operand: str) -> Fragment:
    """The layout of operand "A" (M x K), "B" (K x N) or "C" (M x N) for inputs of `dtype`.

    `shape` is an instruction's, such as "m16n8k16", or that of two side by side ("m16n16k16").
    AMD's are "16x16x16" and "32x32x8".
    """
    instructions = (*MMA_INSTRUCTIONS, *MFMA_INSTRUCTIONS)
    require_one_of("dtype", dtype, (one.in_dtype for one in instructions))
    tiles = {
        tile.shape_name: tile
        for instruction in instructions
        for tile in tiles_of(instruction)
        if instruction.in_dtype == dtype
    }
    require_one_of("shape", shape, tiles)
    require_one_of("operand", operand, OPERANDS)
    return Fragment.of(tiles[shape].layout(operand))


def fragment_parameter(name: str, layout: Layout, dtype: str) -> Parameter:
    """A fragment as an intrinsic's parameter: one row of elements for each lane."""
    return Parameter(name, (layout.lanes, layout.elements), dtype, "warp", layout.elements)


def per_register(dtype: str) -> int:
    """How many elements of `dtype` share a register."""
    return max(1, 32 // ELEMENT_TYPES[dtype].bits)


@contextmanager
def each_lane(lanes: int = WARP_LANES) -> Iterator[Expr]:
    """Run the body once in every lane of the warp, or of the wider group that shares a fragment."""
    with T.thread_binding(0, lanes, "threadIdx.x") as lane:
        yield named("lane", lane)
