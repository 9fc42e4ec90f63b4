"""A grouped matmul's rows: how tall its tiles are, and how many there can be."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import sqrt

from tvm import tirx

from ..expressions.script import Buffer, Expr
from .grouped import GroupedMatmul
from .problem import Axis, Matmul
from .tiles import ceil_div


@dataclass(frozen=True, eq=False)
class GroupedRows(Axis):
    """All experts' rows. `bound` is what one expert seldom exceeds; more take further tiles."""

    counts: Buffer = None
    most: int | None = None  # in all

    @property
    def experts(self) -> int:
        """How many groups there are."""
        return int(self.counts.shape[0])

    @property
    def size(self) -> int | None:
        return None

    @property
    def bound(self) -> int | None:
        if self.most is None:
            return None
        mean = self.most / self.experts
        return min(self.most, ceil_div(int(mean + 2 * sqrt(mean)) + 1, 8) * 8)

    def most_tiles(self, height: int) -> Expr:
        """How many tiles the worst grouping needs."""
        count = tirx.min(self.extent, (self.extent + (height - 1) * self.experts) // height)
        return int(count) if isinstance(self.extent, int) else count.astype("int32")

    def likely_tiles(self, height: int, assumed_rows: int) -> float:
        """How many tiles rows need that pick their experts at random."""
        mean = (self.most or assumed_rows) / self.experts
        in_use = 1 - (1 - 1 / self.experts) ** (mean * self.experts)
        return self.experts * max(in_use, mean / height + 0.5 * (mean > height / 2))


def with_grouped_rows(matmul: GroupedMatmul) -> Matmul:
    """A grouped matmul with those rows as `b`, the side that tiles fit closely."""
    rows = matmul.tokens
    oriented = matmul if matmul.b.rows is rows else matmul.swapped()
    grouped = GroupedRows(rows.iterators, rows.extents, None, matmul.counts, rows.bound)
    return replace(oriented, b=replace(oriented.b, rows=grouped))
