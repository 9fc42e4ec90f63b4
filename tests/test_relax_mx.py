"""MX weights in Relax models: the operator, the layer, the pass and the loader."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import tvm
from model_support import (
    TARGETS,
    Mlp,
    compile_model,
    function_of,
    kernels_of,
    mlp_reference,
    mlp_weights,
)
from mx_support import FORMATS, small_weights, tensor_scale
from safetensors.numpy import save_file
from support import small_integers
from test_mx_load import write_gguf
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend import nn

import tvm_numerics as tn
from tvm_numerics.relax import MxLinear, QuantizeWeights, load_parameters, mx_linear

CPU = tvm.cpu()


def normal(random, shape):
    return random.standard_normal(shape, "float32")


def dequantized(weights, format="mxfp4"):
    return {
        name: tn.mx.quantize(value, format).dequantize() if value.ndim == 2 else value
        for name, value in weights.items()
    }


def names_of(func):
    return [parameter.name for parameter in func.params]


def arrays_of(func, source):
    return [tensor.numpy().tolist() for tensor in load_parameters(func, source, CPU)]


@pytest.fixture(scope="module")
def quantized_mlp():
    return QuantizeWeights("mxfp4")(Mlp(32, 64).exported([3, 32], "float32"))["forward"]


@pytest.mark.parametrize(
    ("format", "place"),
    [(format, "cpu") for format in FORMATS]
    + [("nvfp4", "cuda"), ("mxfp4", "metal"), pytest.param("nvfp4", "gpu", marks=pytest.mark.gpu)],
)
def test_the_operator(format, place):
    random = np.random.default_rng(0)
    x, (*parts, w) = (
        small_integers(random, (2, 3, 64), "bfloat16"),
        small_weights(random, format, (24, 64)),
    )
    arrays = [x, *parts, *tensor_scale(format, 0.5)]
    mod = function_of(
        lambda x, codes, scales, *rest: mx_linear(
            x, codes, scales, format, *rest, out_dtype="float32"
        ),
        *((array.shape, str(array.dtype)) for array in arrays),
    )
    for target in TARGETS.values():
        assert f"{format}>" in str(kernels_of(mod, target)["mx_linear"])
    expected = x.astype(float) @ w.T * (0.5 if format == "nvfp4" else 1)
    np.testing.assert_array_equal(compile_model(mod, place)(*arrays), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": ((8, 64), "uint8")}, r"mxfp4 codes of type .*\(8, 32\)"),
        ({"scales": ((8, 2), "float32")}, "mxfp4 scales of type .*uint8"),
        ({"x": ((3, 48), "float16")}, "k=48 must be a multiple of 32"),
        ({"x": ((3, 64), "int8")}, "dtype of mx_linear's x"),
        ({"x": ((), "float16")}, "last extent is constant"),
        ({"format": "nvfp4"}, "nvfp4 takes a tensor_scale"),
        ({"format": "fp4"}, "format='fp4'"),
    ],
)
def test_the_operator_names_what_is_wrong(changes, message):
    types = {"x": ((3, 64), "float16"), "codes": ((8, 32), "uint8"), "scales": ((8, 2), "uint8")}
    *types, format = (types | {"format": "mxfp4"} | changes).values()
    tensors = [relax.Var("tensor", relax.TensorType(*one)) for one in types]
    with pytest.raises(ValueError, match=message):
        relax.BlockBuilder().normalize(mx_linear(*tensors, format))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("by_pass", [False, True])
def test_the_layer_and_the_pass_quantise_float_weights(format, by_pass):
    random, linear = np.random.default_rng(0), partial(MxLinear, format=format)
    mod = Mlp(32, 64, nn.Linear if by_pass else linear).exported([3, 32], "float32")
    mod = QuantizeWeights(format)(mod) if by_pass else mod
    assert [format in str(choice) for choice in kernels_of(mod, "llvm").values()] == [True] * 3
    weights, x = mlp_weights(random, 32, 64, normal), normal(random, (3, 32))
    found = compile_model(mod, "cpu", "forward")(x, *load_parameters(mod["forward"], weights, CPU))
    np.testing.assert_allclose(found, mlp_reference(x, dequantized(weights, format)), atol=1e-3)


def test_a_matrix_that_is_read_in_three_ways():
    def build(x, w):
        return op.add(op.add(op.matmul(x, w), op.linear(x, w)), w)

    mod = function_of(build, ((32, 32), "float32"), ((32, 32), "float32"))
    mod["main"] = mod["main"].with_attr("num_input", 1)
    mod = QuantizeWeights("mxfp4")(mod)
    x, w = normal(np.random.default_rng(0), (2, 32, 32))
    found = compile_model(mod, "cpu")(x, *load_parameters(mod["main"], {"x1": w}, CPU))
    both = dequantized({"rows": w, "columns": w.T})
    np.testing.assert_allclose(found, x @ both["columns"].T + x @ both["rows"].T + w, atol=1e-4)


def test_where_and_the_block_size_pick_the_layers():
    mod = Mlp(32, 48).exported([3, 32], "float16")
    mod = QuantizeWeights("mxfp4", where=lambda name, shape: "up" not in name)(mod)
    assert [name for name in names_of(mod["forward"]) if "codes" in name] == ["gate.weight_codes"]


def test_a_pass_that_finds_no_weights_says_so():
    with pytest.raises(ValueError, match="no matmul has weights to quantise"):
        QuantizeWeights()(function_of(op.matmul, ((4, 32), "float16"), ((32, 4), "float16")))


@pytest.mark.parametrize("layout", ["bfloat16", "compressed-tensors", "MLX", "GGUF"])
def test_checkpoints(quantized_mlp, layout, tmp_path):
    random, stored = np.random.default_rng(0), {}
    weights = mlp_weights(random, 32, 64, lambda r, shape: small_integers(r, shape, "float32"))
    for name, value in weights.items():
        if value.ndim == 1 or layout == "bfloat16":
            stored[name] = value.astype("float16" if layout == "GGUF" else "bfloat16")
        elif layout == "GGUF":
            stored[name] = gguf.quantize(value, gguf.GGMLQuantizationType.MXFP4)
        else:
            codes, scales = tn.mx.quantize(value, "mxfp4").arrays
            if layout == "MLX":
                stored |= {name: codes.view("uint32"), name.replace("weight", "scales"): scales}
            else:
                stored |= {f"{name}_packed": codes, f"{name}_scale": scales}
    if layout == "GGUF":
        write_gguf(tmp_path / "model.gguf", stored)
    else:
        save_file(stored, tmp_path / "model.safetensors")
    assert set(tn.mx.Checkpoint(tmp_path)) == set(weights)
    assert arrays_of(quantized_mlp, tmp_path) == arrays_of(quantized_mlp, weights)
    plain = Mlp(32, 64).exported([3, 32], "float32")["forward"]
    assert arrays_of(plain, tmp_path) == arrays_of(plain, weights)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"up.weight": None}, KeyError, "no tensor for parameter 'up.weight'"),
        ({"up.weight": np.ones((32, 64))}, ValueError, r"'up.weight' gives it uint8\[32, 32\]"),
        ({"up.weight": np.ones((64, 16), "uint8")}, TypeError, "an MxTensor or hold floats"),
        ({"up.weight": tn.mx.quantize(np.ones((64, 32)), "mxint8")}, ValueError, "takes mxfp4"),
        ({"gate.bias": np.ones(64, "int32")}, ValueError, r"'gate.bias' gives it int32\[64\]"),
        ({"gate.bias": None, "gate/bias": 0, "gate_bias": 0}, KeyError, "could be any of"),
    ],
)
def test_the_loader_names_what_is_wrong(quantized_mlp, changes, error, message):
    weights = mlp_weights(np.random.default_rng(0), 32, 64, normal) | changes
    with pytest.raises(error, match=message):
        load_parameters(quantized_mlp, {k: v for k, v in weights.items() if v is not None}, CPU)


@pytest.mark.frontends
def test_the_language_model_answers_and_matches_transformers(monkeypatch):
    # Setups with a mirror ask for years here, which overflows the poll of httpcore2 2.19.
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")
    example = Path(__file__).parent.parent / "examples/language_model.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert "Paris" in output and "Largest difference from transformers" in output


@pytest.mark.parametrize("place", ["cpu", "cuda", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_model_with_repacked_weights(place):
    random, format = np.random.default_rng(0), "mxfp4_repacked_v1"
    mod = QuantizeWeights(format)(Mlp(32, 32).exported([3, 32], "bfloat16"))
    assert all(f"{format}>" in str(one) for one in kernels_of(mod, TARGETS["cuda"]).values())
    weights = mlp_weights(random, 32, 32, lambda random, s: random.integers(-1, 2, s).astype("f"))
    x, source = random.integers(-1, 2, (3, 32)).astype("bfloat16"), dict(weights)
    first, second, *_ = (name for name, value in weights.items() if value.ndim == 2)
    source[first] = tn.mx.quantize(weights[first], "mxfp4")
    source[second] = tn.mx.repack(tn.mx.quantize(weights[second], "mxfp4"))
    found = compile_model(mod, place, "forward")(x, *load_parameters(mod["forward"], source, CPU))
    np.testing.assert_array_equal(found, mlp_reference(x, weights))
