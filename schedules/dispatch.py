"""A dynamic number of rows: a kernel for each of a few ranges, and a branch on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from ..expressions.script import Expr, all_of, named, nodes_in
from ..passes.accesses import with_root
from ..passes.swizzle import SWIZZLES
from .grouped import GroupedMatmul
from .problem import Axis, Matmul
from .rule import Ranges

# The ends of the ranges, for each kind of target. One more kernel takes all that is above them.
_BOUNDS = {
    "cuda": (1, 8, 16, 32, 64, 128, 256),
    "llvm": (1, 2, 8, 16, 32),
    "metal": (1, 8, 32),
    "rocm": (16, 32, 128),
}
_ROWS_OF_AN_EXPERT = 3, 8, 20, 48  # on average; the most that suit tiles of 8, 16, 32 and 64


@dataclass(frozen=True, eq=False)
class DynamicRows:
    """A matmul, and which of its operands, "a" or "b", has a dynamic number of rows."""

    matmul: Matmul
    side: str

    @staticmethod
    def of(matmul: Matmul) -> DynamicRows | None:
        """None if both operands are static. If both are dynamic, the first counts."""
        sides = [side for side in "ab" if getattr(matmul, side).rows.size is None]
        return DynamicRows(matmul, sides[0]) if sides else None

    @property
    def axis(self) -> Axis:
        """The rows."""
        rows: Axis = getattr(self.matmul, self.side).rows
        return rows

    def bounds(self, target: Any) -> list[int]:
        """The bounds that can be met, and that leave these rows the shorter side."""
        other = (self.matmul.b if self.side == "a" else self.matmul.a).rows.size
        pattern = tvm.sym.Analyzer().modular_set(self.axis.extent)
        fewest = pattern.base or pattern.coeff
        listed = _BOUNDS.get(target.kind.name, ())
        if isinstance(self.matmul, GroupedMatmul):
            means = (self.matmul.batch.extent * rows for rows in _ROWS_OF_AN_EXPERT)
            listed, other = tuple(sorted({8, *means})), None
        return [x for x in listed if fewest <= x < (other or x + 1)]

    def fixed_at(self, size: int) -> Matmul:
        """The static problem of so many rows. It serves to choose a kernel, not to build one."""
        return self._with(Axis(self.axis.iterators[-1:], (size,)))

    def up_to(self, bound: int) -> Matmul:
        """The matmul for a kernel that is called with 1 to `bound` rows."""
        if bound == 1:
            return self._with(Axis(self.axis.iterators, (1,) * len(self.axis.extents)))
        return self._with(replace(self.axis, limit=bound))

    def branch(self, kernels: Sequence[tuple[Ranges, Any]], otherwise: Any) -> Any:
        """One PrimFunc that runs the first kernel whose ranges hold the rows."""
        rows = self.axis.extent
        body, swizzles = otherwise.body.block.body, _distinct_swizzles(otherwise, "_any")
        for number, (ranges, kernel) in reversed(list(enumerate(kernels))):
            swizzles |= _distinct_swizzles(kernel, f"_{number}")
            body = tirx.IfThenElse(self._is_within(ranges), kernel.body, body)
        func = with_root(otherwise, body=tirx.IfThenElse(rows > 0, body, None))
        return func.with_attr(SWIZZLES, swizzles) if swizzles else func

    def _is_within(self, ranges: Ranges) -> Expr:
        rows = self.axis.extent
        tests = (
            all_of([low <= 1 or rows >= low, high is None or rows <= high]) for low, high in ranges
        )
        return tirx.any(*tests)

    def _with(self, rows: Axis) -> Matmul:
        operand = replace(getattr(self.matmul, self.side), rows=rows)
        return replace(self.matmul, **{self.side: operand})


def _distinct_swizzles(kernel: Any, suffix: str) -> dict[str, Any]:
    """Swizzles go by the names of buffers, which every kernel has in common: rename those."""
    swizzles = kernel.attrs.get(SWIZZLES, {})
    for declaration in nodes_in(kernel.body, tirx.DeclBuffer):
        if declaration.buffer.name in swizzles:
            named(declaration.buffer.name + suffix, declaration.buffer)
    return {name + suffix: toggles for name, toggles in swizzles.items()}
