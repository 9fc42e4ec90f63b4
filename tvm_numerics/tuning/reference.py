"""What a candidate must output, from a plain float64 loop on the CPU that uses no rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ..expressions.script import Expr, dtype_of, scratch, store, substitute
from ..passes.accesses import widen_indices
from ..passes.narrow_floats import exact_narrow_floats
from ..schedules.grouped import GroupedMatmul, find_matmul
from ..schedules.problem import Matmul, evaluate_at, flat_offset, target_of
from ..targets import native_target
from .samples import Sample, arguments_on, evaluated, samples_for, sizes_for

_PRODUCTS = 2**25  # that the reference may take
_FEWEST_POINTS, _MOST_POINTS = 1024, 2**16
_SLACK = 2**-7  # relative: above the rounding of tf32 or bfloat16, below one lost step along K
_FLOAT8_SLACK = 2**-3  # Hopper keeps about 14 bits of a sum of float8 products
_SIDES = 3  # the outputs for a sum that is a little low, exact, and a little high


@dataclass(frozen=True, eq=False)
class Expected:
    """Bounds on some elements of the outputs. `offsets` has those of each output in turn."""

    offsets: Sequence[np.ndarray] | None
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def near(cls, values: np.ndarray) -> Expected:
        """Bounds around another kernel's output, loose enough for float8."""
        margin = _FLOAT8_SLACK * (np.abs(values) + _typical(values))
        return cls(None, values - margin, values + margin)

    def fault(self, values: np.ndarray) -> str | None:
        """How the values are wrong, or None. Where the reference overflows, any value passes."""
        is_within = (self.low <= values) & (values <= self.high)
        (wrong,) = np.nonzero(np.isfinite(self.low) & np.isfinite(self.high) & ~is_within)
        if not wrong.size:
            return None
        first = wrong[0]
        return (
            f"{wrong.size} of {values.size} checked outputs are wrong; one is {values[first]:g}, "
            f"and should be from {self.low[first]:g} to {self.high[first]:g}"
        )


def expected_outputs(func: Any, rows: int = 1) -> Expected:
    """Bounds for the samples, at every point of a small result or some of a large one."""
    matmul = find_matmul(func)
    points, target = _points(matmul, rows), native_target()
    arguments = arguments_on(tvm.cpu(), samples_for(matmul, rows))
    if isinstance(matmul, GroupedMatmul):  # a row meets only its own expert
        number = [one.same_as(matmul.counts) for one in matmul.func.params].index(True)
        points[:, 0] = np.searchsorted(arguments[number].numpy().cumsum(), points[:, 1], "right")
    loop = widen_indices(exact_narrow_floats(_reference(matmul, len(points)), target))
    compiled = tvm.compile(
        loop.with_attr("tirx.is_scheduled", True), target, tir_pipeline="numerics"
    )
    places = tvm.runtime.empty((len(matmul.outputs), len(points)), "int64")
    results = [tvm.runtime.empty((_SIDES, len(points)), one.buffer.dtype) for one in matmul.outputs]
    compiled(*arguments, tvm.runtime.tensor(points), places, *results)
    # In the order of the parameters, as `checked_values` reads them.
    params = list(matmul.func.params)
    order = np.argsort([[p.same_as(o.buffer) for p in params].index(True) for o in matmul.outputs])
    low, high = np.concatenate([_bounds(results[number].numpy()) for number in order], axis=1)
    return Expected(list(places.numpy()[order]), low, high)


def checked_values(
    arguments: Sequence[Any], samples: Sequence[Sample], offsets: Sequence[np.ndarray] | None
) -> np.ndarray:
    """The outputs at some offsets, as float64; without offsets, at random ones."""
    outputs = [
        one.numpy().ravel() for one, s in zip(arguments, samples, strict=True) if s.is_written
    ]
    if offsets is None:
        offsets = [np.random.default_rng(0).integers(0, one.size, _MOST_POINTS) for one in outputs]
    return np.concatenate(
        [one[places].astype(np.float64) for one, places in zip(outputs, offsets, strict=True)]
    )


def _points(matmul: Matmul, rows: int) -> np.ndarray:
    """Rows of (batch, row of a, row of b)."""
    axes = matmul.batch, matmul.a.rows, matmul.b.rows, matmul.k
    *outer, depth = evaluated((axis.extent for axis in axes), sizes_for(matmul, rows))
    extents = np.array(outer, np.int64)
    count = int(np.clip(_PRODUCTS // max(1, depth), _FEWEST_POINTS, _MOST_POINTS))
    if extents.prod() <= count:
        return np.argwhere(np.ones(extents, bool)).copy()
    random = np.random.default_rng(0)
    points = random.integers(0, extents, (count, 3))
    # Ragged tiles go wrong at the far edges.
    return np.unique(np.where(random.random((count, 3)) < 1 / 16, extents - 1, points), axis=0)


def _reference(matmul: Matmul, count: int) -> Any:
    """A function of the matmul's parameters, then the points, their offsets and their values."""
    points = tirx.decl_buffer((count, 3), "int64", "points")
    places = tirx.decl_buffer((len(matmul.outputs), count), "int64", "places")
    results = [tirx.decl_buffer((_SIDES, count), one.buffer.dtype) for one in matmul.outputs]
    wide = "float64" if "float" in dtype_of(matmul.result) else "int64"
    slack = _FLOAT8_SLACK if matmul.a.dtype.startswith("float8") else _SLACK
    with IRBuilder() as builder, T.prim_func(s_tir=True), T.serial(count) as n:
        axes = matmul.batch, matmul.a.rows, matmul.b.rows
        point = [axis.at(points[n, number]) for number, axis in enumerate(axes)]
        sums = scratch("sums", 2, wide)  # of the products, and of their squares
        for number in range(2):
            T.buffer_store(sums, tirx.const(0, wide), [number])
        with T.serial(matmul.k.extent) as k:
            a, b = (evaluate_at(one.value, *point, matmul.k.at(k)) for one in (matmul.a, matmul.b))
            product = scratch("product", 1, wide)[0]
            store(product, _converted(a, wide) * _converted(b, wide))
            T.buffer_store(sums, sums[0] + product, [0])
            T.buffer_store(sums, sums[1] + product * product, [1])
        # An epilogue can magnify an error in the sum, or jump; so the sum gets the slack.
        error = (tirx.abs(sums[0]) + tirx.sqrt(sums[1])) * slack if wide == "float64" else 0
        for number, output in enumerate(matmul.outputs):
            offset = flat_offset(evaluate_at(target_of(output), *point))
            T.buffer_store(places, offset.astype("int64"), [number, n])
            with T.serial(_SIDES) as side:
                total = _converted(
                    sums[0] + (side - 1).astype(wide) * error, dtype_of(matmul.result)
                )
                value = substitute(evaluate_at(output.value, *point), {matmul.result: total})
                T.buffer_store(results[number], value, [side, n])
    params = [*matmul.func.params, points, places, *results]
    return tirx.PrimFunc(params, builder.get().body).with_attr(
        {"global_symbol": "main", "s_tir": True}
    )


def _converted(value: Expr, dtype: str) -> Expr:
    """Narrow floats convert to and from float32 only."""
    types = dtype_of(value), dtype
    is_narrow = any("float" in one and tvm.DataType(one).bits < 32 for one in types)
    return (value.astype("float32") if is_narrow else value).astype(dtype)


def _bounds(sides: np.ndarray) -> np.ndarray:
    """The range of an output's sides, widened by its own rounding and by approximate math."""
    values = sides.astype(np.float64)
    margin: Any = float(
        _typical(values) > 4
    )  # an integer may come from a float, but a flag is exact
    with np.errstate(invalid="ignore"):
        if "float" in sides.dtype.name:
            limits = ml_dtypes.finfo(sides.dtype)
            margin = float(limits.eps) * np.abs(values).max(axis=0) + float(limits.tiny)
            margin += _SLACK * _typical(values)
        return np.stack([values.min(axis=0) - margin, values.max(axis=0) + margin])


def _typical(values: np.ndarray) -> float:
    finite = np.abs(values[np.isfinite(values)])
    return float(np.median(finite)) if finite.size else 0.0
