"""The pass that gives a model's linear layers MX weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from .. import mx
from ..descriptions.arguments import require_one_of
from ..descriptions.formats import SCALE_RULES, MxFormat
from ..descriptions.repacking import REPACKED, find_weight_format
from ..expressions.script import op_name
from ..intrinsics.upcast import UPCAST_DTYPES
from .graph import bound_value, rewrite_calls, shape_of, without_transposes
from .mx_op import mx_linear, weight_types

# A function attribute: for codes whose float weights are stored as [K, N], the name of those.
TRANSPOSED = "numerics.transposed_weights"


def QuantizeWeights(
    format: str = "mxfp4",
    where: Callable[[str, tuple[int, int]], bool] = lambda name, shape: True,
    scale_rule: str = "ocp",
) -> Any:
    """A pass that turns each `x @ weights` into `mx_linear`.

    Weights are matrices that are constants, or parameters after a function's `num_input`, with a K
    of whole blocks. Constants are quantised at once. A parameter gives way to its codes and scales,
    which `load_parameters` fills. `where(name, (N, K))` picks the layers; a constant's name is "".
    """
    fmt = find_weight_format("format", format)
    require_one_of("scale_rule", scale_rule, SCALE_RULES)

    @tvm.transform.module_pass(opt_level=0, name="QuantizeWeights")
    def quantize_weights(mod: Any, _context: Any) -> Any:
        weights = _Weights(fmt, where, scale_rule)
        mod = rewrite_calls(mod, lambda func: partial(weights.rewrite, weight_parameters(func)))
        if not weights.parts:
            raise ValueError(
                f"no matmul has weights to quantise: a matrix that `where` accepts, whose K is a "
                f"multiple of {fmt.block_size}, and that is a constant or a parameter after the "
                'function\'s "num_input"'
            )
        for name, func in mod.functions_items():
            if isinstance(func, relax.Function) and weight_parameters(func):
                mod[name] = weights.with_new_parameters(func)
        return relax.transform.Normalize()(mod)

    return quantize_weights


def weight_arrays(weights: Any, fmt: MxFormat, scale_rule: str) -> tuple[np.ndarray, ...]:
    """The arguments in a format for floats, or for a tensor on its way to that format."""
    if isinstance(weights, np.ndarray):
        weights = mx.quantize(weights, "mxfp4" if fmt is REPACKED else fmt.name, scale_rule)
    if fmt is REPACKED and weights.format == "mxfp4":
        weights = mx.repack(weights)
    if weights.format != fmt.name:
        raise ValueError(f"it is {weights.format}, but the function takes {fmt.name}")
    arrays: tuple[np.ndarray, ...] = weights.arrays
    return arrays


def weight_parameters(func: Any) -> list[Any]:
    """The parameters of a Relax function that are not its inputs."""
    return list(func.params)[int(func.attrs.get("num_input", len(func.params))) :]


@dataclass(frozen=True)
class _Weights:
    """The parts that stand for each float matrix, by the matrix and whether it is [K, N]."""

    fmt: MxFormat
    where: Callable[[str, tuple[int, int]], bool]
    scale_rule: str
    parts: dict[tuple[Any, bool], list[Any]] = field(default_factory=dict)

    def rewrite(self, parameters: list[Any], builder: Any, call: Any) -> Any:
        if op_name(call) != "relax.matmul" or len(shape := shape_of(call.args[1]) or []) != 2:
            return None
        x, (weight, order) = call.args[0], without_transposes(builder, call.args[1])
        weight, is_transposed = bound_value(builder, weight), order == [0, 1]
        is_parameter = any(map(weight.same_as, parameters))
        if not (is_parameter or isinstance(weight, tvm.ir.GenericConst)):
            return None
        if not all(isinstance(e, tirx.IntImm) for e in [*shape, (shape_of(x) or [None])[-1]]):
            return None
        (k, n), name = map(int, shape), weight.name if is_parameter else ""
        is_float = all(str(value.ty.dtype) in UPCAST_DTYPES for value in (x, weight, call))
        if not (is_float and n and k and k % self.fmt.block_size == 0 and self.where(name, (n, k))):
            return None
        if (key := (weight, is_transposed)) not in self.parts:
            self.parts[key] = (
                self._variables(name + "_transposed" * is_transposed, n, k)
                if is_parameter
                else list(map(relax.const, self._quantized(weight.value, is_transposed)))
            )
        codes, scales, tensor_scale, *_ = *self.parts[key], None
        return mx_linear(x, codes, scales, self.fmt.name, tensor_scale, str(call.ty.dtype))

    def with_new_parameters(self, func: Any) -> Any:
        """Parts follow their matrix, which stays if it has another reader, as an embedding is."""
        old, read = weight_parameters(func), set(relax.analysis.free_vars(func.body))
        # The torch and ONNX importers leave the values in an attribute.
        known = dict(zip(old, func.attrs.get("params", []), strict=False))
        parameters, values = list(func.params)[: -len(old)], []
        transposed = dict(func.attrs.get(TRANSPOSED, {}))
        for weight in old:
            layouts = [layout for layout in (False, True) if (weight, layout) in self.parts]
            if weight in read or not layouts:
                parameters.append(weight)
                values += [known[weight]] if weight in known else []
            for is_transposed in layouts:
                parts = self.parts[weight, is_transposed]
                transposed |= {parts[0].name: weight.name} if is_transposed else {}
                parameters += parts
                values += self._quantized(known[weight], is_transposed) if weight in known else []
        attrs: dict[str, Any] = {TRANSPOSED: transposed} if transposed else {}
        attrs |= {"params": values} if known else {}
        changed = relax.Function(parameters, func.body, func.ret_ty, func.is_pure, func.attrs)
        return changed.with_attr(attrs)

    def _variables(self, name: str, n: int, k: int) -> list[Any]:
        types = weight_types(self.fmt, n, k)
        return [relax.Var(f"{name}_{part}", relax.TensorType(*one)) for part, one in types.items()]

    def _quantized(self, tensor: Any, is_transposed: bool) -> list[Any]:
        matrix = tensor.numpy().T if is_transposed else tensor.numpy()
        arrays = weight_arrays(matrix, self.fmt, self.scale_rule)
        return [tvm.runtime.tensor(array) for array in arrays]
