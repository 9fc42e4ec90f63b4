"""`relax_pipeline="numerics"` on modules from relax.frontend.nn, torch and ONNX.

torch and onnx are imported where they are used, since most runs lack them.
"""

import math
import subprocess
import sys

import numpy as np
import pytest
import tvm
from math_support import accuracy
from model_support import (
    PIPELINES,
    PLACES,
    TARGETS,
    Mlp,
    compile_model,
    function_of,
    kernels_of,
    mlp_reference,
    mlp_weights,
)
from support import SM90, small_integers
from tvm import relax
from tvm.relax import op

import tvm_numerics as tn
from tvm_numerics.relax import QuantizeWeights, load_parameters, lower_to_functions

ON_HARDWARE = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def signs(random, shape):
    """With these weights, the values in a small MLP are integers that bfloat16 holds."""
    return random.integers(-1, 2, shape).astype("float32")


def assert_only_matmuls(mod, count):
    for target in TARGETS.values():
        kernels = kernels_of(tn.allow_tf32(mod), target)
        assert len(kernels) == count and all(one.tensorized for one in kernels.values()), kernels


@pytest.mark.parametrize("shape", [[64], [5, 64], [2, "length", 64], ["batch", "length", 64]])
def test_an_mlp_is_three_matmuls_and_nothing_else(shape):
    assert_only_matmuls(Mlp(64, 96).exported(shape, "bfloat16"), 3)


@pytest.mark.parametrize("place", PLACES)
def test_an_mlp_from_no_rows_up(place):
    random, mod = np.random.default_rng(0), Mlp(16, 16).exported([2, "length", 16], "bfloat16")
    weights = mlp_weights(random, 16, 16, signs)
    parameters = load_parameters(mod["forward"], weights, tvm.cpu())
    model = compile_model(mod, place, "forward")
    for length in (0, 1, 21):
        x = signs(random, (2, length, 16)).astype("bfloat16")
        np.testing.assert_array_equal(model(x, *parameters), mlp_reference(x, weights))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("multiply", [op.matmul, lambda *xs: op.einsum(xs, "ik,kj->ij")])
def test_16_bit_products_are_summed_in_float32(dtype, multiply):
    """In either type, a running sum of ones stops growing at 2048 or before."""
    mod = function_of(multiply, ((2, 4096), dtype), ((4096, 3), dtype))
    ones = np.ones((2, 4096), dtype), np.ones((4096, 3), dtype)
    assert (compile_model(mod, "cpu")(*ones) == 4096).all()
    unscheduled = tvm.compile(lower_to_functions(mod, "llvm"), "llvm")
    found = relax.VirtualMachine(unscheduled, tvm.cpu())["main"](*map(tvm.runtime.tensor, ones))
    assert (found.numpy() == 4096).all()


@pytest.mark.parametrize(
    ("left", "left_axes", "right", "right_axes"),
    [
        ((7,), None, (7,), None),
        ((7,), None, (2, 5, 7), (0, 2, 1)),
        ((7, 3), (1, 0), (7,), None),
        ((3, 2, 1, 7), (1, 2, 0, 3), (7, 5, 4), (-1, 0, 1)),
        ((3, 0), None, (0, 5), None),
    ],
)
def test_matmul_broadcasts_and_absorbs_transposes(left, left_axes, right, right_axes):
    def product(library, permute, a, b):
        a, b = (
            x if axes is None else permute(x, axes) for x, axes in ((a, left_axes), (b, right_axes))
        )
        return library.matmul(a, b)

    mod = function_of(
        lambda a, b: product(op, op.permute_dims, a, b), (left, "float16"), (right, "float16")
    )
    assert len(kernels_of(mod, "llvm")) == 1
    a, b = (small_integers(np.random.default_rng(0), shape, "float16") for shape in (left, right))
    np.testing.assert_array_equal(compile_model(mod, "cpu")(a, b), product(np, np.transpose, a, b))


def test_a_flattened_result_with_a_second_reader_is_computed_once():
    def build(x, w):
        builder = relax.BlockBuilder.current()
        flat = builder.emit(op.matmul(op.reshape(x, (6, 8)), w))
        return op.add(op.reshape(flat, (2, 3, 4)), op.sum(flat))

    mod = function_of(build, ((2, 3, 8), "float32"), ((8, 4), "float32"))
    assert sum(choice.tensorized for choice in kernels_of(mod, "llvm").values()) == 1
    x, w = (small_integers(np.random.default_rng(0), s, "float32") for s in ((2, 3, 8), (8, 4)))
    np.testing.assert_array_equal(compile_model(mod, "cpu")(x, w), x @ w + (x @ w).sum())


@pytest.mark.parametrize(
    ("place", "mask"),
    [
        ("cpu", None),
        ("cpu", "TopLeft"),
        ("cuda", "BottomRight"),
        ("metal", "BottomRight"),
        pytest.param("gpu", "BottomRight", marks=pytest.mark.gpu),
    ],
)
def test_attention_with_grouped_heads_and_a_bias(place, mask):
    shapes = (2, 3, 4, 16), (2, 7, 2, 16), (2, 7, 2, 24), (2, 4, 3, 7)
    mod = function_of(
        lambda *xs: op.nn.attention_bias(*xs, causal_mask=mask), *((s, "float16") for s in shapes)
    )
    assert sum(choice.tensorized for choice in kernels_of(mod, SM90).values()) == 2
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype("float16") for shape in shapes]
    q, k, v, bias = (array.astype(float) for array in arrays)
    scores = np.einsum("bihd,bjhd->bhij", q, k.repeat(2, 2)) / 4 + bias
    weights = np.exp(scores) * np.tri(3, 7, {None: 7, "TopLeft": 0, "BottomRight": 4}[mask])
    expected = np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1)[..., None], v.repeat(2, 2))
    np.testing.assert_allclose(compile_model(mod, place)(*arrays), expected, atol=4e-3)


@pytest.mark.parametrize("place", ON_HARDWARE)
def test_whole_powers_of_negative_numbers(place):
    exponents, x = (2, 3, -1, -5, 21), np.float32([-2, -0.5, 4])
    mod = function_of(
        lambda x: op.concat([op.power(x, relax.const(n, "float32")) for n in exponents]),
        ((3,), "float32"),
    )
    assert "pow(" not in lower_to_functions(mod, SM90).script()
    expected = np.concatenate([x.astype(float) ** n for n in exponents])
    np.testing.assert_allclose(compile_model(mod, place)(x), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("exp", np.exp),
        ("tanh", np.tanh),
        ("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x))),
        ("erf", np.vectorize(math.erf)),
    ],
)
def test_a_cpus_activations_need_no_library(name, oracle, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32)
    x = [*bits.view("float32"), *np.linspace(-110, 90, 50_000), 0, -0.0, np.inf, -np.inf, np.nan]
    mod = function_of(getattr(op, name), ((len(x),), dtype))
    assert f"T.{name}(" not in lower_to_functions(mod, "llvm").script()
    with np.errstate(all="ignore"):
        x = np.array(x).astype(dtype)
        exact = oracle(x.astype(float))
        errors = accuracy.ulp_errors(compile_model(mod, "cpu")(x), exact, dtype)
    assert errors.max() <= (3 if dtype == "float32" else 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("place", PLACES)
def test_silu_is_rounded_once(place, dtype):
    x = np.linspace(-14, 14, 2000).astype(dtype)
    found = compile_model(function_of(op.nn.silu, (x.shape, dtype)), place)(x)
    exact = x.astype(float) / (1 + np.exp(-x.astype(float)))
    assert accuracy.ulp_errors(found, exact, dtype).max() < 0.51


def test_float32_is_not_rounded_unless_allowed():
    mod = function_of(op.matmul, ((64, 64), "float32"), ((64, 64), "float32"))
    assert kernels_of(mod, SM90)["matmul"].rule.instruction.in_dtype == "float64"
    assert kernels_of(tn.allow_tf32(mod), SM90)["matmul"].rule.instruction.in_dtype == "tf32"


@pytest.mark.frontends
@pytest.mark.parametrize("decompose", [True, False])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_from_torch(decompose):
    import torch
    from tvm.relax.frontend.torch import from_exported_program

    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 32, bias=False)
    model = torch.nn.Sequential(*layers, torch.nn.Tanh()).requires_grad_(False)
    x, dynamic = torch.randn(2, 5, 64), ({1: torch.export.Dim("length")},)
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic)
    mod = from_exported_program(program, keep_params_as_input=True, run_ep_decomposition=decompose)
    assert_only_matmuls(mod, 2)
    mod = QuantizeWeights("mxfp8_e4m3")(mod)
    parameters = load_parameters(mod["main"], model.state_dict(), tvm.cpu())
    mod, attached = relax.frontend.detach_params(mod)
    for ours, theirs in zip(parameters, attached["main"], strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    for layer in layers[::2]:
        weight = tn.mx.quantize(layer.weight.numpy(), "mxfp8_e4m3").dequantize()
        layer.weight.copy_(torch.from_numpy(weight))
    found = compile_model(mod, "cpu")(x.numpy(), *parameters)
    np.testing.assert_allclose(found, model(x).numpy(), atol=1e-5)


@pytest.mark.frontends
def test_a_model_from_onnx():
    from onnx import TensorProto, helper, numpy_helper
    from tvm.relax.frontend.onnx import from_onnx

    random = np.random.default_rng(0)
    shapes = {"w1": (32, 64), "b1": (64,), "w2": (32, 64), "b2": (32,)}
    arrays = {name: signs(random, shape).astype("float16") for name, shape in shapes.items()}
    arrays |= {"flat": np.array([-1, 64]), "back": np.array([2, 5, 32])}
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["product"]),
        helper.make_node("Add", ["b1", "product"], ["biased"]),
        helper.make_node("Relu", ["biased"], ["hidden"]),
        helper.make_node("Reshape", ["hidden", "flat"], ["rows"]),
        helper.make_node("Gemm", ["rows", "w2", "b2"], ["sums"], transB=1),
        helper.make_node("Reshape", ["sums", "back"], ["shaped"]),
        helper.make_node("Add", ["shaped", "x"], ["y"]),
    ]
    ends = ([helper.make_tensor_value_info(n, TensorProto.FLOAT16, (2, 5, 32))] for n in "xy")
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    mod = from_onnx(helper.make_model(helper.make_graph(nodes, "mlp", *ends, constants)))
    x = small_integers(random, (2, 5, 32), "float16")
    hidden = np.maximum(x.astype(float) @ arrays["w1"] + arrays["b1"], 0)
    expected = hidden @ arrays["w2"].T + arrays["b2"] + x
    for version in (mod, QuantizeWeights("mxfp4")(mod)):  # which holds these weights exactly
        assert_only_matmuls(version, 2)
        np.testing.assert_array_equal(compile_model(version, "cpu")(x), expected)
    assert all("mxfp4" in str(choice) for choice in kernels_of(version, "llvm").values())


WITHOUT_THIS_PACKAGE = """
import sys
import numpy as np

sys.modules["tvm_numerics"] = None  # importing it now fails
import tvm

library, data, device = sys.argv[1], np.load(sys.argv[2]), tvm.device(sys.argv[3])
model = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), device)["forward"]
*inputs, expected = data.values()
found = model(*(tvm.runtime.tensor(array, device) for array in inputs))
np.testing.assert_array_equal(found.numpy(), expected)
"""


def quantized_mlp(device, dtype):
    """The executable, its weights and its parameters."""
    mod = QuantizeWeights("mxfp4")(Mlp(32, 32).exported(["rows", 32], dtype))
    weights = mlp_weights(np.random.default_rng(0), 32, 32, signs)
    executable = tvm.compile(mod, tvm.target.Target.from_device(device), **PIPELINES)
    return executable, weights, load_parameters(mod["forward"], weights, device)


@pytest.mark.parametrize("place", ON_HARDWARE)
def test_an_exported_library_needs_only_tvm(place, tmp_path):
    kind = "cuda" if place == "gpu" else "cpu"
    executable, weights, parameters = quantized_mlp(tvm.device(kind), "float16")
    library, data = tmp_path / "model.so", tmp_path / "data.npz"
    executable.export_library(str(library))
    x = signs(np.random.default_rng(1), (3, 32)).astype("float16")
    np.savez(data, x, *(tensor.numpy() for tensor in parameters), mlp_reference(x, weights))
    subprocess.run([sys.executable, "-c", WITHOUT_THIS_PACKAGE, library, data, kind], check=True)


@pytest.mark.frontends
@pytest.mark.parametrize("place", ON_HARDWARE)
def test_torch_tensors_go_in_and_come_out(place):
    """On a GPU the call is captured, which records only work on torch's current stream."""
    import torch

    kind = "cuda" if place == "gpu" else "cpu"
    executable, weights, parameters = quantized_mlp(tvm.device(kind), "bfloat16")
    model = relax.VirtualMachine(executable, tvm.device(kind))["forward"]
    values = signs(np.random.default_rng(1), (3, 32))
    x, given = torch.zeros(3, 32, dtype=torch.bfloat16, device=kind), torch.from_numpy(values)
    if place == "gpu":
        for _ in range(2):  # the VM keeps its last result, so its pool needs memory for two
            model(x, *parameters)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x, *parameters)
        x.copy_(given)
        graph.replay()
    else:
        y = model(x.copy_(given), *parameters)
    found = torch.from_dlpack(y).cpu().double().numpy()
    np.testing.assert_array_equal(found, mlp_reference(values.astype("bfloat16"), weights))
    assert isinstance(y, torch.Tensor)


def test_the_pipeline_is_known_before_the_package_is_imported():
    program = """
import sys, tvm
assert "tvm_numerics" not in sys.modules
tvm.relax.get_pipeline("numerics")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("target", ["llvm", SM90])
def test_leaving_out_the_tir_pipeline_is_an_error_that_names_it(target):
    mod = function_of(op.matmul, ((4, 8), "float16"), ((8, 4), "float16"))
    with pytest.raises(Exception, match='tir_pipeline="numerics"'):
        tvm.compile(mod, tvm.target.Target(target), relax_pipeline="numerics")


def test_lower_to_functions_takes_only_modules():
    with pytest.raises(TypeError, match="must be an IRModule, not PrimFunc"):
        lower_to_functions(tn.matmul(1, 8, 8), "llvm")
