"""The dp4a intrinsic, and the rule that multiplies a few rows of bytes with it."""

import numpy as np
import pytest
import tvm
from math_support import PLACES, accuracy
from support import (
    DEVICES,
    SM80,
    SM90,
    cuda_source,
    machine_opcodes,
    poisoned,
    random_decisions,
    run,
    target_of,
    with_decisions,
)
from tvm import s_tir, te

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for

SM75 = {"kind": "cuda", "arch": "sm_75"}


def product(batch, m, n, k, dtypes, epilogue=None):
    a, w = (
        te.placeholder((batch, rows, k), dtype) for rows, dtype in zip((m, n), dtypes, strict=True)
    )
    r = te.reduce_axis((0, k), "r")
    c = te.compute(
        (batch, m, n),
        lambda b, i, j: te.sum(a[b, i, r].astype("int32") * w[b, j, r].astype("int32"), r),
        "C",
    )
    out = te.compute(c.shape, lambda b, i, j: epilogue(c[b, i, j], i, j)) if epilogue else c
    return te.create_prim_func([a, w, out])


def operands(batch, m, n, k, dtypes):
    random = np.random.default_rng(0)
    a, w = (
        random.integers(0, 256, (batch, rows, k), np.uint8).view(dtype)
        for rows, dtype in zip((m, n), dtypes, strict=True)
    )
    return a, w, a.astype(np.int64) @ w.transpose(0, 2, 1)


def dp4a_rule(func, target):
    (rule,) = (rule for rule in rules_for(func, tvm.target.Target(target)) if rule.name == "dp4a")
    return rule


@pytest.mark.parametrize("place", PLACES)
def test_the_intrinsic_tensorizes_a_users_loop(place):
    problem = 1, 2, 5, 16, ("uint8", "int8")
    sch = s_tir.Schedule(product(*problem))
    block = sch.get_sblock("C")
    *points, k = sch.get_loops(block)
    point, (outer, inner) = sch.fuse(*points), sch.split(k, [None, 4])
    if place != "cpu":
        sch.bind(point, "threadIdx.x")
    sch.decompose_reduction(block, outer)
    sch.tensorize(inner, tn.get_dp4a_intrin("uint8", "int8", "global", "global"))
    a, w, expected = operands(*problem)
    c = poisoned(expected.shape, "int32")
    accuracy.run(sch.mod["main"].with_attr("tirx.is_scheduled", True), place, a, w, c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "problem",
    [
        (1, 1, 64, 2048, ("int8", "int8")),
        (1, 3, 37, 1104, ("uint8", "int8")),
        (2, 19, 41, 136, ("int8", "uint8")),
        (1, 50, 8, 4, ("uint8", "uint8")),
        (3, 32, 33, 260, ("int8", "int8")),
    ],
)
def test_sampled_kernels(device, problem):
    target = target_of(device, SM90 if problem[0] > 1 else SM80)
    func = product(*problem, lambda total, i, j: tn.math.clamp(total, -(10**5), 10**6) + i - j)
    rule = dp4a_rule(func, target)
    decisions = random_decisions(rule, np.random.default_rng(problem[:4]))
    a, w, sums = operands(*problem)
    c, (_, i, j) = poisoned(sums.shape, "int32"), np.indices(sums.shape)
    run(with_decisions(rule, decisions), target, device, a, w, c)
    np.testing.assert_array_equal(c, sums.clip(-(10**5), 10**6) + i - j, str(decisions))


@pytest.mark.parametrize(
    ("target", "m", "k", "dtypes", "expected"),
    [
        (SM75, 4, 64, ("int8", "int8"), "dp4a"),
        (SM90, 4, 64, ("uint8", "int8"), "dp4a"),
        (SM90, 4, 64, ("int8", "int8"), "few_rows"),
        (SM75, 33, 64, ("int8", "int8"), None),
        (SM75, 4, 66, ("int8", "int8"), None),
        (SM75, 4, 64, ("int16", "int8"), None),
        ({"kind": "cuda", "arch": "sm_60"}, 4, 64, ("int8", "int8"), None),
    ],
)
def test_it_is_the_default_where_tensor_cores_cannot_serve(target, m, k, dtypes, expected):
    rule = tn.explain(product(1, m, 128, k, dtypes), target).rule
    assert (rule and rule.name) == expected


@pytest.mark.usefixtures("cuda_toolkit")
def test_a_chip_without_cp_async_gets_dp4a_from_registers():
    source = cuda_source(tn.matmul(8, 4096, 4096, "int8", out_dtype="int32"), SM75)
    opcodes = machine_opcodes(source, "sm_75")
    assert "IDP" in opcodes
    assert not opcodes & {"STL", "LDL", "PRMT"}


@pytest.mark.usefixtures("cuda_toolkit")
def test_a_chip_without_bfloat16_still_compiles_such_an_epilogue():
    func = product(1, 3, 8, 64, ("int8", "int8"), lambda total, i, j: total.astype("bfloat16"))
    assert "STG" in machine_opcodes(cuda_source(func, SM75), "sm_75")


def test_an_unknown_type_is_named():
    with pytest.raises(ValueError, match=r"b_dtype='int4'.*'int8', 'uint8'"):
        tn.get_dp4a_intrin(b_dtype="int4")
