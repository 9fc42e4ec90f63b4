"""Takes away the reshapes that importers put around a matmul, which keep its epilogue from it.

torch and ONNX flatten x[batch, length, K] to two axes, multiply, add the bias and reshape back.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm
from tvm import relax

from ..expressions.script import op_name
from .graph import count_readers, producer, rewrite_calls, shape_of
from .mx_op import MX_LINEAR

_PRODUCTS = ("relax.matmul", MX_LINEAR)


def unflatten_matmuls(mod: Any) -> Any:
    """`mod` with each such matmul made in the shape that its result is given."""
    return rewrite_calls(mod, lambda func: partial(_rewrite, count_readers(func)))


def _rewrite(readers: Any, builder: Any, call: Any) -> Any:
    if op_name(call) not in ("relax.reshape", "relax.broadcast_to"):
        return None
    value, shape = call.args[0], shape_of(call)
    if _are_equal(shape_of(value), shape):
        return value
    if op_name(call) != "relax.reshape" or not shape or readers[value] > 1:
        return None
    if (add := producer(builder, value, "relax.add")) is None:
        return _product_in(shape, builder, value)
    for product, bias in (list(add.args), list(add.args)[::-1]):
        is_bias = bias.ty.ndim in (0, 1) and _are_equal(shape_of(product), shape_of(value))
        if is_bias and readers[product] == 1:
            unflattened = _product_in(shape, builder, product)
            return None if unflattened is None else relax.op.add(unflattened, bias)
    return None


def _product_in(shape: list[Any], builder: Any, value: Any) -> Any:
    """The matmul behind `value` in another shape, if reshapes gave it its present one."""
    call, present = producer(builder, value, *_PRODUCTS), shape_of(value)
    if call is None or not present:
        return None
    # Of a batch of matrices, both factors are reshaped and keep their last two axes.
    kept = 1 if call.args[1].ty.ndim == 2 else 2
    factors, others = list(call.args)[:kept], list(call.args)[kept:]
    if len(present) <= kept or not _are_equal(present[-kept:], shape[-kept:]):
        return None
    for number, factor in enumerate(factors):
        reshape, extents = producer(builder, factor, "relax.reshape"), shape_of(factor)
        if reshape is None or not extents or not _are_equal(extents[:-kept], present[:-kept]):
            return None
        source, wanted = reshape.args[0], [*shape[:-kept], *extents[-kept:]]
        is_ready = _are_equal(shape_of(source), wanted)
        factors[number] = source if is_ready else relax.op.reshape(source, wanted)
    return relax.Call(call.op, [*factors, *others], call.attrs)


def _are_equal(one: Sequence[Any] | None, other: Sequence[Any] | None) -> bool:
    if one is None or other is None or len(one) != len(other):
        return False
    return all(map(tvm.sym.Analyzer().can_prove_equal, one, other))
