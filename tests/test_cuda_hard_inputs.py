"""Inputs of a kind that broke other libraries, through the CUDA rules."""

from contextlib import nullcontext

import numpy as np
import pytest
import tvm
from support import (
    DEVICES,
    SM80,
    SM90,
    mx_values,
    poisoned,
    run,
    small_integers,
    target_of,
    with_decisions,
)
from tvm import te, topi

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for

ONES, UNIT_SCALE = 0x22, 127


def multiply(device, a, codes, scales, out_dtype="float32"):
    (m, k), n, target = a.shape, len(codes), target_of(device, SM80)
    func, c = tn.matmul(m, n, k, str(a.dtype), "mxfp4", out_dtype), poisoned((m, n), out_dtype)
    assert tn.explain(func, target).tensorized
    run(func, target, device, a, codes, scales, c)
    return c


def ones(m, n, k, dtype="bfloat16"):
    codes, scales = np.full((n, k // 2), ONES, "uint8"), np.full((n, k // 32), UNIT_SCALE, "uint8")
    return np.ones((m, k), dtype), codes, scales


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_signs_nibble_order_and_extreme_scales(device, dtype):
    rows = [  # the first code byte, the scale byte, and the first two weights
        (0x10, 127, 0, 0.5),
        (0x98, 127, 0, -0.5),
        (0x21, 127, 0.5, 1),
        (0x01, 0, 2.0**-128, 0),  # bfloat16 0x0020
        (0x02, 134, 128, 0),
        (0x02, 143, 65536, 0),  # past float16, and zero times it is still zero
        (0x02, 255, np.nan, np.nan),
    ]
    codes = np.array([[row[0]] + [0] * 15 for row in rows], "uint8")
    scales = np.array([[row[1]] for row in rows], "uint8")
    a = (1024 * np.eye(2, 32)).astype(dtype)  # keeps the sums clear of float32's subnormals
    c = multiply(device, a, codes, scales, "bfloat16")
    np.testing.assert_array_equal(c.T.astype(float) / 1024, [row[2:] for row in rows])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("m", "k"), [(1, 32), (70, 96), (3, 544), (1, 2880), (40, 2880)])
def test_k_that_fills_no_tile(device, m, k):
    """The emulator also reports any read past the scales."""
    np.testing.assert_array_equal(multiply(device, *ones(m, 17, k)), k)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("weight", "k"), [("mxfp4", 1344), ("mxfp6_e3m2", 1024)])
def test_a_large_scale_in_any_k_tile_of_a_few_rows(device, weight, k):
    """Each block meets one, in another place. 42 scales to a row are copied as skewed words."""
    random, target, blocks = np.random.default_rng(0), target_of(device), k // 32
    q = tn.mx.quantize(small_integers(random, (16 * blocks, k), "float32") / 4, weight)
    q.scales[16 * np.arange(blocks) + random.integers(0, 16, blocks), np.arange(blocks)] = 133
    (rule, *_) = rules_for(tn.matmul(3, 16 * blocks, k, "bfloat16", weight, "float32"), target)
    decisions = rule.completed({"warps_k": 2, "steps": 2, "stages": 3})
    a, c = small_integers(random, (3, k), "bfloat16"), poisoned((3, 16 * blocks), "float32")
    run(with_decisions(rule, decisions), target, device, a, q.codes, q.scales, c)
    np.testing.assert_array_equal(c, a.astype(float) @ mx_values(weight, q.codes, q.scales).T)


@pytest.mark.gpu
def test_nan_scales_right_after_the_buffer():
    a, codes, scales = ones(1, 17, 2880)
    longer = tvm.runtime.tensor(np.append(scales, np.full(4096, 0xFF, "uint8")), tvm.cuda())
    a, codes, c = (
        tvm.runtime.tensor(x, tvm.cuda()) for x in (a, codes, poisoned((1, 17), "float32"))
    )
    func = tn.matmul(1, 17, 2880, weight="mxfp4", out_dtype="float32")
    compiled = tvm.compile(func, target_of("gpu"), tir_pipeline="numerics")
    compiled(a, codes, longer._create_view(scales.shape), c)
    np.testing.assert_array_equal(c.numpy(), 2880)


@pytest.mark.parametrize("device", DEVICES)
def test_float16_is_not_summed_in_float16(device):
    a, codes, scales = ones(1, 8, 64, "float16")
    np.testing.assert_array_equal(multiply(device, a * 256, codes | 0x77, scales), 98304)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scale_rule", "expected"), [("ocp", 448), ("round_up", 480)])
def test_an_mxfp8_block_whose_maximum_is_clipped(device, scale_rule, expected):
    weight = tn.mx.quantize(
        480 * np.eye(1, 32, dtype="float32"), "mxfp8_e4m3", scale_rule=scale_rule
    )
    func, c = tn.matmul(1, 1, 32, weight="mxfp8_e4m3"), poisoned((1, 1), "bfloat16")
    a = np.ones((1, 32), "bfloat16")
    run(func, target_of(device, SM80), device, a, weight.codes, weight.scales, c)
    assert c.item() == expected


@pytest.mark.gpu
def test_an_output_past_two_to_the_31_elements():
    m, n = 65537, 32768
    inputs = [tvm.runtime.tensor(array, tvm.cuda()) for array in ones(m, n, 32)]
    c = tvm.runtime.empty((m, n), "bfloat16", tvm.cuda())
    func = tn.matmul(m, n, 32, weight="mxfp4")
    tvm.compile(func, target_of("gpu"), tir_pipeline="numerics")(*inputs, c)
    for row in (0, m - 2, m - 1):
        found = c._create_view((n,), relative_byte_offset=2 * row * n).numpy()
        np.testing.assert_array_equal(found.astype(float), 32)


@pytest.mark.parametrize("device", DEVICES)
def test_four_rows_of_float16(device, tmp_path):
    func, target = tn.matmul(4, 768, 2048, "float16", out_dtype="float32"), target_of(device, SM80)
    random = np.random.default_rng(0)
    a, w = (small_integers(random, (rows, 2048), "float16") for rows in (4, 768))
    c = poisoned((4, 768), "float32")
    assert tn.explain(func, target).tensorized
    with tn.tune(func, target, 3, tmp_path) if device == "gpu" else nullcontext():
        assert (tn.explain(func, target).source == "your records") == (device == "gpu")
        run(func, target, device, a, w, c)
    np.testing.assert_array_equal(c, a.astype(float) @ w.astype(float).T)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_of_three(device):
    a, w = (te.placeholder((3, 64, 64), "float16") for _ in "aw")
    func, target = te.create_prim_func([a, w, topi.nn.batch_matmul(a, w)]), target_of(device, SM80)
    assert tn.explain(func, target).tensorized
    c = poisoned((3, 64, 64), "float16")
    run(func, target, device, np.ones_like(c), np.ones_like(c), c)
    np.testing.assert_array_equal(c, 64)


@pytest.mark.parametrize("rows", [1, 128])
def test_a_misaligned_argument_is_refused_before_any_launch(rows, monkeypatch):
    """As from a view such as torch's `w.flatten()[1:]`."""
    shifted = property(lambda buffer: buffer.contents.ctypes.data + 2 * (buffer.name == "W"))
    monkeypatch.setattr("tvm_numerics.emulator.memory.Allocation.address", shifted)
    arrays = [np.ones(shape, "float16") for shape in ((rows, 64), (64, 64), (rows, 64))]
    with pytest.raises(ValueError, match="argument W must start at a multiple of 16 bytes"):
        tn.emulate(tn.matmul(rows, 64, 64, "float16"), SM90)(*arrays)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (8, 0, 32), (8, 8, 0)])
def test_an_empty_axis(device, m, n, k):
    a, w, c = np.ones((m, k), "float16"), np.ones((n, k), "float16"), poisoned((m, n), "float16")
    run(tn.matmul(m, n, k, "float16"), target_of(device), device, a, w, c)
    np.testing.assert_array_equal(c, np.zeros((m, n)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("n", [33, 34])
def test_no_copy_reads_past_the_last_scale(device, m, n):
    """Rows of 90 scales are copied as the words around them, and 33 rows end within a word."""
    random, k = np.random.default_rng(0), 2880
    a, w = (small_integers(random, (rows, k), "bfloat16") for rows in (m, n))
    q, c = tn.mx.quantize(w, "mxfp4"), poisoned((m, n), "float32")
    func = tn.matmul(m, n, k, weight="mxfp4", out_dtype="float32")
    run(func, target_of(device), device, a, *q.arrays, c)
    np.testing.assert_array_equal(c, a.astype(float) @ w.astype(float).T)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(("m", "transposed"), [(3, False), (17, True), (75, True), (41, False)])
def test_rows_of_odd_length_come_by_cp_async(device, dtype, m, transposed):
    """As the chunks around them. The last of those passes the buffer's end."""
    random, (n, k), order = np.random.default_rng(0), (101, 203), -1 if transposed else 1
    a, w = (te.placeholder((rows, k)[::order], dtype) for rows in (m, n))
    r, acc = te.reduce_axis((0, k)), "int32" if dtype == "int8" else "float32"

    def total(i, j):
        return te.sum(a[(i, r)[::order]].astype(acc) * w[(j, r)[::order]].astype(acc), r)

    func, target = te.create_prim_func([a, w, te.compute((m, n), total)]), target_of(device)
    choice = tn.explain(func, target)
    assert all(panel.is_asynchronous for panel in choice.rule.planned(choice.decisions).panels)
    a, w = (small_integers(random, (rows, k), dtype) for rows in (m, n))
    c = poisoned((m, n), acc)
    run(func, target, device, *(x.T.copy() if transposed else x for x in (a, w)), c)
    np.testing.assert_array_equal(c, a.astype(float) @ w.astype(float).T)
