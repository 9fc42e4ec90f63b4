"""Whole functions, scheduled by TVM's own rules, and the checks of their arguments."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te, tirx
from tvm.s_tir import dlight
from tvm.script import tirx as T

from tvm_numerics.emulator import EmulationError, emulate

TARGET = tvm.target.Target(
    {
        "kind": "cuda",
        "arch": "sm_89",
        "max_threads_per_block": 1024,
        "max_shared_memory_per_block": 49152,
    }
)
NARROW_FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def with_dlight(*tensors):
    rules = dlight.gpu.Matmul(), dlight.gpu.GeneralReduction(), dlight.gpu.Fallback()
    with TARGET:
        mod = tvm.IRModule({"main": te.create_prim_func(tensors)})
        return emulate(dlight.ApplyDefaultSchedule(*rules)(mod), TARGET, "default")


def elementwise(function, x, out_dtype=None, lanes=1):
    """Run a function of one element over x, in vectors of `lanes`."""
    X = te.placeholder(x.shape, str(x.dtype))
    schedule = tvm.s_tir.Schedule(
        te.create_prim_func([X, te.compute(x.shape, lambda i: function(X[i]), "Y")])
    )
    (loop,) = schedule.get_loops(schedule.get_sblock("Y"))
    blocks, threads, vector = schedule.split(loop, [None, 32, lanes])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")
    schedule.vectorize(vector)
    y = np.zeros(x.shape, out_dtype or x.dtype)
    emulate(schedule.mod, TARGET, "default")(x, y)
    return y


def small_integers(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def test_matmul_of_a_ragged_shape():
    A, W, k = te.placeholder((37, 50)), te.placeholder((70, 50)), te.reduce_axis((0, 50))
    C = te.compute((37, 70), lambda i, j: te.sum(A[i, k] * W[j, k], axis=k))
    a, w, c = small_integers(37, 50), small_integers(70, 50), np.zeros((37, 70), np.float32)
    with_dlight(A, W, C)(a, w, c)
    np.testing.assert_array_equal(c, a @ w.T)


def test_softmax_of_a_dynamic_shape():
    X, k = te.placeholder((te.var("n", "int64"), 300), "float16"), te.reduce_axis((0, 300))
    total = te.compute(X.shape[:1], lambda i: te.sum(te.exp(X[i, k].astype("float32")), axis=k))
    Y = te.compute(X.shape, lambda i, j: te.exp(X[i, j].astype("float32")) / total[i])
    softmax = with_dlight(X, Y)
    for rows in (1, 5):
        x, y = small_integers(rows, 300, dtype="float16"), np.zeros((rows, 300), np.float32)
        softmax(x, y)
        powers = np.exp(x.astype(np.float64))
        np.testing.assert_allclose(y, powers / powers.sum(axis=1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("threads", [8, 20, 32, 48, 128])
def test_reduction_across_threads(threads, dtype):
    """Whole warps reduce by shuffles, and other counts through volatile shared memory."""
    X, k = te.placeholder((3, threads), dtype), te.reduce_axis((0, threads))
    Y = te.compute((3,), lambda i: te.sum(X[i, k], axis=k), "Y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([X, Y]))
    rows, columns = schedule.get_loops(schedule.get_sblock("Y"))
    schedule.bind(rows, "blockIdx.x")
    schedule.bind(columns, "threadIdx.x")
    x, y = small_integers(3, threads, dtype=dtype), np.zeros(3, dtype)
    emulate(schedule.mod, TARGET, "default")(x, y)
    np.testing.assert_array_equal(y, x.sum(axis=1))


@pytest.mark.parametrize("target", [TARGET, "metal"], ids=["cuda", "metal"])
def test_reductions_across_warps_in_a_loop(target):
    """One lane stores each sum, while the others of its warp go on to the next shuffles."""
    X, k = te.placeholder((3, 64)), te.reduce_axis((0, 64))
    Y = te.compute((3,), lambda i: te.sum(X[i, k], axis=k), "Y")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([X, Y]))
    rows, columns = schedule.get_loops(schedule.get_sblock("Y"))
    schedule.bind(schedule.split(rows, [1, None])[0], "blockIdx.x")
    schedule.bind(columns, "threadIdx.x")
    x, y = small_integers(3, 64), np.zeros(3, np.float32)
    emulate(schedule.mod, target)(x, y)
    np.testing.assert_array_equal(y, x.sum(axis=1))


@pytest.mark.parametrize("lanes", [1, 2, 4])
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_conversions(dtype, lanes):
    size = np.dtype(dtype).itemsize
    codes = np.arange(1 << 8 * size).astype(f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = codes.astype(np.float32)
    widened = elementwise(lambda x: x.astype("float32"), codes, "float32", lanes)
    np.testing.assert_array_equal(widened, values)

    values = np.sort(values[np.isfinite(values)]).astype(np.float64)
    ties = (values[1:] + values[:-1]) / 2
    x = np.resize(np.concatenate([ties, ties * 1.00001, ties * 0.99999]), 3 * codes.size)
    x = x.astype(np.float32)
    narrowed = elementwise(lambda x: x.astype(dtype), x, dtype, lanes)
    np.testing.assert_array_equal(narrowed.view(f"u{size}"), x.astype(dtype).view(f"u{size}"))


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_only_float8_saturates(dtype):
    y = elementwise(lambda x: x.astype(dtype), np.full(32, -3.4e38, np.float32), dtype)
    expected = ml_dtypes.finfo(dtype).min if "float8" in dtype else -np.inf
    np.testing.assert_array_equal(y.astype(np.float32), float(expected))


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [("float16", 1), ("float16", 8), ("bfloat16", 2), ("bfloat16", 4), ("float32", 8), ("int8", 4)],
)
def test_arithmetic_rounds_after_each_operation(dtype, lanes):
    x = np.random.default_rng(0).normal(0, 3, 256).astype(dtype)
    y = elementwise(lambda x: tirx.max(x * x - x, x + x), x, lanes=lanes)
    np.testing.assert_array_equal(y, np.maximum(x * x - x, x + x))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float64", 1e-12), ("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 5e-2)],
)
def test_math_functions(dtype, tolerance):
    names = ["exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "abs"]
    x = np.linspace(0.5, 1.5, 32).astype(dtype)
    y = elementwise(lambda x: sum(getattr(tirx, name)(x) for name in names) * tirx.rsqrt(x), x)
    x = x.astype(np.float64)
    expected = sum(getattr(np, name)(x) for name in names) / np.sqrt(x)
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=tolerance)


@pytest.mark.parametrize(("dtype", "flushes"), [("float32", True), ("float64", False)])
def test_subnormals_flush_as_under_fast_math(dtype, flushes):
    x = np.full(32, np.finfo(dtype).smallest_normal / 4, dtype)
    np.testing.assert_array_equal(elementwise(lambda x: x + x, x), 0 if flushes else x + x)


@pytest.fixture(scope="module")
def scale_and_reverse():
    @T.prim_func(s_tir=True)
    def func(x: T.handle, scale: T.float32, offset: T.int64, y: T.handle):
        n = T.int32()
        X, Y = T.match_buffer(x, (n,), "float32"), T.match_buffer(y, (n,), "float32")
        scaled = T.sblock_alloc_buffer((n,), "float32")
        for i in T.thread_binding(n, "blockIdx.x"):
            scaled[i] = X[i] * scale + T.Cast("float32", offset >> T.int64(40))
        for i in T.thread_binding(n, "threadIdx.x"):
            Y[i] = scaled[n - 1 - i]

    return emulate(func, TARGET, "default")


def test_two_launches_share_a_temporary(scale_and_reverse):
    x, y = small_integers(9), np.zeros(9, np.float32)
    scale_and_reverse(x, np.float32(0.1), -3 << 40, y)
    np.testing.assert_array_equal(y, x[::-1] * np.float32(0.1) - 3)


def test_one_array_may_be_input_and_output(scale_and_reverse):
    x = np.arange(4, dtype=np.float32)
    scale_and_reverse(x, 2, 0, x)
    np.testing.assert_array_equal(x, [6, 4, 2, 0])


def test_a_launch_that_the_driver_would_refuse(scale_and_reverse):
    x = np.ones(1025, np.float32)
    with pytest.raises(EmulationError, match="1025 threads in a block, but sm_89 allows 1024"):
        scale_and_reverse(x, 2, 0, x)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        (lambda x, y: (x, y), TypeError, "expected 4 arguments"),
        (lambda x, y: (x.astype("float64"), 1, 0, y), TypeError, "X must have dtype float32"),
        (lambda x, y: (list(x), 1, 0, y), TypeError, "X must be a numpy array"),
        (lambda x, y: (x, y, 0, y), TypeError, "scale must be a number"),
        (lambda x, y: (x, 1, 0.5, y), TypeError, "argument #2"),
        (lambda x, y: (x, 1, 0, y[:5]), ValueError, r"Y\.shape\[0\]"),
        (lambda x, y: (x.reshape(2, 4), 1, 0, y), ValueError, r"X\.ndim"),
        (lambda x, y: (x[::2], 1, 0, y[:4]), ValueError, "X must be contiguous"),
        (lambda x, y: (x[:5], 1, 0, x[3:]), ValueError, "X and Y overlap"),
        (lambda x, y: (x, 1, 0, read_only(y)), ValueError, "Y is written"),
    ],
)
def test_bad_arguments(scale_and_reverse, arguments, error, pattern):
    with pytest.raises(error, match=pattern):
        scale_and_reverse(*arguments(np.ones(8, np.float32), np.zeros(8, np.float32)))


def test_int4_is_passed_packed():
    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((2, 16), "int4"), Y: T.Buffer((16,), "int4")):
        for t in T.thread_binding(2, "threadIdx.x"):
            for i in T.vectorized(8):
                Y[t * 8 + i] = X[1, t * 8 + i]

    second_row = emulate(func, TARGET, "default")
    x, y = np.arange(16, dtype=np.uint8).reshape(2, 8), np.zeros(8, np.uint8)
    second_row(x, y)
    np.testing.assert_array_equal(y, x[1])
    with pytest.raises(TypeError, match="two elements to a byte"):
        second_row(np.zeros((2, 16), ml_dtypes.int4), y)


@pytest.mark.parametrize("target", ["llvm", {"kind": "cuda", "arch": "sm_70"}])
def test_a_target_that_is_not_emulated(target):
    X = te.placeholder((1,))
    with pytest.raises(ValueError, match="accepted"):
        emulate(te.create_prim_func([X, te.compute((1,), lambda i: X[i])]), target, "default")


def test_a_bad_timeout():
    with pytest.raises(ValueError, match="timeout=0"):
        emulate(None, TARGET, timeout=0)


def test_a_function_that_is_not_emulated_is_named():
    with pytest.raises(EmulationError, match=r"(?s)cyl_bessel_i0f.*\n  \d+: Y_ptr\["):
        elementwise(
            lambda x: tirx.call_pure_extern("float32", "cyl_bessel_i0f", x), small_integers(32)
        )


def test_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EmulationError, match=r"needs a C\+\+ compiler"):
        elementwise(lambda x: x, small_integers(32))
