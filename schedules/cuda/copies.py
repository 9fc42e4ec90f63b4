"""A panel's way to shared memory by cp.async, or else element by element."""

from __future__ import annotations

from math import prod

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.script import (
    Buffer,
    Expr,
    alias,
    all_of,
    partly_unrolled,
    store,
    unrolled,
    when,
)
from ...intrinsics.fragments import each_lane
from ..problem import flat_offset
from ..tiles import ceil_div, is_inside, rows_in_use
from .panels import WIDEST_COPY, Cursor, Panel
from .plan import Place

_SECTOR_PAIR = 64
_LOADS_IN_FLIGHT = 16  # for each thread, where elements pass through registers


def copy_panel(
    panel: Panel, tile: Buffer, place: Place, cursor: Cursor, enabled: Expr = True, parts: int = 1
) -> None:
    """Start bringing a K tile into its slot, or the cursor's step of `parts` equal parts."""
    chunks, threads = panel.chunks, panel.threads
    rounds = ceil_div(chunks, threads)
    with (
        each_lane(panel.plan.tile.lanes) as lane,
        partly_unrolled(
            "round", rounds, rounds if panel.is_asynchronous else _LOADS_IN_FLIGHT
        ) as number,
        when(tirx.convert(number * parts // rounds) == cursor.step),
    ):
        chunk = panel.own_chunk(place, lane, number)
        in_tile, row, column = panel.locate(place, cursor.k_tile, chunk)
        wanted = [enabled, chunks % threads == 0 or chunk < chunks]
        wanted.append(panel.has_row(place, row))
        target, element = tile[(cursor.slot, *in_tile)], panel.element(place, row, column)
        _copy_chunk(panel, target, element, row, column, wanted)


def prefetch_panel(panel: Panel, place: Place, first_k_tile: Expr, k_tiles: int) -> None:
    """Ask the L2 for the first K tiles. A hint, so it is safe while the data may yet change."""
    source, threads = panel.source, panel.threads
    if not source.alignment:
        return
    order = -1 if source.transposed else 1
    lines, length = (rows_in_use(source.rows, panel.block_rows), k_tiles * panel.columns)[::order]
    # A bulk prefetch of each line takes longer, since a warp's lanes issue those one by one.
    step = _SECTOR_PAIR // panel.element_bytes
    per_line = ceil_div(length, step)
    with (
        each_lane(panel.plan.tile.lanes) as lane,
        unrolled("round", ceil_div(lines * per_line, threads)) as number,
    ):
        piece = panel.own_chunk(place, lane, number)
        row, column = (piece // per_line, piece % per_line * step)[::order]
        row, column = panel.first_row(place) + row, first_k_tile * panel.columns + column
        with when(
            piece < lines * per_line, panel.has_row(place, row), column < source.columns.extent
        ):
            address = tirx.address_of(panel.element(place, row, column))
            T.evaluate(T.ptx["prefetch.global.L2"](address))


def _copy_chunk(
    panel: Panel, target: Expr, element: Expr, row: Expr, column: Expr, wanted: list[Expr]
) -> None:
    source, size = panel.source, panel.chunk_bytes
    within_k = is_inside(column, source.columns, panel.columns * panel.plan.tiling.split_k)
    if not size:
        with when(*wanted):
            zero = tirx.const(0, panel.dtype)
            store(target, element if within_k is True else T.if_then_else(within_k, element, zero))
        return
    # cp.async fills with zeros what lies past the number of source bytes that it is given.
    if panel.is_skewed:
        left = source.rows.extent - row if source.transposed else source.columns.extent - column
        count = tirx.max(tirx.min(left, panel.chunk_width), 0).astype("int32")
        count = tirx.Select(within_k, count, 0) if source.transposed else count
        given = [(count * panel.element_bytes).astype("uint32")]
        if not source.ends_at_multiple_of(size):
            wanted = [*wanted, _unless_last(panel, target, element, count, wanted)]
    else:
        given = [] if within_k is True else [tirx.Select(within_k, size, 0).astype("uint32")]
    cache = "cg" if size == WIDEST_COPY else "ca"
    condition = all_of(wanted)
    T.evaluate(
        T.ptx[f"cp.async.{cache}.shared.global.L2::128B"](
            tirx.address_of(target),
            tirx.address_of(element),
            size,
            *given,
            pred=None if condition is True else condition,
        )
    )


def _unless_last(
    panel: Panel, target: Expr, element: Expr, count: Expr, wanted: list[Expr]
) -> Expr:
    """Whether cp.async may name a chunk. One that passes the buffer's end is copied here."""
    fits = flat_offset(element) + panel.chunk_width <= prod(element.source.shape)
    is_last = tirx.all(tirx.Not(fits), count > 0)
    with when(*wanted, is_last), T.serial(panel.chunk_width, unroll=False) as n:
        bits = f"uint{8 * panel.element_bytes}"
        to, of = (alias("chunk", x, panel.chunk_width, bits) for x in (target, element))
        store(to[n], T.if_then_else(n < count, of[n], tirx.const(0, bits)))
    return tirx.Not(is_last)
