"""Activations and softmax in arithmetic that LLVM can vectorise.

On a CPU, TVM calls the C library for each element, which can take longer than the matmul before it.
"""

from typing import Any

import tvm
import tvm_ffi

from ..expressions.math.functions import of_floats
from ..expressions.math.operands import FLOATS
from ..expressions.script import Expr, dtype_of, op_name

_REPLACED = {f"tirx.{name}": name for name in ("erf", "exp", "sigmoid", "tanh")}


def with_vector_math(func: Any) -> Any:
    """A PrimFunc with our operators for those calls."""
    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, _replaced)))


def _replaced(call: Any) -> Expr:
    name = _REPLACED.get(op_name(call))
    if name is None or dtype_of(call) not in FLOATS:
        return call
    return of_floats(name, *call.args)
