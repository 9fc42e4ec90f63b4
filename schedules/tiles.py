"""Covering an axis with tiles."""

from tvm import tirx

from ..expressions.script import Expr
from .problem import Axis


def ceil_div(amount: Expr, unit: int) -> Expr:
    """How many units cover an amount."""
    return (amount + unit - 1) // unit


def count_tiles(axis: Axis, tile: int) -> Expr:
    """How many tiles cover an axis, as an int or an int32 expression."""
    if axis.limit and axis.limit <= tile:
        return 1
    count = ceil_div(axis.extent, tile)
    return count if isinstance(count, int) else count.astype("int32")


def is_inside(index: Expr, axis: Axis, tile: int) -> Expr:
    """index < extent, or Python's True where whole tiles cover the axis exactly."""
    if axis.size and axis.size % tile == 0:
        return True
    return tirx.convert(index) < axis.extent


def rows_in_use(axis: Axis, tile: int) -> int:
    """The rows of a tile that can lie inside the axis."""
    return min(tile, axis.bound or tile)


def clamped(index: Expr, axis: Axis, tile: int, run: int = 1) -> Expr:
    """Past the end, the axis's last `run` elements are read again, so no branch is needed."""
    return index if is_inside(index, axis, tile) is True else tirx.min(index, axis.extent - run)
