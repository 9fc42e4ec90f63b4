"""The Metal rules: their defaults, and samples of their tuning space."""

import re

import numpy as np
import pytest
import tvm
from metal_support import DTYPES, METAL, METAL_3_1, product, run
from support import mx_values, poisoned, random_decisions, small_integers, with_decisions
from tvm import te, tirx

import tvm_numerics as tn
from tvm_numerics.descriptions.formats import FORMATS
from tvm_numerics.expressions.mx_decode import decode
from tvm_numerics.schedules.selection import rules_for

INSTRUCTIONS = {"many_rows": "simdgroup_multiply_accumulate", "few_rows": "simd_sum"}


def wide(array):
    return array.astype("float64")


def mx_arrays(random, format, n, k):
    """Codes and scales whose products with small integers add up exactly in float32."""
    fmt = FORMATS[format]
    codes = random.integers(0, 256, (n, k // fmt.codes_per_byte), "uint8")
    if format.startswith("mxfp8"):
        codes = codes & 0x87 | 0x38
    lowest = 0x30 if format == "nvfp4" else 126
    return codes, random.integers(lowest, lowest + 3, (n, k // fmt.block_size), "uint8")


def check_mx(func, format, x, codes, scales):
    found = poisoned((len(x), len(codes)), "float32")
    tensor_scale = [np.float32([0.25])] if format == "nvfp4" else []
    source = run(func, x, codes, scales, *tensor_scale, found)
    expected = wide(x) @ mx_values(format, codes, scales).T * (0.25 if tensor_scale else 1)
    np.testing.assert_array_equal(found, expected)
    return source


@pytest.mark.parametrize("seed", range(60))
def test_sample_of_the_tuning_space(seed):
    random = np.random.default_rng(seed)
    dtype, target = DTYPES[seed % 3], METAL_3_1 if seed % 12 == 1 else METAL
    has_few_rows = seed % 4 == 3
    # Half of the extents are multiples of 4, and so are copied as vectors.
    m, n, k = (int(x + -x % random.choice([1, 4])) for x in random.integers(9, [80, 80, 100]))
    trans_a, trans_b, trans_c = (bool(flag) for flag in random.integers(0, 2, 3))
    if has_few_rows:
        m, k, trans_b = int(random.integers(1, 9)), k * int(random.choice([1, 7])), True
    out_dtype = "float32" if seed % 2 else dtype
    func = product(m, n, k, dtype, "float32", trans_a, trans_b, trans_c, out_dtype)
    rule = rules_for(func, target)[0]
    assert rule.name == ("few_rows" if has_few_rows else "many_rows")
    decisions = random_decisions(rule, random)
    func = with_decisions(rule, decisions)
    assert tn.explain(func, target).decisions == decisions

    a, b = small_integers(random, (m, k), dtype), small_integers(random, (k, n), dtype)
    c = poisoned((n, m) if trans_c else (m, n), out_dtype)
    stored = [np.ascontiguousarray(x.T if t else x) for x, t in ((a, trans_a), (b, trans_b))]
    assert INSTRUCTIONS[rule.name] in run(func, *stored, c, target=target)
    expected = (wide(a) @ wide(b)).astype(out_dtype)
    np.testing.assert_array_equal(wide(c.T if trans_c else c), wide(expected))


@pytest.mark.parametrize("target", [METAL, METAL_3_1, "apple/m2-gpu"], ids=["bare", "3.1", "tag"])
def test_distinct_bfloat16_values_are_exact(target):
    a = np.eye(32, 16, dtype="float32") + np.eye(32, 16, -16, dtype="float32") * 2
    w = (np.arange(64 * 16, dtype="uint16") + 0x3C00).view("bfloat16").reshape(64, 16)
    c = poisoned((32, 64), "bfloat16")
    source = run(tn.matmul(32, 64, 16, "bfloat16"), a.astype("bfloat16"), w, c, target=target)
    np.testing.assert_array_equal(wide(c), a @ wide(w).T)
    assert "simdgroup_multiply_accumulate" in source
    assert ("bfloat" in source) == (target is METAL_3_1)


@pytest.mark.parametrize("m", [4, 12])
def test_sums_are_float32(m):
    a, w = np.full((m, 64), 256, "float16"), np.full((16, 64), 6, "float16")
    c = poisoned((m, 16), "float32")
    run(tn.matmul(m, 16, 64, "float16", out_dtype="float32"), a, w, c)
    np.testing.assert_array_equal(c, 98304)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (40, 1, 33), (9, 9, 1), (4, 768, 2048)])
def test_default_on_extreme_shapes(m, n, k):
    random, func = np.random.default_rng(0), tn.matmul(m, n, k, "float16", out_dtype="float32")
    a, w = (small_integers(random, (rows, k), "float16") for rows in (m, n))
    c = poisoned((m, n), "float32")
    assert tn.explain(func, METAL).tensorized
    run(func, a, w, c)
    np.testing.assert_array_equal(c, wide(a) @ wide(w).T)


@pytest.mark.parametrize("m", [3, 21])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_batch_with_split_axes_and_fused_epilogue(dtype, m):
    a, b = te.placeholder((3, m, 5, 8), dtype, "A"), te.placeholder((3, 19, 5, 8), dtype, "B")
    bias, r, s = (
        te.placeholder((19,), dtype, "bias"),
        te.reduce_axis((0, 5)),
        te.reduce_axis((0, 8)),
    )
    sums = te.compute(
        (3, m, 19),
        lambda h, i, j: te.sum(
            a[h, i, r, s].astype("float32") * b[h, j, r, s].astype("float32"), [r, s]
        ),
    )
    out = te.compute(
        sums.shape,
        lambda h, i, j: te.max(sums[h, i, j] + bias[j].astype("float32"), 0).astype(dtype),
    )
    random = np.random.default_rng(1)
    x, w, offsets = (small_integers(random, tuple(map(int, t.shape)), dtype) for t in (a, b, bias))
    found = poisoned((3, m, 19), dtype)
    source = run(te.create_prim_func([a, b, bias, out]), x, w, offsets, found)
    expected = np.maximum(np.einsum("hirs,hjrs->hij", wide(x), wide(w)) + wide(offsets), 0)
    np.testing.assert_array_equal(wide(found), wide(expected.astype(dtype)))
    assert source.count("kernel void") == 1
    assert INSTRUCTIONS["few_rows" if m == 3 else "many_rows"] in source


@pytest.mark.parametrize("m", [0, 1, 8, 9, 70])
def test_dynamic_rows_reach_both_kernels(m):
    random = np.random.default_rng(m)
    x = small_integers(random, (m, 96), "bfloat16")
    func = tn.matmul("m", 21, 96, "bfloat16", "mxfp4", "float32")
    source = check_mx(func, "mxfp4", x, *mx_arrays(random, "mxfp4", 21, 96))
    assert all(instruction in source for instruction in INSTRUCTIONS.values())


def test_float8_output_is_rounded_to_nearest():
    random, c = np.random.default_rng(5), poisoned((20, 24), "float8_e4m3fn")
    a, w = (small_integers(random, (rows, 32), "float16") for rows in (20, 24))
    run(tn.matmul(20, 24, 32, "float16", out_dtype="float8_e4m3fn"), a, w, c)
    np.testing.assert_array_equal(wide(c), wide((wide(a) @ wide(w).T).astype(c.dtype)))


def test_every_extent_dynamic():
    m, n, k = (tirx.Var(name, "int64") for name in "mnk")
    random, c = np.random.default_rng(2), poisoned((13, 35), "float32")
    a, b = small_integers(random, (13, 41), "float16"), small_integers(random, (41, 35), "float16")
    assert INSTRUCTIONS["many_rows"] in run(product(m, n, k, "float16", "float32"), a, b, c)
    np.testing.assert_array_equal(c, wide(a) @ wide(b))


def test_indices_past_32_bits_are_wide():
    func = tn.matmul(65537, 32768, 32, "float16")
    source = tvm.compile(func, METAL, tir_pipeline="numerics").mod.imports[0].inspect_source()
    stores = re.findall(r"C_ptr\[.*", source)
    assert stores
    assert all(re.search(r"\(long\)\d{5,}", store) for store in stores)


@pytest.mark.parametrize("m", [3, 19])
@pytest.mark.parametrize(("seed", "format"), list(enumerate(FORMATS)))
def test_mx_weights(seed, format, m):
    random, dtype = np.random.default_rng([seed, m]), DTYPES[(seed + m) % 3]
    k = 544 if m == 3 else 96
    rule = rules_for(tn.matmul(m, 37, k, dtype, format, "float32"), METAL)[0]
    func = with_decisions(rule, random_decisions(rule, random))
    x = small_integers(random, (m, k), dtype)
    source = check_mx(func, format, x, *mx_arrays(random, format, 37, k))
    assert "uint word" in source


@pytest.mark.parametrize("m", [2, 10])
def test_float16_activations_meet_extreme_scales_exactly(m):
    # A GPU may flush the subnormal weights of the two lowest scales before the matrices see them.
    scales = np.arange(0 if m == 2 else 2, 256, dtype="uint8")[:, None]
    codes = np.full((len(scales), 16), 0x21, "uint8")
    x = np.zeros((m, 32), "float16")
    x[:, 0], x[:, 1] = 4, 1 + np.arange(m) % 2 * 0.25
    scales[-2] = 253  # at 254 the sum would overflow
    check_mx(
        tn.matmul(m, len(scales), 32, "float16", "mxfp4", "float32"), "mxfp4", x, codes, scales
    )


@pytest.mark.parametrize("m", [2, 10])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_that_the_function_rounds_are_rounded(dtype, m):
    fmt, r = FORMATS["mxfp8_e4m3"], te.reduce_axis((0, 32))
    a = te.placeholder((m, 32), dtype, "A")
    codes, scales = te.placeholder((12, 32), "uint8"), te.placeholder((12, 1), "uint8")
    w = te.compute((12, 32), lambda j, k: decode(fmt, codes[j, k], k, scales[j, k // 32], dtype))
    c = te.compute(
        (m, 12), lambda i, j: te.sum(a[i, r].astype("float32") * w[j, r].astype("float32"), r)
    )
    func, found = te.create_prim_func([a, codes, scales, c]), poisoned((m, 12), "float32")
    packed = np.full((12, 32), 0x3F, "uint8"), np.arange(100, 112, dtype="uint8")[:, None]
    assert "uint word" in run(func, np.ones((m, 32), dtype), *packed, found)
    expected = wide(mx_values("mxfp8_e4m3", *packed).astype(dtype)).sum(1)
    np.testing.assert_array_equal(found, np.tile(expected, (m, 1)))


def test_codes_stored_down_the_columns_are_decoded_one_by_one():
    fmt, r = FORMATS["mxfp4"], te.reduce_axis((0, 64))
    a = te.placeholder((11, 64), "float32", "A")
    codes, scales = te.placeholder((32, 13), "uint8"), te.placeholder((2, 13), "uint8")
    c = te.compute(
        (11, 13),
        lambda i, j: te.sum(a[i, r] * decode(fmt, codes[r // 2, j], r, scales[r // 32, j]), r),
    )
    random, found = np.random.default_rng(3), poisoned((11, 13), "float32")
    x, packed = small_integers(random, (11, 64), "float32"), mx_arrays(random, "mxfp4", 13, 64)
    stored = [np.ascontiguousarray(array.T) for array in packed]
    source = run(te.create_prim_func([a, codes, scales, c]), x, *stored, found)
    np.testing.assert_array_equal(found, x @ mx_values("mxfp4", *packed).T)
    assert INSTRUCTIONS["many_rows"] in source


def test_default_keeps_within_a_small_target():
    limits = {"max_threads_per_block": 32, "max_shared_memory_per_block": 4096}
    random, c = np.random.default_rng(4), poisoned((70, 70), "float32")
    a, w = (small_integers(random, (70, 40), "float32") for _ in range(2))
    target = tvm.target.Target({"kind": "metal", **limits})
    source = run(tn.matmul(70, 70, 40, "float32"), a, w, c, target=target)
    np.testing.assert_array_equal(c, a @ w.T)
    assert (
        0 < sum(4 * int(n) for n in re.findall(r"threadgroup float \w+\[(\d+)\]", source)) <= 4096
    )


@pytest.mark.parametrize(
    ("dtype", "target", "reason"),
    [
        ("int8", "metal", "not int8"),
        ("float16", {"kind": "metal", "thread_warp_size": 64}, "thread_warp_size=64"),
    ],
)
def test_refusal_is_explained(dtype, target, reason):
    assert reason in tn.explain(tn.matmul(64, 64, 64, dtype), target).reason


def test_repacked_weights_give_short_source():
    """With its repeats, their decode comes to megabytes, which take TVM many seconds."""
    random = np.random.default_rng(0)
    q = tn.mx.MxTensor("mxfp4", *mx_arrays(random, "mxfp4", 21, 288))
    x = small_integers(random, (3, 288), "bfloat16")
    func = tn.matmul("m", 21, 288, weight="mxfp4_repacked_v1", out_dtype="float32")
    found = poisoned((len(x), 21), "float32")
    source = run(func, x, *tn.mx.repack(q).arrays, found)
    np.testing.assert_array_equal(found, wide(x) @ mx_values("mxfp4", *q.arrays).T)
    assert "simd_sum" in source
    assert len(source) < 400_000
