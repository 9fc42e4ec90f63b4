"""A grouped matmul gives each row its own expert's product, whatever the counts."""

import re

import numpy as np
import pytest
import tvm
from metal_support import METAL
from support import (
    DEVICES,
    SM80,
    SM90,
    cuda_source,
    mx_values,
    poisoned,
    random_decisions,
    run,
    small_integers,
    target_of,
    with_decisions,
)
from tvm import te

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for


def experts_of(counts, rows):
    """Repeat each expert by its count, and the last one for any rows that are left."""
    listed = np.repeat(np.arange(len(counts)), np.clip(counts, 0, rows))
    return np.append(listed, np.full(rows, len(counts) - 1))[:rows]


def product(a, w, counts):
    return np.einsum("mk,mnk->mn", a.astype(float), w.astype(float)[experts_of(counts, len(a))])


def weights_of(random, shape, weight):
    if weight is None:
        w = small_integers(random, shape, "bfloat16")
        return [w], w
    q = tn.mx.quantize(random.integers(-4, 5, shape) * 2.0 ** random.integers(0, 3, shape), "mxfp4")
    return (q if weight == "mxfp4" else tn.mx.repack(q)).arrays, mx_values("mxfp4", *q.arrays)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_sampled_kernels_on_skewed_counts(device, seed):
    random, target = np.random.default_rng(seed), target_of(device, SM90 if seed % 4 else SM80)
    name = ("few_rows", "warpgroups", "few_rows", "many_rows")[seed % 4]
    weight = (None, "mxfp4", "mxfp4_repacked_v1")[seed % 3]
    experts = int(random.choice([3, 37, 70]) if name == "few_rows" else random.choice([2, 5]))
    m = int(random.integers(1, 40) if name == "few_rows" else random.integers(80, 200))
    n, k = 4 * int(random.integers(5, 30)), 32 * int(random.integers(1, 12))
    func = tn.grouped_matmul(experts, m, n, k, weight=weight, out_dtype="float32")
    (rule,) = (rule for rule in rules_for(func, target) if rule.name == name)
    counts = random.multinomial(m, random.dirichlet(np.full(experts, 0.3))).astype("int32")
    a, (arrays, w) = (
        small_integers(random, (m, k), "bfloat16"),
        weights_of(random, (experts, n, k), weight),
    )
    c = poisoned((m, n), "float32")
    run(with_decisions(rule, random_decisions(rule, random)), target, device, a, *arrays, counts, c)
    np.testing.assert_array_equal(c, product(a, w, counts))


@pytest.mark.parametrize(
    ("name", "m", "weight"),
    [
        ("cpu_few_rows", 9, "mxfp4_repacked_v1"),
        ("cpu_few_rows", 50, None),
        ("cpu_many_rows", 300, "mxfp4"),
        ("few_rows", 16, "mxfp4"),
        ("many_rows", 128, "mxfp4"),
    ],
)
def test_sampled_cpu_and_metal_kernels_on_skewed_counts(name, m, weight):
    random, (n, k), is_cpu = np.random.default_rng(m), (70, 96), name.startswith("cpu")
    target, device = (tn.native_target(), "cpu") if is_cpu else (METAL, "emulator")
    func = tn.grouped_matmul(7, m, n, k, weight=weight, out_dtype="float32")
    (rule,) = (rule for rule in rules_for(func, target) if rule.name == name)
    counts = random.multinomial(m, random.dirichlet(np.full(7, 0.3))).astype("int32")
    a, c = small_integers(random, (m, k), "bfloat16"), poisoned((m, n), "float32")
    arrays, w = weights_of(random, (7, n, k), weight)
    run(with_decisions(rule, random_decisions(rule, random)), target, device, a, *arrays, counts, c)
    np.testing.assert_array_equal(c, product(a, w, counts))


def with_bias_for_each_expert(experts, n, k):
    rows, r = te.var("m", "int64"), te.reduce_axis((0, k))
    a, w = te.placeholder((rows, k), "bfloat16"), te.placeholder((experts, k, n), "bfloat16")
    bias, counts = te.placeholder((experts, n), "float32"), te.placeholder((experts,), "int32")
    expert = tn.experts_of_rows(counts, rows)
    sums = te.compute(
        (rows, n),
        lambda i, j: te.sum(w[expert[i], r, j].astype("float32") * a[i, r].astype("float32"), r),
    )
    c = te.compute((rows, n), lambda i, j: sums[i, j] + bias[expert[i], j])
    return te.create_prim_func([a, w, bias, counts, c])


@pytest.mark.parametrize("place", ["cpu", "metal", *DEVICES])
def test_a_users_function_with_dynamic_rows_and_any_counts(place):
    random, func = np.random.default_rng(0), with_bias_for_each_expert(4, 40, 48)
    target = {"cpu": "llvm", "metal": "metal"}.get(place) or target_of(place)
    assert tn.explain(func, target).tensorized
    w, bias = small_integers(random, (4, 48, 40), "bfloat16"), small_integers(random, (4, 40), "f")
    is_emulated, device = (
        place in ("metal", "emulator"),
        tvm.device("cuda" if place == "gpu" else "cpu"),
    )
    kernel = (
        tn.emulate(func, target)
        if is_emulated
        else tvm.compile(func, target, tir_pipeline="numerics")
    )
    for m, counts in [
        (0, [0, 0, 0, 0]),
        (5, [0, 5, 0, 0]),
        (30, [1, 0, 2, 0]),  # too few
        (30, [-7, 20, 2**31 - 1, 2**31 - 1]),  # too many
        (70, [33, 0, 36, 1]),
        (210, [0, 190, 3, 17]),
    ]:
        a, c = small_integers(random, (m, 48), "bfloat16"), poisoned((m, 40), "float32")
        arguments = [a, w, bias, np.int32(counts), c]
        arguments = arguments if is_emulated else [tvm.runtime.tensor(x, device) for x in arguments]
        kernel(*arguments)
        expected = product(a, w.swapaxes(1, 2), counts) + bias[experts_of(counts, m)]
        np.testing.assert_array_equal(c if is_emulated else arguments[-1].numpy(), expected)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
@pytest.mark.parametrize(("experts", "m"), [(1, 9), (6, 1), (1, 1)])
def test_one_expert_or_one_row(device, experts, m):
    random = np.random.default_rng(0)
    a, (arrays, w) = (
        small_integers(random, (m, 64), "bfloat16"),
        weights_of(random, (experts, 24, 64), "mxfp4"),
    )
    counts, c = np.eye(experts, dtype="int32")[experts // 2] * m, poisoned((m, 24), "float32")
    func = tn.grouped_matmul(experts, m, 24, 64, weight="mxfp4", out_dtype="float32")
    target = tn.native_target() if device == "cpu" else target_of(device)
    assert tn.explain(func, target).tensorized
    run(func, target, device, a, *arrays, counts, c)
    np.testing.assert_array_equal(c, product(a, w, counts))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [12, 400])
def test_counts_that_the_previous_kernel_is_still_writing(m):
    """A long int8 matmul counts the rows, and lets the next kernel start before it is done."""
    random, target, (experts, depth) = np.random.default_rng(m), target_of("gpu"), (8, 2**21)
    counting, grouped = (
        tvm.compile(func, target, tir_pipeline="numerics")
        for func in (
            tn.matmul(1, experts, depth, "int8", out_dtype="int32"),
            tn.grouped_matmul(experts, m, 96, 256, out_dtype="float32"),
        )
    )
    a, w = (small_integers(random, shape, "bfloat16") for shape in ((m, 256), (experts, 96, 256)))
    arrays = a, w, poisoned((m, 96), "float32"), np.ones((1, depth), "int8")
    rows, weights, c, ones = (tvm.runtime.tensor(x, tvm.cuda()) for x in arrays)
    counted = tvm.runtime.tensor(np.zeros((1, experts), "int32"), tvm.cuda())
    flat = counted._create_view((experts,))
    for counts in random.multinomial(m, np.full(experts, 1 / experts), 4):
        marks = tvm.runtime.tensor((np.arange(depth) < counts[:, None]).astype("int8"), tvm.cuda())
        counting(ones, marks, counted)
        grouped(rows, weights, flat, c)
        np.testing.assert_array_equal(c.numpy(), product(a, w, counts))


def test_only_counts_are_read_before_the_previous_kernel_ends_and_then_again():
    source = cuda_source(tn.grouped_matmul(32, 16, 256, 4096, weight="mxfp4"), SM90)
    body = source[source.rindex("__global__") :].partition("{")[2]
    before, after = (part.splitlines() for part in body.split("griddepcontrol_wait"))
    unhinted = " ".join(line for line in before if "prefetch" not in line)
    assert re.findall(r"\b(A|codes|scales|counts)_ptr\[", unhinted) == ["counts"]
    assert any("prefetch" in line and "codes_ptr" in line for line in before)
    assert any("ptx_ld_global" in line and "counts_ptr" in line for line in after)


def test_records_of_a_batch_are_not_those_of_experts():
    assert "4 experts x" in tn.explain(tn.grouped_matmul(4, 16, 64, 64), SM90).rule.problem


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="experts=0"):
        tn.grouped_matmul(0, 4, 8, 8)
    with pytest.raises(ValueError, match=r"counts must be int32\[experts\]"):
        tn.experts_of_rows(te.placeholder((4,), "int64"), 8)
