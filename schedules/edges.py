"""Reading a tile that hangs over the end of an axis."""

from tvm import tirx

from ..expressions.script import Expr
from .problem import Axis
from .tiles import is_inside


def clamped(index: Expr, axis: Axis, tile: int, run: int = 1) -> Expr:
    """Past the end, the axis's last `run` elements are read again, so no branch is needed."""
    return index if is_inside(index, axis, tile) is True else tirx.min(index, axis.extent - run)
