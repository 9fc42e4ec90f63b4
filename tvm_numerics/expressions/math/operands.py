"""Brings the arguments of a function to one type, or says why it cannot."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import ml_dtypes  # noqa: F401  (gives numpy the name bfloat16)
import numpy as np
import tvm
from tvm import tirx

from ..script import Expr, as_expr, dtype_of
from .machine import element_type, lane_count

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int32", "uint32", "int64", "uint64")


def common_type(function: str, accepted: Sequence[str], *values: Any) -> str:
    """The element type of the expressions among `values`, or else one that suits the numbers."""
    expressions = [as_expr(value) for value in values if not isinstance(value, Real)]
    for value in expressions:
        if not tvm.ir.is_prim_expr(value):
            raise TypeError(f"{function} takes expressions and numbers, not {value!r}")
    variable = [x for x in expressions if not isinstance(x, tirx.IntImm | tirx.FloatImm)]
    found = list(dict.fromkeys(map(element_type, variable or expressions)))
    if not found:
        is_whole = "int32" in accepted and all(isinstance(value, Integral) for value in values)
        found = ["int32" if is_whole else "float32"]
    if len(found) > 1:
        raise TypeError(f"{function} got both {' and '.join(found)}; cast them to one type")
    if found[0] not in accepted:
        raise TypeError(f"{function} does not take {found[0]}; accepted: {', '.join(accepted)}")
    return found[0]


def number_of(value: Any) -> Any:
    """The value of a Python number or a constant expression; None for anything else."""
    if isinstance(value, tirx.IntImm | tirx.FloatImm):
        return value.value
    return value if isinstance(value, Real) else None


def converted(function: str, element: str, value: Any) -> Expr:
    """A number or an expression with elements of a type."""
    if (number := number_of(value)) is None:
        value = as_expr(value)
        return value.astype(dtype_of(value).replace(element_type(value), element))
    if element in FLOATS:
        with np.errstate(over="ignore"):
            return tirx.const(float(np.float64(number).astype(element)), element)
    limits = np.iinfo(element)
    if not (isinstance(number, Integral) and limits.min <= int(number) <= limits.max):
        raise ValueError(f"{function} got {number!r}, which is no {element}")
    return tirx.const(int(number), element)


def broadcast(function: str, *values: Expr) -> list[Expr]:
    """Scalars repeated to the length of the vectors beside them."""
    lengths = sorted({lane_count(value) for value in values} - {1})
    if len(lengths) > 1:
        raise TypeError(f"{function} got vectors of different lengths, {lengths}")
    return [tirx.Broadcast(x, *lengths) if lengths and lane_count(x) == 1 else x for x in values]
