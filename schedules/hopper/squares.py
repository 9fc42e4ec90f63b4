"""A warpgroup's 16-bit results as squares of 64 x 64, which is how TMA moves them."""

from __future__ import annotations

from tvm import tirx

from ...descriptions.layouts import weigh_bits
from ...descriptions.wgmma import SWIZZLE_BYTES
from ...expressions.script import Expr
from ...passes.swizzle import conflict_free_toggles
from ..cuda.plan import Plan
from ..tiles import ceil_div

SIDE = SWIZZLE_BYTES // 2
SQUARE_BYTES = 2 * SIDE * SIDE
SQUARE_SWIZZLE = conflict_free_toggles(((1, 0), (2, 0), (4, 0)), SIDE, 2)
RUN = 8  # a lane's part of the four 8 x 8 matrices of one stmatrix or ldmatrix
RUN_COLUMNS = 16
SQUARE_RUNS = SIDE // RUN_COLUMNS


class Squares:
    """In memory, a square's lines run along the output's contiguous axis."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.transposed = plan, plan.matmul.stores_along_a
        self.per_tile = ceil_div(plan.block_b, SIDE)
        self.count = plan.tiling.tiles_a * self.per_tile

    def start(self, square: Expr) -> tuple[Expr, Expr]:
        """Its tile along A, and its first row of B. A tile's last may overlap its neighbour."""
        first_b = tirx.min(square % self.per_tile * SIDE, self.plan.block_b - SIDE)
        return square // self.per_tile, first_b

    def corner(self, square: Expr, a: Expr, b: Expr, batch: Expr) -> tuple[Expr, ...]:
        """As TMA takes it, for the warpgroup whose first rows are `a` and `b`."""
        i, first_b = self.start(square)
        a, b = a + i * SIDE, b + first_b
        return (a, b, batch) if self.transposed else (b, a, batch)

    def named_by(self, lane: Expr, first_b: Expr) -> tuple[Expr, Expr]:
        """The line and column that a lane names for the run from a square's row `first_b` on."""
        # Lane l names row l % 8 of matrix l // 8, which .trans moves as a column.
        a, b = (
            weigh_bits(lane, [0, 0, 0, 8, 0, 16, 32]),
            weigh_bits(lane, [0, 0, 0, 0, 8]) + first_b,
        )
        return (b + lane % 8, a) if self.transposed else (a + lane % 8, b)
