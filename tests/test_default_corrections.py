"""The networks that correct the modelled cycles, against times that were measured on an H100."""

import sys
from itertools import groupby, islice
from pathlib import Path
from statistics import mean

import pytest
import tvm
from random_workloads import REPACKED
from support import SM80, SM90
from tuning_support import pretend

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for


@pytest.fixture
def survey_times(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import survey_times

    return survey_times


@pytest.mark.parametrize(("name", "stride"), [("few_rows", 23), ("warpgroups", 3)])
def test_the_shipped_networks_fit_the_kernels_as_they_are(survey_times, name, stride):
    """If this fails after a change to a kernel's model, run benchmarks/fit_corrections.py."""
    times = [x for x in survey_times.read_times(survey_times.H100_TIMES) if x.rule == name]
    plain, corrected = [], []
    for case, group in islice(groupby(times, lambda one: one.case), 0, None, stride):
        rule, timed = tn.explain(case.func(), SM90).rule, list(group)
        if rule.name == name and rule.correction:
            best = min(one.microseconds for one in timed)
            first = min(timed, key=lambda one: rule.planned(one.decisions).cycles())
            plain.append(first.microseconds / best)
            first = min(timed, key=lambda one: rule.modelled_cycles(one.decisions))
            corrected.append(first.microseconds / best)
    assert len(corrected) > 40
    assert mean(corrected) < 1.02 < mean(plain)


@pytest.mark.parametrize(
    ("func", "target", "is_corrected"),
    [
        (lambda: tn.matmul(4, 4096, 2560, weight="mxfp4"), SM90, True),
        (lambda: tn.matmul(300, 4096, 2560, "float16"), SM90, True),
        (lambda: tn.matmul(4, 4096, 2560, weight="mxfp4"), SM80, False),
        (lambda: tn.matmul(4, 4096, 2560, weight="mxint8"), SM90, False),
        (lambda: tn.matmul(4, 256, 2560, weight="mxfp4"), SM90, False),
        (lambda: tn.matmul(300, 4096, 2568), SM90, False),
        (lambda: tn.matmul(300, 4096, 2560, "int8"), SM90, False),
        (lambda: tn.matmul("m", 4096, 2560), SM90, True),
        (lambda: tn.grouped_matmul(8, 4, 4096, 2560, weight="mxfp4"), SM90, False),
    ],
)
def test_only_matmuls_like_the_timed_ones_are_corrected(func, target, is_corrected):
    rule = tn.explain(func(), target).rule
    formula = rule.planned(rule.default()).cycles()
    assert (rule.modelled_cycles(rule.default()) != formula) == is_corrected


@pytest.mark.parametrize("weight", ["mxfp4", REPACKED, "mxfp8_e4m3"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 768, 768), (32, 200_000, 3200), (9, 784, 2**17)])
def test_sizes_beyond_the_timed_ones_get_a_default_near_the_formulas(weight, m, n, k):
    rule = next(
        one
        for one in rules_for(tn.matmul(m, n, k, weight=weight), tvm.target.Target(SM90))
        if one.name == "few_rows"
    )
    assert rule.correction
    cycles = [rule.planned(one).cycles() for one in rule.shortlist() if not rule.fault(one)]
    assert rule.planned(rule.default()).cycles() < 1.5 * min(cycles)


@pytest.mark.parametrize("m", [28, 32])
def test_a_correction_leaves_no_room_for_long_blocks_to_pile_up(m):
    rule = tn.explain(tn.matmul(m, 14336, 4096, weight="mxfp4"), SM90).rule
    kernel = rule.planned(rule.default())
    assert rule.correction
    assert kernel.resident_blocks == kernel.load[0] == 1


def test_a_survey_adds_each_trials_time(survey_times, monkeypatch, tmp_path, capsys):
    import survey

    tried = pretend(monkeypatch, lambda _, decisions: 1e-6 * decisions["stages"])
    monkeypatch.setattr(survey, "Bench", tn.tuning.run.Bench)
    monkeypatch.setattr(tvm.target.Target, "from_device", lambda _: tvm.target.Target(SM90))
    path = tmp_path / "times.csv.xz"
    for seed in "12":
        options = "--shapes", "3", "--trials", "2", "--seed", seed, "--times", str(path)
        monkeypatch.setattr(sys, "argv", ["survey.py", *options])
        survey.main()
    stored = survey_times.read_times(path)
    assert len(stored) == len(tried) == 12
    assert {one.case.weight for one in stored} == {"mxfp4", REPACKED, None}
    assert [one.microseconds for one in stored] == [one.decisions["stages"] for one in stored]
    assert " of 3 defaults are within 10%" in capsys.readouterr().out
