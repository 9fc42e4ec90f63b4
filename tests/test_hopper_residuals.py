"""An epilogue's inputs of the output's shape come by TMA, and only where that is safe."""

import re
from dataclasses import replace

import numpy as np
import pytest
from random_workloads import REPACKED, Workload, example, function
from support import (
    DEVICES,
    SM90,
    adding_in_place,
    cuda_source,
    machine_code,
    poisoned,
    random_decisions,
    run,
    seeds_on_devices,
    small_integers,
    target_of,
    with_decisions,
)
from tvm import te

from tvm_numerics.schedules.selection import rules_for, schedule


def persistent(func, target, random):
    """The function with random decisions, under which a slot has room for every warpgroup."""
    (rule,) = (rule for rule in rules_for(func, target) if rule.name == "warpgroups")
    while True:
        decisions = random_decisions(rule, random)
        kernel = rule.planned(decisions)
        if kernel.is_persistent and kernel.b.panel.bytes >= 8192 * decisions["warps_a"]:
            return with_decisions(rule, decisions)


def layer(m, n, inputs, finish):
    a, w = te.placeholder((m, 64), "float16"), te.placeholder((n, 64), "float16")
    r = te.reduce_axis((0, 64))
    sums = te.compute((m, n), lambda i, j: te.sum(a[i, r] * w[j, r], r))
    out = te.compute((m, n), lambda i, j: finish(sums[i, j], i, j))
    return te.create_prim_func([a, w, *inputs, out])


def mapped_inputs(func):
    return len(set(re.findall(r"residual_map\w*", schedule(func, SM90).script())))


@seeds_on_devices(8, 48)
def test_a_residual_on_any_tiling(device, seed):
    random, target = np.random.default_rng(seed), target_of(device)
    m, n = (8 * int(random.integers(20, 400 if device == "gpu" else 50)) for _ in range(2))
    work = Workload(m, n, 32 * int(random.integers(1, 12)), out_dtype="bfloat16")
    variants = (
        {"weight": "mxfp4", "is_dynamic": True},
        {"transposed": "C"},
        {"weight": REPACKED},
        {"stacked": "AW", "stack": 2, "transposed": "W"},
        {"weight": "mxfp4", "dtype": "float16", "out_dtype": "float16"},
        {"dtype": "float8_e4m3fn"},
        {"weight": "nvfp4", "transposed": "C"},
        {"is_dynamic": True},
    )
    work = replace(work, epilogue="residual", **variants[seed % len(variants)])
    func, (inputs, (expected,)) = persistent(function(work), target, random), example(work, random)
    assert mapped_inputs(func) == 1
    result = poisoned(expected.shape, work.out_dtype)
    run(func, target, device, *inputs, result)
    np.testing.assert_array_equal(result.astype("float32"), expected.astype("float32"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("width", "mapped"), [(64, 0), (128, 1), (256, 2)])
def test_inputs_that_do_not_fit_a_slot_are_read_by_threads(device, width, mapped):
    random, target, (m, n) = np.random.default_rng(0), target_of(device), (200, 328)
    x, y, z = inputs = [te.placeholder((m, n), t) for t in ("float16", "int16", "bfloat16")]

    def finish(total, i, j):
        return total * x[i, j] + y[i, j].astype("float16") - 2 * z[i, j].astype("float16")

    rule = rules_for(layer(m, n, inputs, finish), target)[0]
    func = with_decisions(rule, rule.completed({"warps_a": 2, "width": width, "steps": 4}))
    assert mapped_inputs(func) == mapped
    a, w = (small_integers(random, (rows, 64), "float16") for rows in (m, n))
    arrays, c = (
        [small_integers(random, (m, n), str(t.dtype)) for t in inputs],
        poisoned((m, n), "float16"),
    )
    run(func, target, device, a, w, *arrays, c)
    gate, added, taken = (one.astype(float) for one in arrays)
    np.testing.assert_array_equal(c, a.astype(float) @ w.T * gate + added - 2 * taken)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("flip", "split_k"), [(0, 1), (1, 1), (0, 2)])
def test_an_output_may_be_its_own_residual(device, flip, split_k):
    """At this width, a tile's last square overlaps one that is already written."""
    random, target, (m, n, k) = np.random.default_rng(0), target_of(device), (400, 456, 128)
    rule = rules_for(adding_in_place(m, n, k, transposed=True), target)[0]
    tiling = {"warps_a": 2, "width": 208, "steps": 4, "flip": flip, "split_k": split_k}
    func = with_decisions(rule, rule.completed(tiling))
    assert mapped_inputs(func) == (split_k == 1)
    a, w, c = (small_integers(random, shape, "float16") for shape in ((m, k), (n, k), (m, n)))
    expected = c + a.astype(float) @ w.astype(float).T
    run(func, target, device, a, w, c)
    np.testing.assert_array_equal(c, expected)


def test_tma_reads_neither_a_smaller_tensor_nor_an_index():
    short, whole = te.placeholder((2048, 8), "float16"), te.placeholder((2048, 4096), "int16")

    def padded(total, i, j):
        return total + te.if_then_else(j < 8, short[i, j], te.const(0, "float16"))

    def gathered(total, i, j):
        return total + short[i, whole[i, j].astype("int32") - 1]

    def added(total, i, j):
        return total + whole[i, j].astype("float16")

    counts = [
        mapped_inputs(layer(2048, 4096, [short, whole], f)) for f in (padded, gathered, added)
    ]
    assert counts == [0, 0, 1]


@pytest.mark.parametrize("weight", [None, REPACKED])
def test_a_large_tile_with_a_residual_has_no_narrow_loads_or_spills(weight, cuda_toolkit):
    work = Workload(2048, 4096, 4096, out_dtype="bfloat16", weight=weight, epilogue="residual")
    code = machine_code(cuda_source(function(work), SM90), "sm_90a")
    assert any(line.startswith("LDSM") for line in code)
    assert not [line for line in code if line.startswith(("LDG.E.U16", "STL", "LDL"))]
