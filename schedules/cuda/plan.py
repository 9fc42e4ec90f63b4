"""The sizes that follow from a rule's decisions, and a block's place in the problem."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...descriptions.chips import Chip
from ...descriptions.mma import MmaTile
from ...expressions.script import Expr, computed_once
from ..grouped_rows import GroupedRows
from ..problem import Axis, Matmul
from ..tiles import count_tiles, is_inside, rows_in_use
from .groups import Group

_RASTER_GROUP = 8  # tiles of A that run side by side, so that they share tiles of B in the L2
_WIDE_TILE = 128  # rows of B, beyond which twice as many do, so that a wave stays about square


@dataclass(frozen=True)
class Tiling:
    """The decisions of a kernel. "a" and "b" are the rows of the instruction's operands.

    A "warp" is the group of threads that one instruction occupies: four warps, for wgmma.
    """

    warps_a: int
    warps_b: int
    warps_k: int  # warps that share an output tile, each with a slice of every K tile
    tiles_a: int  # fragments of one warp
    tiles_b: int
    steps: int  # fragments along K that a warp takes from one pipeline stage
    stages: int
    split_k: int  # blocks of a cluster that share an output tile, each with a stretch of K
    prefetch_kib: int = 0  # of A, which a block asks the L2 for while the previous kernel runs
    multicast: int = 1  # blocks of a cluster, side by side along A, that share each load of B
    holds: int = 0  # squares of results that wait in registers until the next tile has started
    early: int = 0  # 1 if constant weights go to shared memory while the previous kernel runs


@dataclass(frozen=True)
class Plan:
    """A matmul whose `a` and `b` are the instruction's A and B, and how it is tiled."""

    matmul: Matmul
    tile: MmaTile
    chip: Chip
    tiling: Tiling
    # With few rows, instruction issue is the limit, and longer code that issues fewer pays off.
    issue_bound: bool = False

    @property
    def warps(self) -> int:
        """Warps in a block."""
        return self.tiling.warps_a * self.tiling.warps_b * self.tiling.warps_k

    @property
    def threads(self) -> int:
        """The threads of a block that multiply."""
        return self.warps * self.tile.lanes

    @property
    def block_a(self) -> int:
        """Rows of A that one block covers."""
        return self.tiling.warps_a * self.tiling.tiles_a * self.tile.shape[0]

    @property
    def block_b(self) -> int:
        """Rows of B that one block covers."""
        return self.tiling.warps_b * self.tiling.tiles_b * self.tile.shape[1]

    @property
    def block_k(self) -> int:
        """The length of one pipeline stage along K."""
        return self.tiling.warps_k * self.tiling.steps * self.tile.shape[2]

    @property
    def grid(self) -> tuple[Expr, Expr, Expr]:
        """Jobs along the batch, A and B. One cluster of blocks does a job."""
        matmul = self.matmul
        along_a = count_tiles(matmul.a.rows, self.block_a * self.tiling.multicast)
        if rows := self.grouped_rows:
            return 1, along_a, rows.most_tiles(rows_in_use(rows, self.block_b))
        return count_tiles(matmul.batch, 1), along_a, count_tiles(matmul.b.rows, self.block_b)

    @property
    def grouped_rows(self) -> GroupedRows | None:
        """The rows of B, if they are grouped by expert."""
        rows = self.matmul.b.rows
        return rows if isinstance(rows, GroupedRows) else None

    @property
    def cluster(self) -> int:
        """Blocks in a cluster."""
        return self.tiling.split_k * self.tiling.multicast

    @property
    def reached_multiprocessors(self) -> int:
        """A cluster stays within one group of them, so large clusters leave one in eleven idle."""
        return self.chip.multiprocessors * (10 if self.cluster > 2 else 11) // 11

    @property
    def k_tiles(self) -> Expr:
        """Stages that each block works through."""
        return count_tiles(self.matmul.k, self.block_k * self.tiling.split_k)


@dataclass(frozen=True)
class Place:
    """Where the running warp works."""

    warp: Expr
    rank: Expr  # of the block among those that split K
    batch: Expr
    first_a: Expr  # the block's first rows
    first_b: Expr
    warp_a: Expr  # the warp's first rows, and its first column of a stage, within the block
    warp_b: Expr
    warp_k: Expr
    group: Group | None = None

    def has_row(self, row: Expr, axis: Axis, tile: int) -> Expr:
        """Whether a row of a tile is the block's to read and write."""
        if self.group and isinstance(axis, GroupedRows):
            return row < self.group.end
        return is_inside(row, axis, tile)


def locate(plan: Plan, number: Expr, warp: Expr, rank: Expr, group: Group | None) -> Place:
    """The place of a warp in the block of some rank in the cluster that has the n-th job."""
    tiling, (m, n, _) = plan.tiling, plan.tile.shape
    if group:  # expert after expert, so that the jobs without a tile come last
        batch, tile_a, first_b = group.expert, number % plan.grid[1], group.first
    else:
        side_by_side = _RASTER_GROUP * (1 + (plan.block_b > _WIDE_TILE)) // tiling.multicast
        batch, tile_a, tile_b = _rasterize(number, *plan.grid[1:], side_by_side)
        first_b = tile_b * plan.block_b
    if tiling.multicast > 1:
        tile_a, rank = tile_a * tiling.multicast + rank, 0
    return Place(
        warp,
        rank,
        batch,
        first_a=tile_a * plan.block_a,
        first_b=first_b,
        warp_a=warp % tiling.warps_a * (tiling.tiles_a * m),
        warp_b=warp // tiling.warps_a % tiling.warps_b * (tiling.tiles_b * n),
        warp_k=warp // (tiling.warps_a * tiling.warps_b),
        group=group,
    )


def _rasterize(tile: Expr, count_a: Expr, count_b: Expr, group: int) -> tuple[Expr, Expr, Expr]:
    """The batch and the tiles of A and B of the n-th job: groups of A tiles sweep along B."""
    batch, tile = _divide(tile, count_a * count_b)
    if isinstance(count_b, int) and count_b == 1:
        return batch, tile, 0
    number, within = _divide(tile, group * count_b)
    first, size = number * group, group
    if not isinstance(count_a, int) or count_a % size:
        size = tirx.min(count_a - first, size)
    tile_b, in_group = _divide(within, size)
    return batch, first + in_group, tile_b


def _divide(amount: Expr, unit: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder. Copied into every address, they take TVM seconds to simplify."""
    if isinstance(unit, int):
        return amount // unit, amount % unit
    quotient = computed_once("quotient", tirx.truncdiv(amount, unit))
    return quotient, computed_once("remainder", amount - quotient * unit)
