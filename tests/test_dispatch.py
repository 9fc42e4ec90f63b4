"""A dynamic number of rows: one compiled function, and the right kernel for each call."""

import re

import numpy as np
import pytest
from model_support import compiled
from support import DEVICES, SM80, SM90, cuda_source, mx_values, poisoned, small_integers, target_of
from tvm import te, tirx, topi

import tvm_numerics as tn
from tvm_numerics.emulator.device import Device

NATIVE = tn.native_target()
ENDS_OF_RANGES = [0, 1, 2, 3, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257]


def linear(outer, n, k, transposed=False):
    """x[*outer, k] @ w[n, k].T, with x stored K first if it is transposed."""
    x = te.placeholder((k, *outer) if transposed else (*outer, k), "float16")
    w, r = te.placeholder((n, k), "float16"), te.reduce_axis((0, k))

    def total(*at):
        element = x(r, *at[:-1]) if transposed else x(*at[:-1], r)
        return te.sum(element.astype("float32") * w[at[-1], r].astype("float32"), r)

    return te.create_prim_func([x, w, te.compute((*outer, n), total)])


def bounds_of(func, target):
    return [bound for bound, _ in tn.explain(func, target).bounded]


@pytest.mark.parametrize(
    ("device", "target"),
    [
        ("cpu", NATIVE),
        ("emulator", "metal"),
        ("emulator", SM90),
        pytest.param("gpu", None, marks=pytest.mark.gpu),
    ],
)
def test_both_ends_of_every_range(device, target):
    random, n, k = np.random.default_rng(0), 264, 128
    func = tn.matmul("m", n, k, "bfloat16", "mxfp4", "bfloat16")
    kernel = compiled(func, target_of(device, target), device)
    w = tn.mx.quantize(small_integers(random, (n, k), "float32"), "mxfp4")
    for m in ENDS_OF_RANGES:
        x, y = small_integers(random, (m, k), "bfloat16"), poisoned((m, n), "bfloat16")
        kernel(x, w.codes, w.scales, y)
        expected = (x.astype(float) @ mx_values("mxfp4", w.codes, w.scales).T).astype(y.dtype)
        np.testing.assert_array_equal(y.astype(float), expected.astype(float), f"{m} rows")


def test_each_range_launches_one_kernel_of_its_own(monkeypatch):
    launched = []
    monkeypatch.setattr(Device, "launch", lambda self, name, *values: launched.append(name))
    func = tn.matmul("m", 24, 64, "float16")
    assert bounds_of(func, SM80) == [1, 8, 16]
    kernel = tn.emulate(func, SM80)
    for m in (0, 1, 2, 8, 9, 16, 17, 1000):
        kernel(*(np.zeros(shape, "float16") for shape in ((m, 64), (24, 64), (m, 24))))
    assert [launched.index(name) for name in launched] == [0, 1, 1, 3, 3, 5, 5]


@pytest.mark.parametrize("target", [SM90, "metal", NATIVE])
@pytest.mark.parametrize("weight", [None, "mxfp4"])
def test_a_range_gets_the_choice_of_its_static_problem(target, weight):
    bounded = tn.explain(tn.matmul("m", 4096, 14336, weight=weight), target).bounded
    assert bounded[0][0] == 1 and "few_rows" in bounded[1][1].rule.name
    for bound, choice in bounded:
        static = tn.explain(tn.matmul(bound, 4096, 14336, weight=weight), target)
        assert (choice.source, choice.rule.name) == (static.source, static.rule.name)
        assert choice.decisions == static.decisions


def test_a_range_keeps_the_swizzles_of_its_static_kernel():
    def swizzles(source):
        return sorted(re.findall(r"\^", source))

    kernels = cuda_source(tn.matmul("m", 24, 4096, "float16"), SM80).split("__global__")
    static = cuda_source(tn.matmul(16, 24, 4096, "float16"), SM80)
    assert swizzles(static) and swizzles(static) in map(swizzles, kernels)


@pytest.mark.parametrize(("device", "target"), [("cpu", NATIVE), ("emulator", SM80)])
def test_two_dynamic_extents_count_as_one(device, target):
    random = np.random.default_rng(0)
    func = linear((tirx.Var("batch", "int64"), tirx.Var("length", "int64")), 12, 40)
    kernel, w = compiled(func, target, device), small_integers(random, (12, 40), "float16")
    for outer in ((0, 3), (3, 0), (1, 1), (2, 1), (2, 4), (3, 3), (5, 7)):
        x, y = small_integers(random, (*outer, 40), "float16"), poisoned((*outer, 12), "float32")
        kernel(x, w, y)
        np.testing.assert_array_equal(y, x.astype(float) @ w.astype(float).T, f"{outer}")


@pytest.mark.parametrize(("device", "target"), [("cpu", NATIVE), ("emulator", SM80)])
def test_ranges_that_cannot_occur_are_left_out(device, target):
    random = np.random.default_rng(0)
    func = linear((tirx.Var("m", "int64"), 16), 20, 24, transposed=True)
    assert all(bound >= 16 for bound in bounds_of(func, target))
    kernel, w = compiled(func, target, device), small_integers(random, (20, 24), "float16")
    for m in (1, 2):
        x, y = small_integers(random, (24, m, 16), "float16"), poisoned((m, 16, 20), "float32")
        kernel(x, w, y)
        np.testing.assert_array_equal(y, np.einsum("kij,nk->ijn", x.astype(float), w.astype(float)))


@pytest.mark.parametrize("device", DEVICES)
def test_the_general_schedule_launches_nothing_for_no_rows(device):
    x = te.placeholder((tirx.Var("m", "int64"), 64), "float32")
    kernel = compiled(te.create_prim_func([x, topi.nn.softmax(x)]), target_of(device), device)
    for m in (0, 3):
        y = poisoned((m, 64), "float32")
        kernel(np.ones((m, 64), "float32"), y)
        np.testing.assert_allclose(y, np.full((m, 64), 1 / 64), rtol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_both_ends_of_an_alternatives_ranges(device):
    random, target, (n, k) = np.random.default_rng(0), target_of(device), (4096, 256)
    func = tn.matmul("m", n, k, "bfloat16")
    choice = tn.explain(func, target)
    alternatives = choice.alternatives
    assert alternatives and f"rows 257 to {alternatives[0].ranges[0][1]}" in str(choice)
    kernel, w = compiled(func, target, device), small_integers(random, (n, k), "bfloat16")
    ranges = [one for other in alternatives for one in other.ranges]
    ends = sorted(
        {m for low, high in ranges for m in (low - 1, low, high or low, (high or low) + 1)}
    )
    for m in ends if device == "gpu" else ends[1:2]:
        x, y = small_integers(random, (m, k), "bfloat16"), poisoned((m, n), "bfloat16")
        kernel(x, w, y)
        expected = (x.astype("float32") @ w.astype("float32").T).astype(y.dtype)
        assert (y == expected).all(), f"{m} rows"


def test_each_alternative_is_launched_in_its_ranges_and_no_others(monkeypatch):
    launched = []
    monkeypatch.setattr(Device, "launch", lambda self, name, *values: launched.append(name))
    func = tn.matmul("m", 4096, 256, "float16")
    alternatives, kernel = tn.explain(func, SM90).alternatives, tn.emulate(func, SM90)
    w, owners = np.zeros((4096, 256), "float16"), []
    for m in [end + past for end in range(384, 2049, 128) for past in (0, 1)]:
        kernel(np.zeros((m, 256), "float16"), w, np.zeros((m, 4096), "float16"))
        owners.append(
            tuple(any(low <= m <= (high or m) for low, high in x.ranges) for x in alternatives)
        )
    assert (
        len(set(owners)) == len(set(launched)) == len(set(zip(owners, launched, strict=True))) > 1
    )


@pytest.mark.parametrize("weight", [None, "mxfp4"])
@pytest.mark.parametrize("width", [192, 256])
def test_any_tuned_kernel_keeps_the_rows_that_it_was_timed_with(weight, width):
    rule = tn.explain(tn.matmul("m", 4096, 14336, weight=weight), SM90).rule
    tuned = rule.completed({"warps_a": 2, "width": width, "steps": 2 if weight else 4})
    ranges = [one for other in rule.alternatives(tuned, 256) for one in other.ranges]
    assert not any(low <= 1024 <= (high or 1024) for low, high in ranges)
