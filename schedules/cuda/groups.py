"""Finds which expert and which rows the n-th tile of a grouped matmul has."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from ...descriptions.chips import Chip
from ...expressions.cuda_decode import ptx
from ...expressions.math import warp_inclusive_scan, warp_reduce
from ...expressions.script import Expr, scratch, store, unrolled, when
from ...intrinsics.fragments import each_lane
from ..grouped_rows import GroupedRows
from ..tiles import ceil_div


@dataclass(frozen=True)
class Group:
    """A tile's expert, its first row, and the end of the expert's rows; 0 if there is no tile."""

    expert: Expr
    first: Expr
    end: Expr


def find_group(rows: GroupedRows, height: int, tile: Expr, lanes: int, chip: Chip) -> Group:
    """Every warp works this out for itself, each lane from a few neighbouring experts' counts."""
    warp_lanes = chip.warp_lanes
    each = ceil_div(rows.experts, warp_lanes)
    is_small = rows.most is not None and (rows.most + height) * (each * warp_lanes + 1) < 2**31
    dtype = "int32" if is_small else "int64"
    total, zero = tirx.convert(rows.extent).astype(dtype), tirx.const(0, dtype)
    found, asked = scratch("group", 3, dtype), scratch("asked", each, dtype)
    with each_lane(lanes) as lane:
        first_expert = lane % warp_lanes * each
        with unrolled("own", each) as own:
            last = rows.experts - 1
            given = _latest(rows.counts[tirx.min(first_expert + own, last)], chip)
            # Not a Select: TVM would drop the clamp within one, and LLVM evaluates both sides.
            count = tirx.if_then_else(first_expert + own < last, given.astype(dtype), total)
            store(asked[own], tirx.min(tirx.max(count, zero), total))

        def tiles_of(own: Expr) -> Expr:
            return tirx.truncdiv(asked[own] + height - 1, height)

        def before(amount: Expr) -> Expr:
            return warp_inclusive_scan(amount, lanes=warp_lanes) - amount

        # Tiles of rows that do not exist all come last, so neither scan waits for the other.
        state = scratch("scanned", 2, dtype)
        start, left = state[0], state[1]
        store(start, before(sum(asked[own] for own in range(each))))
        store(left, tile - before(sum(map(tiles_of, range(each)))))
        with unrolled("n", 3) as n:
            store(found[n], zero)
        with unrolled("own", each) as own:
            with when(left >= 0, left < tiles_of(own), start + left * height < total):
                store(found[0], tirx.convert(first_expert + own).astype(dtype))
                store(found[1], start + left * height)
                store(found[2], tirx.min(start + asked[own], total))
            store(start, start + asked[own])
            store(left, left - tiles_of(own))
        with unrolled("n", 3) as n:
            store(found[n], warp_reduce(found[n], "max", warp_lanes))
    # Bounds that TVM can see let it work out addresses in 32 bits.
    expert = tirx.min(tirx.max(found[0].astype("int32"), 0), rows.experts - 1)
    first = tirx.min(tirx.max(found[1], zero), rows.most) if is_small else found[1]
    return Group(expert, first, found[2])


def _latest(count: Expr, chip: Chip) -> Expr:
    """A kernel that starts early reads counts twice, so the compiler must not merge the loads.

    They stay weak, and so cached: with every warp going to the L2, experts took up to 40% longer.
    """
    if not chip.has_dependent_launch:
        return count
    return ptx("ld.global.s32", tirx.address_of(count), dtype="int32")
