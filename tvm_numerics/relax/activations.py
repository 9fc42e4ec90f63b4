"""Faster forms of activations and softmax, which can take longer than the matmul before them."""

from typing import Any

import tvm
import tvm_ffi
from tvm import te

from ..expressions.math.functions import of_floats
from ..expressions.math.operands import FLOATS
from ..expressions.script import Expr, dtype_of, op_name

_REPLACED = {f"tirx.{name}": name for name in ("erf", "exp", "sigmoid", "tanh")}


def legalize_silu(builder: Any, call: Any) -> Any:
    """In float32 at least, as torch has it. Rounding each 16-bit step doubles the instructions."""

    def compute(x: Any) -> Any:
        def element(*at: Expr) -> Expr:
            wide = x(*at).astype("float64" if x.dtype == "float64" else "float32")
            return (wide * te.sigmoid(wide)).astype(x.dtype)

        return te.compute(x.shape, element, "silu")

    return builder.call_te(compute, call.args[0], primfunc_name_hint="silu")


def with_vector_math(func: Any) -> Any:
    """A PrimFunc in arithmetic that LLVM can vectorise. TVM calls libm for each element."""
    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, _replaced)))


def _replaced(call: Any) -> Expr:
    name = _REPLACED.get(op_name(call))
    if name is None or dtype_of(call) not in FLOATS:
        return call
    return of_floats(name, *call.args)
