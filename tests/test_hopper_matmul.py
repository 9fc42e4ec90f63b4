"""The wgmma rule's kernels give exact results."""

import numpy as np
import pytest
from model_support import compiled
from mx_support import FORMATS
from random_workloads import Workload, function
from support import (
    DEVICES,
    SM90,
    cuda_source,
    mx_values,
    poisoned,
    random_decisions,
    run,
    seeds_on_devices,
    small_integers,
    target_of,
    with_decisions,
)
from tvm import te

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for


def sampled(func, target, random):
    (rule,) = (rule for rule in rules_for(func, target) if rule.name == "warpgroups")
    # Few samples are persistent with shared loads, so half the time one such is preferred.
    samples = [random_decisions(rule, random) for _ in range(random.choice([1, 30]))]
    return with_decisions(rule, max(samples, key=lambda decisions: decisions["multicast"]))


def extents(random, device, unit):
    """On a GPU, some are large enough that a persistent block takes several tiles."""
    most = random.choice([300, 3000]) if device == "gpu" else 300
    return [unit * int(random.integers(32 // unit, most // unit)) for _ in range(2)]


@seeds_on_devices(12, 24)
def test_dense_with_batch_transposes_and_epilogue(device, seed):
    random, target = np.random.default_rng(seed), target_of(device)
    dtype = ("float16", "bfloat16", "float32", "bfloat16", "int8", "uint8")[seed % 6]
    acc = "float32" if "float" in dtype else "int32"
    out = dtype if "float" in dtype and seed % 4 else acc
    (m, n), k, batch = (
        extents(random, device, 8),
        16 * int(random.integers(1, 40)),
        1 + seed % 5 // 4,
    )
    trans_a, trans_w, trans_c = (random.random(3) < 0.4) & ("16" in dtype)
    a = te.placeholder((batch, k, m) if trans_a else (batch, m, k), dtype)
    w = te.placeholder((batch, k, n) if trans_w else (batch, n, k), dtype)
    bias, r = te.placeholder((n,), acc), te.reduce_axis((0, k))

    def product(b, i, j):
        left, right = a[b, r, i] if trans_a else a[b, i, r], w[b, r, j] if trans_w else w[b, j, r]
        return te.sum(left.astype(acc) * right.astype(acc), r)

    sums = te.compute((batch, m, n), product)
    if trans_c:
        c = te.compute((batch, n, m), lambda b, j, i: (sums[b, i, j] + bias[j]).astype(out))
    else:
        c = te.compute((batch, m, n), lambda b, i, j: (sums[b, i, j] + bias[j]).astype(out))
    func = sampled(tn.allow_tf32(te.create_prim_func([a, w, bias, c])), target, random)

    arrays = [small_integers(random, tuple(map(int, x.shape)), str(x.dtype)) for x in (a, w, bias)]
    result = poisoned(tuple(map(int, c.shape)), out)
    run(func, target, device, *arrays, result)
    left, right, added = (x.astype(np.float32) for x in arrays)
    expected = (left.swapaxes(1, 2) if trans_a else left) @ (
        right if trans_w else right.swapaxes(1, 2)
    )
    np.testing.assert_array_equal(
        result.swapaxes(1, 2) if trans_c else result, (expected + added).astype(out)
    )


@seeds_on_devices(16, 32)
def test_mx_weights(device, seed):
    random, target = np.random.default_rng(seed), target_of(device)
    m, n = extents(random, device, 1 if seed % 4 == 0 else 8)
    n -= n % 4  # so that the scales end with a whole word
    k, out = 32 * int(random.choice([1, 3, 16, 17, 30])), "bfloat16" if seed % 3 else "float32"
    dtype, weight = ("bfloat16", "float16")[seed % 2], (*FORMATS, "mxfp4")[seed // 2 % 8]
    func = sampled(tn.matmul("m" if seed % 5 < 2 else m, n, k, dtype, weight, out), target, random)
    a, c = small_integers(random, (m, k), dtype), poisoned((m, n), out)
    block = 16 if weight == "nvfp4" else 32
    magnitudes = np.repeat(2.0 ** random.integers(-2, 3, (n, k // block)), block, 1)
    q = tn.mx.quantize(magnitudes * random.choice([0, 1, -1.5, 2, -3, 4, 6], (n, k)), weight)
    run(func, target, device, a, q.codes, q.scales, *[np.float32([1])] * (weight == "nvfp4"), c)
    expected = a.astype(float) @ mx_values(weight, q.codes, q.scales).T
    np.testing.assert_array_equal(c, expected.astype(out))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
def test_float8(device, seed):
    random, target = np.random.default_rng(seed), target_of(device)
    dtype, out = ("float8_e4m3fn", "float8_e5m2")[seed % 2], ("bfloat16", "float32")[seed // 2]
    (m, n), k = extents(random, device, 8), 16 * int(random.integers(1, 40))
    func = sampled(tn.matmul(m, n, k, dtype, out_dtype=out), target, random)
    a, w = (small_integers(random, (rows, k), dtype) for rows in (m, n))
    c = poisoned((m, n), out)
    run(func, target, device, a, w, c)
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ w.astype(np.float32).T).astype(out))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [8, 64])
def test_tf32_rounds_its_factors_to_nearest(device, rows):
    """Few rows take mma.sync, and many wgmma."""
    a = np.random.default_rng(0).normal(size=(rows, 64)).astype("float32")
    a = (a.view("uint32") | 1).view("float32")  # no ties
    c = poisoned((rows, 64), "float32")
    run(tn.matmul(rows, 64, 64, "tf32"), target_of(device), device, a, np.eye(64, dtype="f4"), c)
    np.testing.assert_array_equal(c.view("uint32"), a.view("uint32") + 0x1000 & 0xFFFFE000)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "weight"),
    [("bfloat16", "mxfp4"), ("float16", "mxfp4"), ("float16", "mxfp8_e5m2"), ("float16", "mxint8")],
)
def test_each_scale_midway_through_a_tile(device, dtype, weight):
    """Every 64 rows have one block with another scale, and A picks that block's elements."""
    random, target, tried = np.random.default_rng(0), target_of(device), np.arange(90, 144)
    tried = np.arange(256) if device == "gpu" else np.array([0, *tried, 250, 255])
    n, k, per_byte = 64 * len(tried), 192, 2 if weight == "mxfp4" else 1
    codes = random.integers(0, 0x7C, (n, k // per_byte), np.uint8) | np.uint8(0x80) * (per_byte < 2)
    scales = np.full((n, k // 32), 106 if weight == "mxfp8_e5m2" else 120, np.uint8)
    scales[64 * np.arange(len(tried)) + random.integers(0, 64, len(tried)), 3] = tried
    a, c = np.eye(32, k, 96, dtype), poisoned((32, n), "float32")
    a[:, 0] = np.arange(32) == 0  # the first row also has a sum from before that stage
    rule = rules_for(tn.matmul(32, n, k, dtype, weight, "float32"), target)[1]
    run(with_decisions(rule, rule.completed({"steps": 2})), target, device, a, codes, scales, c)
    w = mx_values(weight, codes, scales)
    is_finite = (abs(w) < 2.0**127).all(1)
    expected = a.astype(float) @ w[is_finite].T
    np.testing.assert_allclose(c[:, is_finite], expected, rtol=2**-22, atol=2.0**-126)
    assert np.isnan(c[:, np.isnan(w).any(1)]).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("multicast", "flip"), [(1, 0), (2, 0), (2, 1)])
def test_a_last_tile_of_any_height(device, multicast, flip):
    """Its box is shorter, so the rest of the tile holds what the tile before it left."""
    random, target, (n, k) = np.random.default_rng(0), target_of(device), (136, 192)
    rule = rules_for(tn.matmul("m", n, k, "float16"), target)[0]
    tiling = {"width": 64, "steps": 4, "multicast": multicast, "flip": flip}
    kernel = compiled(with_decisions(rule, rule.completed(tiling)), target, device)
    w = small_integers(random, (n, k), "float16")
    for m in range(1, 200) if device == "gpu" else (1, 17, 64, 65, 127, 137):
        a, c = small_integers(random, (m, k), "float16"), poisoned((m, n), "float16")
        kernel(a, w, c)
        np.testing.assert_array_equal(c, a.astype(float) @ w.astype(float).T, f"{m} rows")


def test_no_sum_of_junk_is_looked_up_in_a_table():
    """The emulator stops at a read outside the table, as a NaN for an index would make."""
    a, w, table = (te.placeholder(shape, "float16") for shape in ((40, 64), (72, 64), (65,)))
    r = te.reduce_axis((0, 64))
    sums = te.compute((40, 72), lambda i, j: te.sum(a[i, r].astype("float32") * w[j, r], r))
    c = te.compute((40, 72), lambda i, j: table[sums[i, j].astype("int32")])
    rule = rules_for(te.create_prim_func([a, w, table, c]), target_of("emulator"))[0]
    func = with_decisions(rule, rule.completed({"width": 64, "steps": 4}))
    inputs = (
        np.tri(40, 64, dtype="float16"),
        np.ones((72, 64), "float16"),
        -np.arange(65, dtype="f2"),
    )
    result = poisoned((40, 72), "float16")
    run(func, SM90, "emulator", *inputs, result)
    np.testing.assert_array_equal(result.T, np.tile(-np.arange(1, 41), (72, 1)))


def test_two_short_stages_of_scales_compile():
    """TVM's simplifier divided by zero on the index of their words."""
    work = Workload(500, 42, 128, "float16", "float16", "mxfp4", "", "experts", 3, "bias", False)
    func = function(work)
    rule = rules_for(func, target_of("emulator"))[0]
    kernel = with_decisions(rule, rule.completed({"warps_a": 2, "steps": 2}))
    assert "wgmma" in cuda_source(kernel, SM90)
