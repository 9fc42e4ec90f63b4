"""Matmuls on llvm targets. Inputs are chosen so that every sum is exact."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest
import tvm
import tvm_ffi
from mx_support import (
    FORMATS,
    NATIVE,
    assert_same_bits,
    rounded,
    run_on_cpu,
    small_weights,
    tensor_scale,
)
from random_workloads import Workload, example, function, sum_dtype
from support import mx_values, poisoned, random_decisions, small_integers, with_decisions
from tvm import te

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for


def check(m, n, k, dtype, weight=None, out_dtype="float32", target=NATIVE, func=None):
    random = np.random.default_rng(0)
    a = small_integers(random, (m, k), dtype)
    if weight is None:
        w = small_integers(random, (n, k), dtype)
        stored = [w]
    else:
        *stored, w = small_weights(random, weight, (n, k))
        stored, w = stored + tensor_scale(weight, 0.25), w * (0.25 if weight == "nvfp4" else 1)
    func = tn.matmul(m, n, k, dtype, weight, out_dtype) if func is None else func
    assert tn.explain(func, target).tensorized
    found = poisoned((m, n), out_dtype)
    run_on_cpu(func, target, a, *stored, found)
    np.testing.assert_array_equal(found, rounded(a.astype(float) @ w.astype(float).T, out_dtype))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("m", "dtype"), [(3, "bfloat16"), (53, "float16")])
def test_every_format(format, m, dtype):
    check(m, 37, 1040 if format == "nvfp4" else 1056, dtype, format)


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "out_dtype", "target"),
    [
        (1, 1, 1, "float32", "float32", NATIVE),
        (1, 700, 301, "bfloat16", "bfloat16", NATIVE),
        (700, 2, 33, "float16", "float16", NATIVE),
        (131, 790, 259, "float32", "float32", NATIVE),
        (45, 50, 70, "float64", "float64", NATIVE),
        (45, 50, 70, "int8", "int32", NATIVE),
        (5, 50, 70, "uint8", "int32", NATIVE),
        (45, 50, 70, "float16", "float32", "llvm"),
    ],
)
def test_dense(m, n, k, dtype, out_dtype, target):
    check(m, n, k, dtype, None, out_dtype, target)


@pytest.mark.parametrize("m", [2, 45])
def test_a_bare_llvm_target(m):
    check(m, 37, 96, "float32", "mxfp4", target="llvm")


def test_a_bare_llvm_target_warns_if_it_costs_much():
    with pytest.warns(UserWarning, match="native_target"):
        tn.schedule(tn.matmul(1, 4096, 4096, weight="mxfp4"), "llvm")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(("vector_bytes", "shuffles"), [(64, 2), (16, 1)], ids=["wide", "neon"])
def test_the_widths_of_other_vector_units(format, vector_bytes, shuffles):
    """LLVM splits vectors that are wider than this CPU's."""
    (rule, *_) = rules_for(tn.matmul(2, 37, 96, "float32", format), tvm.target.Target(NATIVE))
    unit = rule.unit
    rule.unit = replace(
        unit,
        name=f"test{vector_bytes}",
        bytes=vector_bytes,
        byte_shuffles=unit.byte_shuffles[:shuffles],
        float_permute="",
    )
    random = np.random.default_rng(0)
    a, (codes, scales, w) = (
        small_integers(random, (2, 96), "f"),
        small_weights(random, format, (37, 96)),
    )
    found, kernel = poisoned((2, 37), "float32"), rule.kernel(rule.default())
    run_on_cpu(
        kernel.with_attr("tirx.is_scheduled", True),
        NATIVE,
        a,
        codes,
        scales,
        *tensor_scale(format),
        found,
    )
    np.testing.assert_array_equal(found, a @ w.T)


@pytest.mark.parametrize("seed", range(8))
def test_any_decisions_give_the_same_result(seed):
    random = np.random.default_rng(seed)
    weight = [None, "mxfp4"][seed // 2 % 2]
    m, n, k = random.integers(1, [10, 150][seed % 2]), random.integers(10, 300), 32 * 21
    k += 0 if weight else int(random.integers(32))
    func = tn.matmul(m, n, k, "float32", weight)
    rule = rules_for(func, tvm.target.Target(NATIVE))[-(seed % 2)]
    check(m, n, k, "float32", weight, func=with_decisions(rule, random_decisions(rule, random)))


@pytest.mark.parametrize("weight", [None, "mxfp4"])
def test_dynamic_rows(weight):
    random = np.random.default_rng(0)
    *stored, w = small_weights(random, "mxfp4", (37, 96))
    stored = [tvm.runtime.tensor(x) for x in (stored if weight else [w.astype("f")])]
    kernel = tvm.compile(tn.matmul("m", 37, 96, "float32", weight), NATIVE, tir_pipeline="numerics")
    for m in (0, 1, 2, 9, 41, 300):
        a, c = small_integers(random, (m, 96), "float32"), tvm.runtime.empty((m, 37), "float32")
        kernel(tvm.runtime.tensor(a), *stored, c)
        np.testing.assert_array_equal(c.numpy(), a @ w.T)


@pytest.mark.parametrize("m", [1, 45])
@pytest.mark.parametrize("spec", ["bmk,bkn->bmn", "bkm,bkn->bnm", "bkm,bnk->bmn"])
def test_transposes_batch_and_epilogue(spec, m):
    sizes, random = {"b": 3, "m": m, "n": 70, "k": 45}, np.random.default_rng(0)
    left, right, out = spec.replace("->", ",").split(",")
    a, b, bias = (small_integers(random, [sizes[x] for x in s], "f") for s in (left, right, "n"))
    inputs, k = [te.placeholder(x.shape) for x in (a, b, bias)], te.reduce_axis((0, sizes["k"]))

    def at(tensor, letters, indices):
        return tensor[tuple(dict(zip(out, indices, strict=True), k=k)[x] for x in letters)]

    shape = [sizes[x] for x in out]
    sums = te.compute(shape, lambda *i: te.sum(at(inputs[0], left, i) * at(inputs[1], right, i), k))
    c = te.compute(shape, lambda *i: te.max(sums[i] + at(inputs[2], "n", i), 0), "c")
    func, found = te.create_prim_func([*inputs, c]), poisoned(shape, "float32")
    assert tn.explain(func, NATIVE).tensorized
    run_on_cpu(func, NATIVE, a, b, bias, found)
    offsets = bias if out.endswith("n") else bias[:, None]
    np.testing.assert_array_equal(found, np.maximum(np.einsum(spec, a, b) + offsets, 0))


@pytest.mark.parametrize("seed", range(10))
def test_a_few_rows_times_weights_stored_along_n(seed):
    """The last tile overlaps its neighbour, and the last steps of K go one by one."""
    random = np.random.default_rng(seed)
    dtype = ("float32", "bfloat16", "float16", "int8", "float64")[seed % 5]
    m, n, k = map(int, random.integers([1, 17, 1], [6, (90, 700)[seed % 2], (40, 2500)[seed // 5]]))
    stacked = ("", "AW", "experts")[seed % 3]
    work = Workload(m, n, k, dtype, sum_dtype(dtype), None, "W", stacked, 3, "bias")
    (rule, _) = rules_for(function(work), tvm.target.Target(NATIVE))
    assert rule.name == "cpu_columns"
    inputs, (expected,) = example(work, random)
    found = poisoned(expected.shape, work.out_dtype)
    kernel = tvm.compile(
        with_decisions(rule, random_decisions(rule, random)), NATIVE, tir_pipeline="numerics"
    )
    tensors = [before_a_forbidden_page(x) for x in (*inputs, found)]
    kernel(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), expected)


@pytest.mark.parametrize("decoded", ["float16", "bfloat16"])
def test_weights_are_rounded_to_the_type_that_they_are_decoded_to(decoded):
    a, k = te.placeholder((1, 32)), te.reduce_axis((0, 32))
    codes, scales = te.placeholder((255, 32), "uint8"), te.placeholder((255, 1), "uint8")
    w = tn.mx.dequantize_tensor(codes, scales, "mxfp8_e4m3", decoded)
    c = te.compute((1, 255), lambda i, j: te.sum(a[i, k] * w[j, k].astype("float32"), k))
    stored = np.zeros((255, 32), np.uint8), np.arange(255, dtype=np.uint8)[:, None]
    stored[0][:, 0], found = 0x0F, poisoned((1, 255), "float32")
    run_on_cpu(
        te.create_prim_func([a, codes, scales, c]), NATIVE, np.ones((1, 32), "f"), *stored, found
    )
    expected = rounded(mx_values("mxfp8_e4m3", *stored)[:, 0], decoded)
    np.testing.assert_array_equal(found[0], expected.astype("f"))


# Inputs of a kind that broke other libraries


def ones(m, n, k):
    return np.ones((m, k), "f"), np.full((n, k // 2), 0x22, "B"), np.full((n, k // 32), 127, "B")


def product(a, codes, scales, out_dtype="float32"):
    (m, k), n = a.shape, len(codes)
    found = poisoned((m, n), out_dtype)
    run_on_cpu(
        tn.matmul(m, n, k, a.dtype.name, "mxfp4", out_dtype), NATIVE, a, codes, scales, found
    )
    return found


def test_known_codes():
    codes, scales = np.zeros((2, 16), np.uint8), np.array([[127], [0]], np.uint8)
    codes[0, :3], codes[1, 0] = (0x10, 0x98, 0x21), 0x01
    found = np.ones((2, 32), "bfloat16")
    run_on_cpu(tn.mx.dequantize_func(2, 32, "mxfp4"), NATIVE, codes, scales, found)
    assert_same_bits(found[0, :6], np.array([0, 0.5, -0.0, -0.5, 0.5, 1], "bfloat16"))
    assert found.view(np.uint16)[1, 0] == 0x0020


@pytest.mark.parametrize("m", [1, 45])
def test_the_extreme_scales(m):
    a, codes, scales = ones(m, 3, 32)
    scales[:, 0] = 134, 255, 0
    expected = np.tile(np.array([32 * 128, np.nan, 32 * 2.0**-127], "f"), (m, 1))
    assert_same_bits(product(a, codes, scales), expected)


@pytest.mark.parametrize("k", [32, 96, 544])
def test_ones(k):
    assert (product(*ones(1, 5, k)) == k).all()


def test_no_float16_accumulator():
    _, codes, scales = ones(1, 1, 64)
    assert product(np.full((1, 64), 256, np.float16), codes | 0x77, scales) == 98304


def before_a_forbidden_page(array):
    """A tensor that the CPU cannot read one byte past."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    placed = memory[size - array.nbytes : size]
    placed[...] = array.ravel().view(np.uint8)
    # numpy cannot hand over bfloat16, so the bytes go and are then given their type.
    return tvm_ffi.from_dlpack(placed.view(f"u{array.itemsize}"))._create_view(
        array.shape, array.dtype.name
    )


@pytest.mark.parametrize("m", [1, 45])
def test_nothing_past_the_buffers_is_touched(m):
    kernel = tvm.compile(
        tn.matmul(m, 32, 2880, "float32", "mxfp4"), NATIVE, tir_pipeline="numerics"
    )
    tensors = [before_a_forbidden_page(x) for x in (*ones(m, 32, 2880), np.zeros((m, 32), "f"))]
    kernel(*tensors)
    assert (tensors[-1].numpy() == 2880).all()


def test_no_32_bit_index_wraps():
    m, n = 65537, 32768
    func, c = tn.matmul(m, n, 32, "float32", "mxfp4", "int8"), tvm.runtime.empty((m, n), "int8")
    tvm.compile(func, NATIVE, tir_pipeline="numerics")(*map(tvm.runtime.tensor, ones(m, n, 32)), c)
    assert (np.from_dlpack(c)[[0, -1]] == 32).all()
