"""Compiles functions and Relax models once, for the CPU, a GPU or the emulator."""

from functools import partial
from itertools import count

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import SM90
from tvm import relax, tirx
from tvm.relax.frontend import nn

import tvm_numerics as tn
from tvm_numerics.relax import lower_to_functions

PIPELINES = {"relax_pipeline": "numerics", "tir_pipeline": "numerics"}
# Parametrize "place" with this.
PLACES = ["cpu", "cuda", "metal", pytest.param("gpu", marks=pytest.mark.gpu)]
TARGETS = {"cpu": tn.native_target(), "cuda": SM90, "metal": "metal"}
_numbers = count()


class Mlp(nn.Module):
    def __init__(self, width, inner, linear=nn.Linear):
        self.gate, self.down = linear(width, inner), linear(inner, width)
        self.up = linear(width, inner, bias=False)

    def forward(self, x):
        return x + self.down(nn.relu(self.gate(x)) * self.up(x))

    def exported(self, shape, dtype):
        self.to(dtype)
        return self.export_tvm({"forward": {"x": nn.spec.Tensor(shape, dtype)}})[0]


def mlp_weights(random, width, inner, values):
    shapes = {"gate.weight": (inner, width), "up.weight": (inner, width), "gate.bias": (inner,)}
    shapes |= {"down.weight": (width, inner), "down.bias": (width,)}
    return {name: values(random, shape) for name, shape in shapes.items()}


def mlp_reference(x, weights):
    """`Mlp` in float64."""

    def linear(name, value):
        product = value @ weights[f"{name}.weight"].astype(float).T
        return product + weights.get(f"{name}.bias", 0)

    wide = x.astype(float)
    hidden = np.maximum(linear("gate", wide), 0) * linear("up", wide)
    return wide + linear("down", hidden)


def function_of(build, *types):
    """A module whose main function returns `build(*parameters)`, for (shape, dtype) pairs."""
    parameters = [relax.Var(f"x{i}", relax.TensorType(*one)) for i, one in enumerate(types)]
    builder = relax.BlockBuilder()
    with builder.function("main", parameters):
        with builder.dataflow():
            result = builder.emit_output(build(*parameters))
        builder.emit_func_output(result)
    return builder.get()


def kernels_of(mod, target):
    """The choice for each function that the model launches; reshapes become views."""
    lowered = relax.transform.RewriteDataflowReshape()(lower_to_functions(mod, target))
    return {
        name.name_hint: tn.explain(func, target)
        for name, func in relax.transform.DeadCodeElimination()(lowered).functions_items()
        if isinstance(func, tirx.PrimFunc)
    }


def compiled(func, target, device):
    """A function of numpy arrays that writes the last one."""
    if device == "emulator":
        return tn.emulate(func, target)
    executable = tvm.compile(func, target, tir_pipeline="numerics")

    def call(*arrays):
        place = tvm.cuda() if device == "gpu" else tvm.cpu()
        tensors = [tvm.runtime.tensor(array, place) for array in arrays]
        executable(*tensors)
        arrays[-1][...] = tensors[-1].numpy()

    return call


def compile_model(mod, place, name="main"):
    """A function from numpy arrays or tensors to the first result, as float64."""
    device = tvm.cuda() if place == "gpu" else tvm.cpu()
    target = tvm.target.Target.from_device(device) if place == "gpu" else TARGETS[place]
    if place in ("cuda", "metal"):
        executable = _with_emulated_kernels(mod, tvm.target.Target(target))
    else:
        executable = tvm.compile(mod, target, **PIPELINES)
    function = relax.VirtualMachine(executable, device)[name]

    def call(*values):
        arrays = (x.numpy() if isinstance(x, tvm.runtime.Tensor) else x for x in values)
        result = function(*(tvm.runtime.tensor(array, device) for array in arrays))
        return (result if hasattr(result, "numpy") else result[0]).numpy().astype(float)

    return call


def _with_emulated_kernels(mod, target):
    with target:
        mod = relax.get_pipeline("numerics")(mod)
    for name, func in mod.functions_items():
        if (
            isinstance(func, tirx.PrimFunc)
            and func.params
            and "tirx.is_host_func" not in func.attrs
        ):
            symbol = f"tests.emulated_{next(_numbers)}"
            tvm_ffi.register_global_func(symbol, partial(_emulate, func, target, []))
            mod[name] = relax.ExternFunc(symbol)
    return tvm.compile(mod, "llvm", relax_pipeline=None, tir_pipeline="numerics")


def _emulate(func, target, cache, *values):
    if not cache:  # functions that the model never calls cost nothing
        cache.append(tn.emulate(func, target))
    arrays = [x.numpy() if isinstance(x, tvm.runtime.Tensor) else x for x in values]
    cache[0](*arrays)
    for value, array in zip(values, arrays, strict=True):
        if isinstance(value, tvm.runtime.Tensor):
            value.copyfrom(array)
