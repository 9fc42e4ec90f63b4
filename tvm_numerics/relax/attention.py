"""Spells attention out as two matmuls and a softmax.

TVM makes it one function, which no rule takes and which sums in the type of the inputs.
"""

from typing import Any

from tvm import relax, te, tirx

from ..expressions.script import op_name
from .graph import rewrite_calls, shape_of
from .matmuls import sum_dtype

_HEADS_FIRST = [0, 2, 1, 3]  # from [batch, length, heads, depth], and back


def split_attention(mod: Any) -> Any:
    """`mod` without `R.nn.attention`, but for those with a sliding window."""
    return rewrite_calls(mod, lambda _func: _rewrite)


def _rewrite(builder: Any, call: Any) -> Any:
    if op_name(call) not in ("relax.nn.attention", "relax.nn.attention_bias"):
        return None
    op, attrs, (query, key, value, *bias) = relax.op, call.attrs, call.args
    query_shape, key_shape = shape_of(query), shape_of(key)
    if attrs.window_size is not None or query_shape is None or key_shape is None:
        return None
    dtype = str(query.ty.dtype)
    wide = sum_dtype(dtype)
    if (group := int(query_shape[2]) // int(key_shape[2])) > 1:
        key, value = (op.repeat(tensor, group, axis=2) for tensor in (key, value))
    scores = op.matmul(
        op.permute_dims(query, _HEADS_FIRST), op.permute_dims(key, [0, 2, 3, 1]), out_dtype=wide
    )
    scale = int(query_shape[3]) ** -0.5 if attrs.scale is None else attrs.scale.value
    scores = op.multiply(scores, relax.const(scale, wide))
    if bias:
        scores = op.add(scores, op.astype(bias[0], wide))
    if attrs.causal_mask is not None:
        scores = builder.emit_te(causal_mask, builder.emit(scores), str(attrs.causal_mask))
    weights = op.astype(op.nn.softmax(scores), dtype)
    return op.permute_dims(op.matmul(weights, op.permute_dims(value, _HEADS_FIRST)), _HEADS_FIRST)


def causal_mask(scores: Any, corner: str) -> Any:
    """The scores, with -inf where a query would see a later key."""
    *_, queries, keys = scores.shape
    offset = {"TopLeft": 0, "BottomRight": tirx.abs(keys - queries)}[corner]
    hidden = tirx.const(float("-inf"), scores.dtype)
    return te.compute(
        scores.shape,
        lambda b, h, i, j: tirx.if_then_else(j <= i + offset, scores[b, h, i, j], hidden),
        "masked",
    )
