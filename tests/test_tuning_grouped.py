"""Grouped matmuls and repacked weights are tuned, checked, and timed on weights that are cold."""

import numpy as np
import pytest
import tvm
from tuning_support import commit, outcomes, pretend

import tvm_numerics as tn
from tvm_numerics.schedules.grouped import find_matmul
from tvm_numerics.schedules.records import records_by_problem, shipped_problems
from tvm_numerics.tuning import measuring, timing
from tvm_numerics.tuning.problems import spaces_in
from tvm_numerics.tuning.reference import expected_outputs
from tvm_numerics.tuning.samples import samples_for
from tvm_numerics.tuning.seeds import near_candidates

H100, REPACKED = "nvidia/nvidia-h100", "mxfp4_repacked_v1"
FUNCS = {
    "grouped": tn.grouped_matmul(8, 3, 64, 256, weight="mxfp4"),
    "repacked": tn.matmul(3, 64, 256, weight=REPACKED),
    "both": tn.grouped_matmul(8, 3, 64, 256, weight=REPACKED),
}


def samples_of(func):
    """The samples, and where the counts are among them, if anywhere."""
    samples = samples_for(find_matmul(func))
    return samples, next((n for n, one in enumerate(samples) if one.kind == "counts"), None)


@pytest.mark.parametrize("func", FUNCS.values(), ids=FUNCS)
def test_the_best_trial_is_compiled_and_only_right_results_pass(func, monkeypatch, tmp_path):
    tried = pretend(monkeypatch, lambda *_: 1 / len(tried))
    with tn.tune(func, H100, 4, tmp_path, progress=False) as database:
        assert len(database) == 4
        assert tn.explain(func, H100).decisions == outcomes(database)[0][1] == tried[-1][1]
        kernel = tn.emulate(func, H100)
    (samples, counts), expected = samples_of(func), expected_outputs(func)
    arrays = [sample.array(seed) for seed, sample in enumerate(samples)]

    def fault():
        kernel(*arrays)
        return expected.fault(arrays[-1].ravel()[expected.offsets[0]].astype(float))

    assert fault() is None
    if counts is None:
        arrays[1] = np.roll(arrays[1], 1)
    else:  # one row goes to the next or the previous expert
        expert = np.flatnonzero(arrays[counts])[0]
        arrays[counts][expert] -= 1
        arrays[counts][expert - 1 if expert else 1] += 1
    assert "outputs are wrong" in fault()


def test_only_grouped_records_seed_a_grouped_search(monkeypatch):
    plain = [problem for problem in shipped_problems() if "experts" not in problem]
    monkeypatch.setattr("tvm_numerics.tuning.seeds.shipped_problems", lambda: plain)
    (space,) = spaces_in(FUNCS["grouped"], tvm.target.Target(H100))
    rule = tn.explain(tn.grouped_matmul(4, 3, 64, 256, weight="mxfp4"), H100).rule
    database = tvm.s_tir.meta_schedule.database.MemoryDatabase()
    commit(database, rule, decisions := {**rule.default(), "stages": 2}, 1.0)
    seeds = near_candidates(space, records_by_problem(database))
    assert [space.read(seed)[1] for seed in seeds] == [decisions]


@pytest.mark.parametrize(("cache_bytes", "copies"), [(1e4, 1), (1.5e5, 3)])
def test_timed_calls_take_turns_on_the_experts(monkeypatch, cache_bytes, copies):
    monkeypatch.setattr(timing, "_COLD_BYTES", cache_bytes)
    samples, counts = samples_of(FUNCS["grouped"])
    originals, sets = measuring._arguments.__wrapped__("cpu", samples)
    given = originals[counts].numpy()
    np.testing.assert_array_equal(sets[0][counts].numpy(), given)
    assert all(sorted(one[counts].numpy()) == sorted(given) for one in sets)
    read = [(id(one[1]), expert) for one in sets for expert in np.flatnonzero(one[counts].numpy())]
    assert len(set(read)) == len(read) > 4 * copies
    assert len({weights for weights, _ in read}) == copies


@pytest.mark.gpu
def test_no_gpu_candidate_fails(tmp_path):
    target = tvm.target.Target.from_device("cuda")
    times = [seconds for seconds, _ in outcomes(tn.tune(tvm.IRModule(FUNCS), target, 4, tmp_path))]
    assert len(times) == 12
    assert max(times) < 1e-2  # the captured output has each failure's cause
