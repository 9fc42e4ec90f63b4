"""Legalizes Relax's matmuls into the form that the rules take.

TVM's own form sums in the type of the inputs, and leaves each transpose to a kernel of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from ..expressions.script import Expr
from .activations import legalize_silu
from .graph import without_transposes

_FLOAT32_SUMS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_FUSES_WITH_EPILOGUES = {"op_pattern": 4}  # kOutEWiseFusable, in TVM's OpPatternKind


def legalize_operators() -> Any:
    """The pass. Transposes wait until the matmuls have absorbed those that they read."""
    ours = {"relax.matmul": _matmul, "relax.einsum": _einsum, "relax.nn.silu": legalize_silu}
    return tvm.transform.Sequential(
        [
            relax.transform.LegalizeOps(ours, skip_ops=["relax.permute_dims"]),
            relax.transform.DeadCodeElimination(),
            relax.transform.LegalizeOps(),
        ]
    )


def sum_of_products(
    shape: Sequence[Expr],
    depth: Expr,
    factors: Callable[[Sequence[Expr], Expr], tuple[Expr, Expr]],
    dtype: str,
) -> Callable[..., Expr]:
    """A reader of the sums over K of `factors(position, k)`, kept wide enough for `dtype`."""
    wide = sum_dtype(dtype)
    if isinstance(depth, tirx.IntImm) and int(depth) == 0:  # TVM would never run the init
        return lambda *at: tirx.const(0, wide)
    k = te.reduce_axis((0, depth), "k")

    def total(*at: Expr) -> Expr:
        left, right = factors(at, k)
        return te.sum(left.astype(wide) * right.astype(wide), k)

    return te.compute(shape, total, "sums")


def call_fusable(builder: Any, compute: Callable[..., Any], *arguments: Any, name: str) -> Any:
    """A call of a matmul, into which TVM fuses the elementwise operators that follow."""
    return builder.call_te(
        compute, *arguments, primfunc_name_hint=name, primfunc_attrs=_FUSES_WITH_EPILOGUES
    )


def sum_dtype(dtype: str) -> str:
    """The type in which to sum for a result of `dtype`."""
    return "float32" if dtype in _FLOAT32_SUMS else dtype


def _matmul(builder: Any, call: Any) -> Any:
    (left, left_order), (right, right_order) = (without_transposes(builder, x) for x in call.args)
    dtype = str(call.ty.dtype)

    def compute(a: Any, b: Any, shape: Sequence[Expr]) -> Any:
        def factors(at: Sequence[Expr], k: Expr) -> tuple[Expr, Expr]:
            batch = list(at)
            column = [batch.pop()] if b.ndim > 1 else []
            row = [batch.pop()] if a.ndim > 1 else []
            return (
                _element(a, left_order, [*batch, *row, k]),
                _element(b, right_order, [*batch, k, *column]),
            )

        sums = sum_of_products(shape, a.shape[left_order[-1]], factors, dtype)
        if isinstance(sums, te.Tensor) and sums.dtype == dtype:
            return sums
        return te.compute(shape, lambda *at: sums(*at).astype(dtype), "matmul")

    return call_fusable(builder, compute, left, right, call.ty.shape, name="matmul")


def _element(tensor: Any, order: Sequence[int], at: Sequence[Expr]) -> Expr:
    """An element of a transposed tensor, which is broadcast as numpy would."""
    indices = dict(zip(order, at[-len(order) :], strict=True))
    is_unit = [isinstance(extent, tirx.IntImm) and int(extent) == 1 for extent in tensor.shape]
    return tensor(*(0 if is_unit[axis] else indices[axis] for axis in range(len(order))))


def _einsum(builder: Any, call: Any) -> Any:
    (operands,), dtype = call.args, str(call.ty.dtype)

    def compute(*tensors: Any) -> Any:
        widened = (topi.cast(tensor, sum_dtype(dtype)) for tensor in tensors)
        return topi.cast(topi.einsum(call.attrs.subscripts, *widened), dtype)

    fields = (builder.normalize(operands[i]) for i in range(len(operands.ty.fields)))
    return builder.call_te(compute, *fields, primfunc_name_hint="einsum")
