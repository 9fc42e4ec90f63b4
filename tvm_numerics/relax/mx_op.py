"""The Relax operator that multiplies by MX weights, and the nn.Module around it."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx
from tvm.relax.frontend import nn

from ..descriptions.arguments import require_integer, require_one_of
from ..descriptions.formats import MxFormat
from ..descriptions.repacking import find_weight_format
from ..expressions.extents import block_extent
from ..expressions.mx_conversion import element_at, placeholders
from ..expressions.script import Expr
from ..intrinsics.upcast import UPCAST_DTYPES
from .graph import shape_of
from .matmuls import call_fusable, sum_of_products

MX_LINEAR = "relax.numerics.mx_linear"
PARTS = ("codes", "scales", "tensor_scale")  # of a quantised weight; most formats lack the last


def mx_linear(
    x: Any,
    codes: Any,
    scales: Any,
    format: str,
    tensor_scale: Any = None,
    out_dtype: str | None = None,
) -> Any:
    """x[..., K] @ W[N, K].T, summed in float32, for a W with the arrays of an `MxTensor`.

    `out_dtype` defaults to that of `x`. Only nvfp4 has a `tensor_scale`.
    """
    fmt = find_weight_format("format", format)
    if (tensor_scale is not None) != fmt.has_tensor_scale:
        raise ValueError(f"{format} takes {'a' if fmt.has_tensor_scale else 'no'} tensor_scale")
    if out_dtype is not None:
        require_one_of("out_dtype", out_dtype, UPCAST_DTYPES)
    # An operator that is defined in Python has no attributes, so the options are arguments.
    options = map(tvm.ir.StringImm, (format, out_dtype or ""))
    tensors = x, codes, scales, *[tensor_scale] * fmt.has_tensor_scale
    return relax.Call(tvm.ir.Op.get(MX_LINEAR), [*tensors, *options])


class MxLinear(nn.Module):
    """`nn.Linear` with MX weights: `weight_codes`, `weight_scales` and `weight_tensor_scale`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: str | None = None,
        out_dtype: str | None = None,
        format: str = "mxfp4",
    ) -> None:
        super().__init__()
        require_integer("in_features", in_features, minimum=1)
        require_integer("out_features", out_features, minimum=1)
        self.in_features, self.out_features = in_features, out_features
        self.format, self.out_dtype = format, out_dtype
        types = weight_types(find_weight_format("format", format), out_features, in_features)
        parts = {part: nn.Parameter(*one) for part, one in types.items()}
        self.weight_codes, self.weight_scales, self.weight_tensor_scale = map(parts.get, PARTS)
        self.bias = nn.Parameter((out_features,), out_dtype or dtype) if bias else None

    def forward(self, x: Any) -> Any:
        """x @ weight.T + bias."""
        parts = x, self.weight_codes, self.weight_scales, self.weight_tensor_scale
        x, codes, scales, tensor_scale = (None if part is None else part._expr for part in parts)
        product = mx_linear(x, codes, scales, self.format, tensor_scale, self.out_dtype)
        y = nn.core.wrap_nested(product, "mx_linear")
        return y if self.bias is None else y + self.bias

    def to(self, dtype: str | None = None) -> None:
        """Convert the bias; the weights keep their format."""
        if self.bias is not None and self.out_dtype is None:
            self.bias.to(dtype)


def weight_types(fmt: MxFormat, rows: int, k: int) -> dict[str, tuple[list[int], str]]:
    """The shape and dtype of each part of a quantised matrix."""
    parts = placeholders(fmt, rows, block_extent(k, fmt))
    pairs = zip(PARTS, parts, strict=False)
    return {name: ([int(extent) for extent in x.shape], str(x.dtype)) for name, x in pairs}


def operands_of(call: Any) -> tuple[Any, list[Any], MxFormat]:
    """A call's x, the parts of its weights, and their format."""
    x, *weights, format, _ = call.args
    return x, weights, find_weight_format("format", format.value)


def _infer_type(call: Any, _builder: Any) -> Any:
    x, weights, fmt = operands_of(call)
    shape, codes = shape_of(x), shape_of(weights[0])
    if not shape or not isinstance(shape[-1], tirx.IntImm):
        raise ValueError(f"mx_linear needs an x whose last extent is constant, not {x.ty}")
    if not codes or not isinstance(codes[0], tirx.IntImm):
        raise ValueError(f"mx_linear needs codes of a constant shape, not {weights[0].ty}")
    require_one_of("the dtype of mx_linear's x", str(x.ty.dtype), UPCAST_DTYPES)
    types = weight_types(fmt, int(codes[0]), int(shape[-1]))
    for (name, one), given in zip(types.items(), weights, strict=True):
        if not (wanted := relax.TensorType(*one)).is_base_of(given.ty):
            raise ValueError(
                f"mx_linear needs {fmt.name} {name} of type {wanted} for an x of {x.ty}, "
                f"not {given.ty}"
            )
    dtype = list(call.args)[-1].value or x.ty.dtype
    return relax.TensorType([*shape[:-1], codes[0]], dtype, x.ty.vdevice)


def _legalize(builder: Any, call: Any) -> Any:
    x, weights, fmt = operands_of(call)

    def compute(x: Any, codes: Any, scales: Any, tensor_scale: Any = None) -> Any:
        def factors(at: Sequence[Expr], k: Expr) -> tuple[Expr, Expr]:
            return x(*at[:-1], k), element_at(fmt, codes, scales, (at[-1], k), "float32")

        def result(*at: Expr) -> Expr:
            total = sums(*at) if tensor_scale is None else sums(*at) * tensor_scale[0]
            return total.astype(str(call.ty.dtype))

        shape = [*x.shape[:-1], codes.shape[0]]
        sums = sum_of_products(shape, x.shape[-1], factors, "float32")
        return te.compute(shape, result, "mx_linear")

    return call_fusable(builder, compute, x, *weights, name="mx_linear")


tvm.ir.register_op_attr(MX_LINEAR, "FPurity", True)
tvm.ir.register_op_attr(MX_LINEAR, "FInferType", _infer_type)
tvm.ir.register_op_attr(MX_LINEAR, "FLegalize", _legalize)
# LegalizeOps would skip the call because its strings have no shape.
tvm.ir.register_op_attr(MX_LINEAR, "RequiresArgumentShapes", False)
