"""A matmul as the rules see it, whatever the PrimFunc that it came from looked like."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..descriptions.formats import MxFormat
from ..expressions.script import (
    Expr,
    dtype_of,
    item_bytes,
    loads_in,
    nodes_in,
    substitute,
    variables_in,
)

# A function attribute: float32 inputs may be rounded to tf32.
ALLOW_TF32 = "numerics.allow_tf32"
# A function attribute: the numbers of the parameters that no kernel just before this one writes.
CONSTANT_WEIGHTS = "numerics.constant_weights"


class Declined(Exception):
    """Why a function is not tensorized."""


@dataclass(frozen=True, eq=False)
class Axis:
    """Iterators that play one role, outermost first, and are counted through as one."""

    iterators: tuple[Any, ...] = ()
    extents: tuple[Expr, ...] = ()  # Python ints where they are constant
    limit: int | None = None  # for a dynamic extent: the caller has checked 0 < extent <= limit

    @cached_property
    def extent(self) -> Expr:
        """A Python int unless it is dynamic."""
        return prod(self.extents)

    @cached_property
    def size(self) -> int | None:
        """The extent, or None if it is dynamic."""
        return self.extent if isinstance(self.extent, int) else None

    @cached_property
    def bound(self) -> int | None:
        """The most that the extent can be, or None if nothing limits it."""
        return self.limit if self.size is None else self.size

    def at(self, index: Expr) -> dict[Any, Expr]:
        """The iterators' values at a position along the axis."""
        values = {}
        for number in reversed(range(len(self.iterators))):
            iterator, extent = self.iterators[number], self.extents[number]
            value = index % extent if number else index
            values[iterator] = tirx.convert(value).astype(dtype_of(iterator))
            index = index // extent if number else 0
        return values


@dataclass(frozen=True, eq=False)
class Quantized:
    """The loads of the code byte and the scale byte from which an MX operand is decoded."""

    fmt: MxFormat
    codes: Expr
    scales: Expr


@dataclass(frozen=True, eq=False)
class Operand:
    """One factor of the product, as an expression of the batch, its rows and K."""

    value: Expr
    rows: Axis
    quantized: Quantized | None = None

    @property
    def dtype(self) -> str:
        """The type of the factor; for an MX operand, the one that it is decoded to."""
        return dtype_of(self.value)


@dataclass(frozen=True, eq=False)
class Matmul:
    """result[batch, a.rows, b.rows] = sum over k of a x b, which `outputs` then store.

    If one operand is in an MX format, it is `b`. `outputs` are BufferStores in terms of the
    iterators and `result`, a variable of the type in which the function accumulates.
    """

    func: Any
    batch: Axis
    k: Axis
    a: Operand
    b: Operand
    result: Any
    outputs: tuple[Any, ...]

    def swapped(self) -> Matmul:
        """The same product with its factors exchanged."""
        return replace(self, a=self.b, b=self.a)

    @cached_property
    def stores_along_a(self) -> bool:
        """Whether neighbouring rows of `a` give neighbours in the first output."""
        return self.is_contiguous(target_of(self.outputs[0]), self.a.rows)

    @cached_property
    def residuals(self) -> list[Expr]:
        """The outputs' loads of 16 bits or more that have the first one's shape and indices."""
        first = self.outputs[0]
        return [
            load
            for load in loads_in([output.value for output in self.outputs])
            if item_bytes(dtype_of(load)) > 1
            and tvm_ffi.structural_equal(
                [load.source.shape, load.indices], [first.buffer.shape, first.indices]
            )
        ]

    @cached_property
    def indexes_by_result(self) -> bool:
        """Whether an output may look a sum up in a table, where a sum of junk could do harm."""
        values = [output.value for output in self.outputs]
        derived = {self.result, *(let.var for let in nodes_in(values, tirx.Let))}
        return any(derived & variables_in(load.indices) for load in loads_in(values))

    def uniform_stride(self, access: Expr, axis: Axis) -> Expr | None:
        """The stride along an axis, if it is the same where its iterators carry over."""
        strides = [self.stride(access, Axis((iterator,))) for iterator in axis.iterators]
        if any(stride is None for stride in strides):
            return None
        analyzer = tvm.sym.Analyzer()
        nested = zip(strides, strides[1:], axis.extents[1:], strict=False)
        if not all(
            analyzer.can_prove_equal(outer, inner * extent) for outer, inner, extent in nested
        ):
            return None
        return strides[-1] if strides else tirx.convert(0)

    def stride(self, access: Expr, axis: Axis) -> Expr | None:
        """How far a load moves through its buffer for one step along an axis, if that is fixed."""
        coefficients = self._coefficients(access)
        if not axis.iterators or coefficients is None:
            return None
        return coefficients[axis.iterators[-1]]

    def is_contiguous(self, access: Expr, axis: Axis) -> bool:
        """Whether neighbours along an axis are neighbours in memory."""
        stride = self.stride(access, axis)
        return isinstance(stride, tirx.IntImm) and int(stride) == 1

    def runs_along_rows(self, operand: Operand) -> bool:
        """Whether an operand's neighbouring rows are neighbours in memory."""
        return self.is_contiguous(operand.value, operand.rows)

    def vector_width(self, access: Expr, axis: Axis, widest: int) -> int:
        """The most neighbours along an axis that always form one aligned vector in memory."""
        if not self.is_contiguous(access, axis):
            return 1
        others = self._coefficients(access) or {}
        others[axis.iterators[-1]] = tirx.convert(axis.extents[-1])
        analyzer = tvm.sym.Analyzer()
        while not all(analyzer.can_prove(term % widest == 0) for term in others.values()):
            widest //= 2
        return widest

    @cached_property
    def _twins(self) -> dict[Any, Any]:
        """A 64-bit stand-in for each iterator."""
        axes = (self.batch, self.a.rows, self.b.rows, self.k)
        return {it: tirx.Var(it.name, "int64") for axis in axes for it in axis.iterators}

    def _coefficients(self, access: Expr) -> dict[Any, Expr] | None:
        """A load's offset as a linear form: each iterator's factor, and under None the constant."""
        if not isinstance(access, tvm.ir.TensorLoad):
            return None

        def widened(index: Expr) -> Expr:
            """In one index type throughout, since casts would hide the linear form."""
            if isinstance(index, tirx.Cast) and dtype_of(index.value) in ("int32", "int64"):
                return widened(index.value)
            if isinstance(index, tirx.expr.BinaryOpExpr):
                return type(index)(widened(index.a), widened(index.b))
            return self._twins[index] if index in self._twins else index.astype("int64")

        offset = widened(flat_offset(access))
        if variables_in(offset) & self._twins.keys():
            return None  # an iterator inside a gather or another opaque term
        analyzer = tvm.sym.Analyzer()
        twins = list(self._twins.values())
        terms = tvm.sym.detect_linear_equation(analyzer.simplify(offset), twins)
        return dict(zip([*self._twins, None], map(analyzer.simplify, terms), strict=False)) or None


def target_of(store: Any) -> Expr:
    """The element that a BufferStore writes, as a load."""
    return tirx.BufferLoad(store.buffer, store.indices)


def flat_offset(load: Expr) -> Expr:
    """A load's distance from the start of its buffer, in elements."""
    return load.source.offset_of(list(load.indices))[0]


def evaluate_at(expr: Expr, *positions: Mapping[Any, Expr]) -> Expr:
    """`expr` at positions given by `Axis.at`."""
    return substitute(
        expr, {key: value for position in positions for key, value in position.items()}
    )
