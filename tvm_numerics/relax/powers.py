"""Whole powers as products.

Under the fast math that TVM compiles GPU code with, pow(x, 3) is NaN for a negative x, and GPT-2's
GELU has just that.
"""

from functools import reduce
from operator import mul
from typing import Any

import tvm
from tvm import te

from ..expressions.script import op_name
from .graph import bound_value, rewrite_calls, shape_of
from .matmuls import sum_dtype

_MOST_FACTORS = 16


def expand_powers(mod: Any) -> Any:
    """`mod` with each power of floats by a small constant integer multiplied out."""
    return rewrite_calls(mod, lambda _func: _rewrite)


def _rewrite(builder: Any, call: Any) -> Any:
    if op_name(call) != "relax.power" or "float" not in str(call.ty.dtype):
        return None
    base, exponent = call.args[0], bound_value(builder, call.args[1])
    if not isinstance(exponent, tvm.ir.GenericConst) or exponent.ty.ndim > base.ty.ndim:
        return None
    if shape_of(base) is None:
        return None
    values = exponent.value.numpy()
    if values.size != 1 or abs(float(values.item())) not in range(1, _MOST_FACTORS + 1):
        return None
    count = int(values.item())

    def power(x: Any) -> Any:
        def element(*at: Any) -> Any:
            product = reduce(mul, [x(*at).astype(sum_dtype(str(x.dtype)))] * abs(count))
            return (product if count > 0 else 1 / product).astype(x.dtype)

        return te.compute(x.shape, element, "power")

    return builder.call_te(power, base)
