"""An epilogue's inputs of the output's shape, such as a residual or a gate, by way of TMA.

They follow a tile's last K tile through the ring, in the room of B, so they need no memory of
their own and arrive while the tensor cores are still at work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.script import (
    Buffer,
    Expr,
    alias,
    dtype_of,
    item_bytes,
    loads_in,
    scratch,
    when,
)
from ...intrinsics.transfers import load_matrices
from ..cuda.plan import Place
from ..problem import Matmul
from .ring import Ring
from .squares import RUN, RUN_COLUMNS, SIDE, SQUARE_BYTES, SQUARE_RUNS, Squares
from .tensor_maps import Strided

Runs = Sequence[tuple[Expr, Buffer]]  # each residual's load, and a lane's run of its values
# Given the warpgroup, the lane, the square, and the run's number within its tile.
Reader = Callable[[Expr, Expr, Expr, Expr], AbstractContextManager[Runs]]


@dataclass(frozen=True, eq=False)
class Residual:
    """A load in the output's value, and the tensor that it reads."""

    load: Expr
    tensor: Strided


def residuals_in(matmul: Matmul) -> list[Residual]:
    """Those that TMA can load, for a function with one output."""
    # Past an edge it gives zeros, which must not become another load's index.
    loads = loads_in(matmul.outputs[0].value)
    indexing = {inner.source for load in loads for inner in loads_in(load.indices)}
    return [
        Residual(load, tensor)
        for load in matmul.residuals
        if item_bytes(dtype_of(load)) == 2
        and load.source not in indexing
        and (tensor := Strided.of_results(load, matmul))
    ]


class ResidualLoads:
    """A slot holds the same few squares of every warpgroup and residual."""

    def __init__(self, squares: Squares, residuals: Sequence[Residual], slot_bytes: int) -> None:
        self.plan, self._squares = squares.plan, squares
        room = slot_bytes // (SQUARE_BYTES * self.plan.warps)
        self.residuals = residuals[:room]  # threads read any others for themselves
        self._per_slot = room // max(len(self.residuals), 1)
        self.shape = self.plan.tiling.stages, slot_bytes // (2 * SIDE), SIDE

    def encode(self) -> None:
        """On the host: describe the tensors."""
        self.maps = [x.tensor.encode("residual_map", (SIDE, SIDE)) for x in self.residuals]

    def slots(self) -> list[range]:
        """The squares in each of a tile's slots."""
        squares = range(self._squares.count)
        return [squares[n : n + self._per_slot] for n in squares[:: self._per_slot]]

    def load(self, view: Buffer, ring: Ring, place: Place, squares: range) -> None:
        """As producer: fill the current slot."""
        warps, rows = self.plan.warps, self.plan.block_a // self.plan.warps
        ring.expect(len(squares) * warps * len(self.maps) * SQUARE_BYTES)
        for square in squares:
            with T.serial(warps, unroll=False) as warp:
                first = place.first_a + warp * rows, place.first_b, place.batch
                for n, tensor in enumerate(self.maps):
                    target = view[ring.slot, self._first_line(square, warp, n), 0]
                    tensor.load(target, self._squares.corner(square, *first), ring.full, blocks=1)

    def reader(self, view: Buffer, ring: Ring, release_previous: Callable[[], None]) -> Reader:
        """For a consumer, which must read all of a tile's runs in order."""

        @contextmanager
        def run_at(warp: Expr, lane: Expr, square: Expr, run: Expr) -> Iterator[Runs]:
            with when(run % SQUARE_RUNS == 0, square % self._per_slot == 0):
                ring.wait()
            first_b = run * RUN_COLUMNS - self._squares.start(square)[1]
            line, column = self._squares.named_by(lane, first_b)
            runs = []
            for n, residual in enumerate(self.residuals):
                words = scratch("residual_words", RUN // 2, "uint32")
                row = view[ring.slot, self._first_line(square, warp, n) + line, column]
                load_matrices([words[i] for i in range(RUN // 2)], row, self._squares.transposed)
                runs.append(
                    (residual.load, alias("residual", words[0], RUN, dtype_of(residual.load)))
                )
            yield runs
            is_last = tirx.any(
                (square + 1) % self._per_slot == 0, square + 1 == self._squares.count
            )
            with when(first_b == SIDE - RUN_COLUMNS, is_last):
                T.evaluate(T.cuda.warp_sync())
                ring.advance()
                release_previous()

        return run_at

    def _first_line(self, square: Expr, warp: Expr, residual: int) -> Expr:
        box = (square % self._per_slot * len(self.residuals) + residual) * self.plan.warps + warp
        return box * SIDE
