"""What both kernels share: the grid of threadgroups, and the stores of the epilogue."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.simdgroup import SIMDGROUP_LANES
from ...expressions.experts import rows_of_expert
from ...expressions.script import Expr, Window, all_of, named, scratch, store, when
from ..grouped_rows import GroupedRows
from ..problem import Matmul, evaluate_at
from ..tiles import ceil_div, count_tiles, is_inside
from .inputs import Batch, Input, clear


@dataclass(frozen=True)
class Place:
    """Where the running thread works."""

    batch: Batch
    first_a: Expr  # the threadgroup's first rows
    first_b: Expr
    group: Expr  # its SIMD-group within the threadgroup
    lane: Expr
    end_a: Expr = None  # in a grouped matmul, where the expert's rows end


class Kernel(ABC):
    """Each threadgroup of `groups` SIMD-groups makes one tile of `block_a` x `block_b` results."""

    groups: int
    block_a: int
    block_b: int

    def __init__(self, matmul: Matmul, a: Input, b: Input) -> None:
        self.matmul, self.a, self.b = matmul, a, b

    @property
    def threads(self) -> int:
        """Threads in a threadgroup."""
        return self.groups * SIMDGROUP_LANES

    @property
    @abstractmethod
    def threadgroup_bytes(self) -> int:
        """The threadgroup memory that it declares."""

    @property
    @abstractmethod
    def registers(self) -> int:
        """The 32-bit values that a thread keeps across its main loop."""

    @abstractmethod
    def _run(self, place: Place) -> None:
        """Emit the work of one thread."""

    def emit(self) -> None:
        """Emit the launch. Neighbouring threadgroups share a tile of `b`."""
        matmul = self.matmul
        rows, count_b = matmul.a.rows, count_tiles(matmul.b.rows, self.block_b)
        if isinstance(rows, GroupedRows):
            grid = 1, rows.most_tiles(self.block_a), count_b
        else:
            grid = count_tiles(matmul.batch, 1), count_tiles(rows, self.block_a), count_b
        count_a = grid[1]
        with when(*(count > 0 for count in grid)), ExitStack() as loops:
            tile, group, lane = (
                named(name, loops.enter_context(T.thread_binding(0, extent, thread)))
                for name, extent, thread in (
                    ("tile", prod(grid), "blockIdx.x"),
                    ("group", self.groups, "threadIdx.y"),
                    ("lane", SIMDGROUP_LANES, "threadIdx.x"),
                )
            )
            member, first_a, end_a = tile // count_a // count_b, tile % count_a * self.block_a, None
            if isinstance(rows, GroupedRows):
                member, first_a, end_a = _find_rows(rows, self.block_a, tile % count_a)
                loops.enter_context(when(first_a < end_a))
            first_b = tile // count_a % count_b * self.block_b
            self._run(Place(matmul.batch.at(member), first_a, first_b, group, lane, end_a))

    def _write(self, place: Place, row_a: Expr, row_b: Expr, total: Expr) -> None:
        """Store the outputs for one sum, whose rows are counted within the tile."""
        matmul, row_a, row_b = self.matmul, place.first_a + row_a, place.first_b + row_b
        result = {matmul.result: total.astype(matmul.result.ty.dtype)}
        position = (place.batch, matmul.a.rows.at(row_a), matmul.b.rows.at(row_b), result)
        with when(
            is_inside(row_a, matmul.a.rows, self.block_a),
            place.end_a is None or row_a < place.end_a,
            is_inside(row_b, matmul.b.rows, self.block_b),
        ):
            for output in matmul.outputs:
                target = tirx.BufferLoad(output.buffer, output.indices)
                store(evaluate_at(target, *position), evaluate_at(output.value, *position))


def _find_rows(rows: GroupedRows, height: int, tile: Expr) -> tuple[Expr, Expr, Expr]:
    """The expert of the n-th tile, the tile's first row and the expert's end; or no rows."""
    state = scratch("search", 5, "int32")
    clear(Window(state, [0]), 5)
    expert, first, end, tiles_before, rows_before = (state[n] for n in range(5))
    with T.serial(rows.experts) as number:
        count = named(
            "count", T.Bind(rows_of_expert(rows.counts, number, rows.extent, rows_before))
        )
        with when(tiles_before <= tile):
            store(expert, number)
            store(first, rows_before + (tile - tiles_before) * height)
            store(end, rows_before + count)
        store(tiles_before, tiles_before + ceil_div(count, height))
        store(rows_before, rows_before + count)
    return expert, first, end


@contextmanager
def otherwise(emit_instead: Callable[[], None], *conditions: Expr) -> Iterator[None]:
    """Run the body if all conditions hold, and the alternative if not."""
    if (condition := all_of(conditions)) is True:
        yield
        return
    with T.If(condition):
        with T.Then():
            yield
        with T.Else():
            emit_instead()
