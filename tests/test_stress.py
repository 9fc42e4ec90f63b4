"""Random workloads, on random rules and decisions, give exact results on every target."""

from dataclasses import replace

import numpy as np
import pytest
from metal_support import METAL
from mx_support import NATIVE, run_on_cpu
from random_workloads import HALVES, LARGE, REPACKED, SMALL, Workload, draw, example, function
from rocm_support import CHIPS, rocm
from support import (
    DEVICES,
    SM80,
    SM89,
    SM90,
    random_decisions,
    run,
    seeds_on_devices,
    target_of,
    with_decisions,
)
from tvm.target import Target

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for


def scheduled(work, target, random):
    """A third of the workloads get the default, and the others any rule with any decisions."""
    func = function(work)
    if work.weight and random.random() < 0.3:
        func = tn.constant_weights(func, 1, 2)
    if random.random() < 1 / 3 or not tn.explain(func, target).tensorized:
        return func
    rules = rules_for(func, target)
    rule = rules[random.choice([0, random.integers(len(rules))])]
    decisions = random_decisions(rule, random)
    print(rule.name, decisions)
    return with_decisions(rule, decisions)


def check(work, target, device, random):
    print(work)
    func, (inputs, expected) = scheduled(work, target, random), example(work, random)
    outputs = [np.full_like(one, -77 if one.dtype.kind == "i" else np.nan) for one in expected]
    if device == "cpu":
        run_on_cpu(func, target, *inputs, *outputs)
    else:
        run(func, target, device, *inputs, *outputs)
    for found, wanted in zip(outputs, expected, strict=True):
        if not (found == wanted).all():  # numpy's own check takes many times as long
            np.testing.assert_array_equal(found.astype(float), wanted.astype(float))


@seeds_on_devices(10, 500)
def test_cuda(device, seed):
    random = np.random.default_rng(seed)
    work = draw(random, LARGE if device == "gpu" else SMALL)
    older = SM89 if "float8" in work.dtype else SM80
    check(work, target_of(device, SM90 if seed % 4 else older), device, random)


@pytest.mark.parametrize("target", [SM90, METAL], ids=["cuda", "metal"])
def test_a_grouped_matmul_of_one_column_that_no_rule_takes(target):
    work = Workload(3, 1, 32, "int16", "int32", stacked="experts", stack=3)
    check(work, target, "emulator", np.random.default_rng(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("m", "n"), [(112, 50), (40, 201), (3, 201)])
def test_repacked_scales_whose_lines_are_not_aligned(device, m, n):
    work = Workload(m, n, 384, weight=REPACKED)
    check(work, target_of(device), device, np.random.default_rng(2))


@seeds_on_devices(6, 40)
def test_residuals_of_any_type(device, seed):
    random = np.random.default_rng([seed, 4])
    work = replace(draw(random, LARGE if device == "gpu" else SMALL), epilogue="residual")
    check(work, target_of(device), device, random)


@pytest.mark.parametrize("seed", range(4))
def test_llvm(seed):
    random = np.random.default_rng([seed, 1])
    check(draw(random, SMALL), Target(NATIVE if seed % 4 else "llvm"), "cpu", random)


@pytest.mark.parametrize("seed", range(3))
def test_metal(seed):
    random = np.random.default_rng([seed, 2])
    check(draw(random, SMALL, [*HALVES, "float32", "int8", "uint8"]), METAL, "emulator", random)


@pytest.mark.parametrize("seed", range(3))
def test_rocm(seed):
    random = np.random.default_rng([seed, 3])
    check(draw(random, SMALL), rocm(CHIPS[seed % len(CHIPS)]), "emulator", random)
