"""A grouped matmul's rows: how tall its tiles are, and which rows the n-th tile has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import sqrt

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.math import warp_exclusive_scan, warp_reduce
from ...expressions.script import Buffer, Expr, named, scratch, store, unrolled, when
from ...intrinsics.fragments import each_lane
from ..grouped import GroupedMatmul
from ..problem import Axis, Matmul
from ..tiles import ceil_div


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


@dataclass(frozen=True)
class Group:
    """A tile's expert, its first row, and the end of the expert's rows; 0 if there is no tile."""

    expert: Expr
    first: Expr
    end: Expr


def find_group(rows: GroupedRows, height: int, tile: Expr, lanes: int, warp_lanes: int) -> Group:
    """Every warp works this out for itself, each lane from a few neighbouring experts' counts."""
    is_small = rows.most is not None and rows.most * (rows.experts + 1) < 2**31
    dtype, each = "int32" if is_small else "int64", ceil_div(rows.experts, warp_lanes)
    total, zero = tirx.convert(rows.extent).astype(dtype), tirx.const(0, dtype)
    found, starts = scratch("group", 3, dtype), scratch("starts", each + 1, dtype)
    with each_lane(lanes) as lane:
        first_expert = lane % warp_lanes * each
        store(starts[0], zero)
        with unrolled("own", each) as own:
            count = rows.counts[tirx.min(first_expert + own, rows.experts - 1)].astype(dtype)
            count = tirx.Select(first_expert + own < rows.experts - 1, count, total)
            store(starts[own + 1], starts[own] + tirx.min(tirx.max(count, zero), total))
        before = named("rows_before", T.Bind(warp_exclusive_scan(starts[each], lanes=warp_lanes)))
        with unrolled("own", each + 1) as own:
            store(starts[own], tirx.min(starts[own] + before, total))

        def tiles_of(own: Expr) -> Expr:
            return tirx.truncdiv(starts[own + 1] - starts[own] + height - 1, height)

        left = scratch("tiles_left", 1, dtype)[0]
        store(left, tile - warp_exclusive_scan(sum(map(tiles_of, range(each))), lanes=warp_lanes))
        with unrolled("n", 3) as n:
            store(found[n], zero)
        with unrolled("own", each) as own:
            with when(left >= 0, left < tiles_of(own)):
                store(found[0], tirx.convert(first_expert + own).astype(dtype))
                store(found[1], starts[own] + left * height)
                store(found[2], starts[own + 1])
            store(left, left - tiles_of(own))
        with unrolled("n", 3) as n:
            store(found[n], warp_reduce(found[n], "max", warp_lanes))
    return Group(found[0].astype("int32"), found[1], found[2])
