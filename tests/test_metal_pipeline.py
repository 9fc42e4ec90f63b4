"""Functions that no rule takes: bfloat16 and a bare "metal" target through TVM's own lowering."""

import numpy as np
import pytest
from metal_support import DTYPES, METAL, METAL_3_1, run
from mx_support import assert_same_bits
from rocm_support import rocm
from support import poisoned, small_integers
from tvm import s_tir, te

import tvm_numerics as tn


def vectorized(func):
    sch = s_tir.Schedule(func)
    block = sch.get_sblock("out")
    thread, vector = sch.split(sch.get_loops(block)[0], [None, 4])
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(vector)
    return sch.mod["main"]


@pytest.mark.parametrize("target", [METAL, METAL_3_1], ids=["2.3", "3.1"])
def test_vector_copy_of_bfloat16_keeps_every_element(target):
    x = te.placeholder((256,), "bfloat16")
    func = vectorized(te.create_prim_func([x, te.compute((256,), lambda i: x[i], "out")]))
    codes, found = np.arange(256, dtype="uint16") * 257, np.zeros(256, "bfloat16")
    assert "ushort4" in run(func, codes.view("bfloat16"), found, target=target)
    np.testing.assert_array_equal(found.view("uint16"), codes)


@pytest.mark.parametrize("schedule", [vectorized, lambda func: func], ids=["vectorized", "general"])
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_cast_to_bfloat16_rounds_to_even_and_keeps_nan(out_dtype, schedule):
    x = te.placeholder((8,), "float32")
    out = te.compute((8,), lambda i: x[i].astype("bfloat16").astype(out_dtype), "out")
    bits = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800001, 0xFF800000, 0]
    found = np.zeros(8, out_dtype)
    run(schedule(te.create_prim_func([x, out])), np.uint32(bits).view("float32"), found)
    expected = [1, 1 + 2**-6, 1 + 2**-7, np.inf, np.nan, np.nan, -np.inf, 0]
    np.testing.assert_array_equal(found.astype("float32"), expected)


@pytest.mark.parametrize("target", [METAL, rocm()], ids=["metal", "rocm"])
def test_float8_casts_in_a_users_schedule(target):
    every = np.arange(256, dtype="uint8").view("float8_e4m3fn")
    x = te.placeholder((256,), every.dtype.name)
    out = te.compute((256,), lambda i: (x[i].astype("float32") * 3).astype(x.dtype), "out")
    found = np.zeros_like(every)
    tn.emulate(vectorized(te.create_prim_func([x, out])), target)(every, found)
    assert_same_bits(found, (every.astype("float32") * 3).clip(-448, 448).astype(every.dtype))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8"])
def test_a_matmul_of_a_type_that_has_no_matrices(dtype):
    a, w = (small_integers(np.random.default_rng(0), (rows, 64), dtype) for rows in (20, 50))
    c = poisoned((20, 50), "float32")
    assert "simdgroup" not in run(tn.matmul(20, 50, 64, dtype, out_dtype="float32"), a, w, c)
    np.testing.assert_array_equal(c, a.astype(float) @ w.astype(float).T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_general_schedule_of_a_softmax(dtype):
    x, r, s = te.placeholder((5, 300), dtype), te.reduce_axis((0, 300)), te.reduce_axis((0, 300))
    peak = te.compute((5,), lambda i: te.max(x[i, r], r))
    powers = te.compute(x.shape, lambda i, j: te.exp((x[i, j] - peak[i]).astype("float32")))
    total = te.compute((5,), lambda i: te.sum(powers[i, s], s))
    out = te.compute(x.shape, lambda i, j: (powers[i, j] / total[i]).astype(dtype))
    values, found = (
        small_integers(np.random.default_rng(0), (5, 300), dtype),
        poisoned((5, 300), dtype),
    )
    run(te.create_prim_func([x, out]), values, found)
    expected = np.exp(values.astype("float64"))
    np.testing.assert_allclose(
        found.astype("float64"), expected / expected.sum(1, keepdims=True), rtol=2**-7
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bare_target_reduces_over_32_lanes(dtype):
    x, r = te.placeholder((4, 32), dtype), te.reduce_axis((0, 32))
    sch = s_tir.Schedule(
        te.create_prim_func([x, te.compute((4,), lambda i: te.sum(x[i, r], r), "s")])
    )
    row, column = sch.get_loops(sch.get_sblock("s"))
    sch.bind(row, "threadIdx.y")
    sch.bind(column, "threadIdx.x")
    values, found = small_integers(np.random.default_rng(1), (4, 32), dtype), poisoned(4, dtype)
    source = run(sch.mod["main"], values, found)
    np.testing.assert_array_equal(found.astype("float32"), values.astype("float32").sum(1))
    assert "simd_shuffle_down" in source
    assert "threadgroup_barrier" not in source


@pytest.mark.parametrize("schedule", [vectorized, lambda func: func], ids=["vectorized", "general"])
def test_chain_of_casts_rounds_at_each_and_stays_short(schedule):
    def chain(x, y):
        for _ in range(6):
            x = (x.astype("float32") * 1.25 + y.astype("float32")).astype("bfloat16")
        return x

    x, y = te.placeholder((64,), "bfloat16"), te.placeholder((64,), "bfloat16")
    func = te.create_prim_func([x, y, te.compute((64,), lambda i: chain(x[i], y[i]), "out")])
    a, b = np.random.default_rng(2).uniform(1, 2, (2, 64)).astype("bfloat16")
    found = poisoned(64, "bfloat16")
    assert len(run(schedule(func), a, b, found)) < 20_000
    np.testing.assert_array_equal(found, chain(a, b))


def test_a_sum_of_64_bit_integers_needs_no_shuffles():
    X, k = te.placeholder((3, 100), "int64"), te.reduce_axis((0, 100))
    func = te.create_prim_func([X, te.compute((3,), lambda i: te.sum(X[i, k], k))])
    x, y = np.arange(300).reshape(3, 100) << 33, np.zeros(3, "int64")
    tn.emulate(func, METAL)(x, y)
    np.testing.assert_array_equal(y, x.sum(axis=1))
