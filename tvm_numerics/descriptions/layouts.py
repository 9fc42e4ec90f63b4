"""Which lane of a warp holds which element of a matrix fragment.

A layout gives one (row, column) step for each bit of the lane number and each bit of the
element's index within its lane. A position is the sum of the steps of the bits that are set.
The 16 x 8 accumulator of mma.sync, for example, is

    lane bits     (0, 2) (0, 4) (1, 0) (2, 0) (4, 0)
    element bits  (0, 1) (8, 0)

so lane 0b00101 holds its element 0b10 at (0, 2) + (1, 0) + (8, 0) = row 9, column 2.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

Step = tuple[int, int]
Index = Any  # a Python int, a numpy array or a TIR expression: anything with // % * +


def doublings(start: int, stop: int) -> list[int]:
    """start, 2 start, 4 start, ... below stop."""
    return [start << shift for shift in range((stop // start).bit_length() - 1)]


def weigh_bits(value: Index, weights: Sequence[int]) -> Index:
    """The sum of weights[b] over the set bits b of `value`.

    Neighbouring bits that keep their order become one `// % *` term, the form that TVM's index
    analysis can invert.
    """
    total, bit = 0, 0
    while bit < len(weights):
        width = 1
        while bit + width < len(weights) and weights[bit + width] == weights[bit] << width:
            width += 1
        if weights[bit]:
            total = total + value // (1 << bit) % (1 << width) * weights[bit]
        bit += width
    return total


@dataclass(frozen=True)
class Layout:
    """A one-to-one map from (lane, element index) to (row, column).

    For a side that is no power of two, each lane lacks the last `missing` elements.
    """

    lane_steps: tuple[Step, ...]
    element_steps: tuple[Step, ...]
    missing: int = 0

    def __post_init__(self) -> None:
        rows, cols = self._span
        expected = [(row, 0) for row in doublings(1, rows)] + [(0, c) for c in doublings(1, cols)]
        is_filled = prod(self.shape) == self.lanes * self.elements
        if sorted(self.lane_steps + self.element_steps) != sorted(expected) or not is_filled:
            raise ValueError(f"{self} does not hold each element of a matrix exactly once")

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Rows and columns of the fragment."""
        row, col = self.position(self.lanes - 1, self.elements - 1)
        return row + 1, col + 1

    @property
    def _span(self) -> tuple[int, int]:
        steps = self.lane_steps + self.element_steps
        return 1 + sum(row for row, _ in steps), 1 + sum(col for _, col in steps)

    @property
    def lanes(self) -> int:
        """How many lanes share the fragment."""
        return 1 << len(self.lane_steps)

    @property
    def elements(self) -> int:
        """How many elements each lane holds."""
        return (1 << len(self.element_steps)) - self.missing

    def row_index(self, lane: Index, i: Index) -> Index:
        """The row of the lane's element i."""
        return self._coordinate(0, lane, i)

    def col_index(self, lane: Index, i: Index) -> Index:
        """The column of the lane's element i."""
        return self._coordinate(1, lane, i)

    def position(self, lane: Index, i: Index) -> tuple[Index, Index]:
        """The (row, column) of the lane's element i."""
        return self.row_index(lane, i), self.col_index(lane, i)

    def owner(self, row: Index, col: Index) -> tuple[Index, Index]:
        """The (lane, element index) that holds a position."""
        return self._gather(self.lane_steps, row, col), self._gather(self.element_steps, row, col)

    def transposed(self) -> Any:
        """The same assignment, for the matrix stored with rows and columns exchanged."""
        return type(self)(
            tuple((col, row) for row, col in self.lane_steps),
            tuple((col, row) for row, col in self.element_steps),
            self.missing,
        )

    def _coordinate(self, axis: int, lane: Index, i: Index) -> Index:
        from_lane = weigh_bits(lane, [step[axis] for step in self.lane_steps])
        return from_lane + weigh_bits(i, [step[axis] for step in self.element_steps])

    def _gather(self, steps: tuple[Step, ...], row: Index, col: Index) -> Index:
        weight = {step: 1 << bit for bit, step in enumerate(steps)}
        rows, cols = self._span
        from_row = weigh_bits(row, [weight.get((r, 0), 0) for r in doublings(1, rows)])
        return from_row + weigh_bits(col, [weight.get((0, c), 0) for c in doublings(1, cols)])
