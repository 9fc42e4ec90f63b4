"""From accumulators to outputs, by way of shared memory.

That detour adds up the slices of a split K in a fixed order, and lets threads write whole vectors
whichever way the output lies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from math import inf, prod
from typing import Any, NamedTuple

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.dtypes import ELEMENT_TYPES
from ...expressions.script import (
    Buffer,
    Expr,
    Window,
    alias,
    dtype_of,
    item_bytes,
    partly_unrolled,
    scratch,
    store,
    unrolled,
    when,
    with_loads_replaced,
)
from ...intrinsics.fragments import each_lane
from ...intrinsics.transfers import Store, copy_words, neighbours
from ..problem import evaluate_at, target_of
from ..tiles import ceil_div, rows_in_use
from .operands import SHARED, fragment_at
from .plan import Place, Plan
from .results import evaluate_each, evaluate_run
from .synchronization import sync_block, sync_cluster

_VECTOR_BYTES = 16
_UNROLL = 4
_FETCHED_VECTORS = 8  # of residuals, that a thread loads before it stores any result

_Runs = Sequence[tuple[Expr, Window]]  # each residual's load, and its values along a vector


class _Vector(NamedTuple):
    """Its first row and column, in the staging tile and in the output."""

    local: tuple[Expr, Expr]
    position: tuple[Expr, Expr]


class Epilogue:
    """The staging tile has the output's contiguous axis as its columns.

    Results that need more than `room` bytes pass through it in several bands of rows. `sync` is a
    barrier for the threads that have sums.
    """

    def __init__(
        self, plan: Plan, room: float = inf, sync: Callable[[], None] = sync_block
    ) -> None:
        self.plan, self._sync = plan, sync
        matmul = plan.matmul
        self.dtype = plan.tile.storage("C")
        self.element_bytes = ELEMENT_TYPES[self.dtype].bits // 8
        self.transposed = matmul.stores_along_a
        self.axes = self._oriented(matmul.a.rows, matmul.b.rows)
        self.extents = self._oriented(plan.block_a, plan.block_b)
        # The padding spreads a fragment's rows over the banks.
        columns = self.extents[1] + (4 if self.transposed else 8)
        band, fragment_rows = self.extents[0], self._oriented(*plan.tile.shape[:2])[0]
        row_bytes = plan.tiling.warps_k * columns * self.element_bytes
        while band * row_bytes > room and band % (2 * fragment_rows) == 0:
            band //= 2
        self.shape = (plan.tiling.warps_k, band, columns)
        self.bytes = prod(self.shape) * self.element_bytes

    def emit(self, staging: Buffer, sums: Buffer, place: Place) -> None:
        """Write the block's outputs. `staging` may reuse the pipeline's memory."""
        with T.serial(self._bands) if self._bands > 1 else nullcontext(0) as band:
            first_row = band * self.shape[1]
            self._sync()
            self._stage(staging, sums, place, band)
            if self.plan.tiling.split_k == 1:
                self._sync()
                self._write_share(staging, place, first_row)
            else:
                sync_cluster()
                self._write_share(staging, place, first_row)
                # Shared memory must outlive the others' reads, which their stores have awaited.
                sync_cluster()

    def stand_by(self) -> None:
        """As a warp with no sums: meet the cluster's barriers. racecheck hangs if it exits."""
        if self.plan.tiling.split_k > 1:
            T.evaluate(T.cuda.warp_sync())
            with T.serial(2 * self._bands, unroll=False):
                sync_cluster()

    @property
    def _bands(self) -> int:
        return int(ceil_div(rows_in_use(self.axes[0], self.extents[0]), self.shape[1]))

    def _stage(self, staging: Buffer, sums: Buffer, place: Place, band: Expr) -> None:
        plan, rows, (m, n, _) = self.plan, self.shape[1], self.plan.tile.shape
        is_whole = rows == self.extents[0]
        with unrolled("i", plan.tiling.tiles_a) as i, unrolled("j", plan.tiling.tiles_b) as j:
            row, column = self._oriented(place.warp_a + i * m, place.warp_b + j * n)
            corner = place.warp_k, row if is_whole else row % rows, column
            with when(is_whole or row // rows == band):
                Store(plan.tile, "C", SHARED, self.transposed).place(
                    Window(staging, corner), fragment_at(sums, i, j)
                )

    def _oriented(self, of_a: Any, of_b: Any) -> tuple[Any, Any]:
        return (of_b, of_a) if self.transposed else (of_a, of_b)

    @cached_property
    def _width(self) -> int:
        matmul, widest = self.plan.matmul, _VECTOR_BYTES // self.element_bytes
        if self.plan.grouped_rows and not self.transposed:  # a group may start at any row
            return 1
        return min(
            matmul.vector_width(target_of(out), self.axes[1], widest) for out in matmul.outputs
        )

    @cached_property
    def _used(self) -> list[int]:
        return [rows_in_use(*pair) for pair in zip(self.axes, self.extents, strict=True)]

    @cached_property
    def _vectors(self) -> int:
        """Of one band. The blocks of a cluster each finish an equal share of them."""
        return min(self._used[0], self.shape[1]) * (self._used[1] // self._width)

    def _write_share(self, staging: Buffer, place: Place, first_row: Expr) -> None:
        plan, residuals = self.plan, self.plan.matmul.residuals
        rounds = ceil_div(self._vectors, plan.tiling.split_k * plan.threads)
        with each_lane(plan.tile.lanes) as lane:
            vector_of = partial(self._own_vector, place, first_row, lane)
            if rounds == 1 or not residuals:
                with partly_unrolled("round", rounds, _UNROLL) as n, vector_of(n, rounds) as vector:
                    self._write(staging, place, vector, [])
                return
            # The compiler moves no load above a store, so each round would wait for memory.
            laps = ceil_div(rounds, max(_FETCHED_VECTORS // len(residuals), 1))
            count = ceil_div(rounds, laps)
            with T.serial(laps, unroll=False) as lap:
                held = [scratch("held", count * self._width, dtype_of(x)) for x in residuals]
                for step in (self._fetch, partial(self._write, staging)):
                    with (
                        unrolled("round", count) as n,
                        vector_of(lap * count + n, laps * count) as vector,
                    ):
                        runs = (Window(values, (n * self._width,)) for values in held)
                        step(place, vector, list(zip(residuals, runs, strict=True)))

    @contextmanager
    def _own_vector(
        self, place: Place, first_row: Expr, lane: Expr, number: Expr, rounds: int
    ) -> Iterator[_Vector]:
        """Run the body for the thread's vector in one of so many rounds, if it has one."""
        threads, split, used = self.plan.threads, self.plan.tiling.split_k, self._used
        share, per_row = ceil_div(self._vectors, split), used[1] // self._width
        within_share = number * threads + place.warp * self.plan.tile.lanes + lane
        vector = place.rank * share + within_share
        local = (vector // per_row, vector % per_row * self._width)
        firsts = self._oriented(place.first_a, place.first_b)
        position = firsts[0] + (first_row + local[0]), firsts[1] + local[1]
        with when(
            rounds * threads == share or within_share < share,
            self._vectors % split == 0 or vector < self._vectors,
            used[0] % min(used[0], self.shape[1]) == 0 or first_row + local[0] < used[0],
            *map(place.has_row, position, self.axes, used),
        ):
            yield _Vector(local, position)

    def _totals(self, staging: Buffer, row: Expr, column: Expr) -> Buffer:
        tiling, width = self.plan.tiling, self._width
        slices = tiling.split_k * tiling.warps_k
        parts = scratch("parts", slices * width, self.dtype)
        with unrolled("slice", slices) as number:
            source = staging[number % tiling.warps_k, row, column]
            if tiling.split_k == 1:
                store(
                    parts[neighbours(number * width, width)],
                    alias("own", source, width, self.dtype)[neighbours(0, width)],
                )
            else:
                targets = [parts[number * width + i] for i in range(width)]
                self._load_from_block(targets, source, number // tiling.warps_k)
        if slices > 1:
            with unrolled("slice", slices - 1) as number, unrolled("i", width) as i:
                store(parts[i], parts[i] + parts[(number + 1) * width + i])
        return parts

    def _load_from_block(self, targets: list[Expr], source: Expr, rank: Expr) -> None:
        address = scratch("remote", 1, "uint32")[0]
        own = T.cuda.cvta_generic_to_shared(tirx.address_of(source))
        T.evaluate(T.ptx["mapa.shared::cluster.u32"](address, own, rank.astype("uint32")))
        vector = f".v{len(targets)}" if len(targets) > 1 else ""
        mnemonic = f"ld.shared::cluster{vector}.{ELEMENT_TYPES[self.dtype].ptx}"
        T.evaluate(T.ptx[mnemonic](*targets, address))

    def _at(self, place: Place, vector: _Vector, expr: Expr, i: Expr) -> Expr:
        """An expression of the iterators, at one of a vector's elements."""
        row, column = vector.position
        position = self.axes[0].at(row) | self.axes[1].at(column + i)
        return evaluate_at(expr, self.plan.matmul.batch.at(place.batch), position)

    def _words(self, access: Expr) -> int:
        """How many words an access's vectors have, or 0 if its elements go one by one."""
        words = self._width * item_bytes(dtype_of(access)) // 4
        is_whole = self.plan.matmul.vector_width(access, self.axes[1], self._width) == self._width
        return words if self._width > 1 and is_whole and words <= 4 else 0

    def _fetch(self, place: Place, vector: _Vector, runs: _Runs) -> None:
        for load, run in runs:
            if words := self._words(load):
                copy_words(run[0], self._at(place, vector, load, 0), words)
            else:
                with unrolled("i", self._width) as i:
                    store(run[i], self._at(place, vector, load, i))

    def _write(self, staging: Buffer, place: Place, vector: _Vector, runs: _Runs) -> None:
        result, totals = self.plan.matmul.result, self._totals(staging, *vector.local)

        def value_at(value: Expr, i: Expr) -> Expr:
            value = with_loads_replaced(value, [(load, run[i]) for load, run in runs])
            total = totals[i].astype(result.ty.dtype)
            return evaluate_at(self._at(place, vector, value, i), {result: total})

        for output in self.plan.matmul.outputs:
            self._store(place, vector, target_of(output), partial(value_at, output.value))

    def _store(
        self, place: Place, vector: _Vector, target: Expr, value_at: Callable[[Expr], Expr]
    ) -> None:
        width, words = self._width, self._words(target)
        if not words:
            with unrolled("i", width) as i:
                store(self._at(place, vector, target, i), value_at(i))
            return
        chip = self.plan.chip
        if chip.has_pair_cvt:
            values = evaluate_run(width, value_at, chip.has_cvt_rs)
        else:
            values = evaluate_each(width, value_at)
        copy_words(self._at(place, vector, target, 0), values[0], words)
