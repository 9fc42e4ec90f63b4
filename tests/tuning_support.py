"""Stand-ins for the device and its workers, and records written without measuring."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms

from tvm_numerics.schedules.records import recorded_decisions, seconds_of
from tvm_numerics.schedules.rule import noted_decisions
from tvm_numerics.tuning import run
from tvm_numerics.tuning.reference import Expected


def pretend(monkeypatch, seconds_for):
    """Make `tn.tune` build nothing, and take each time from `seconds_for(problem, decisions)`.

    Returns the list to which each trial's problem and decisions are added.
    """
    tried = []

    class PretendBench:
        builders, shares_cores = SimpleNamespace(count=1), True  # one at a time, so runs repeat

        def __init__(self, *_, **__):
            self.warm_up = self.close = lambda *_: None
            self.computing = nullcontext

        def build(self, mod, folder):
            return noted_decisions(mod["main"])[1]

        def expect(self, space, untuned):
            return Expected.near(np.zeros(1))

        def checked_seconds(self, decisions, space, expected, best):
            tried.append((space.problem, decisions))
            return seconds_for(space.problem, decisions)

    monkeypatch.setattr(run, "Bench", PretendBench)
    return tried


def skip_tvms_intrinsics(monkeypatch):
    """TuneContext imports them, which takes ten seconds; our rules use none of them."""
    if "tvm.s_tir.tensor_intrin" not in sys.modules:
        monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", sys)


def commit(database, rule, decisions, seconds):
    sch = tvm.s_tir.Schedule(rule.matmul.func)
    rule.sample(sch, decisions)
    workload = database.commit_workload(tvm.IRModule({"main": rule.matmul.func}))
    record = ms.database.TuningRecord(sch.trace, workload, [seconds], rule.target)
    database.commit_tuning_record(record)


def outcomes(database):
    """The time and the decisions of each record, fastest first."""
    records = sorted(database.get_all_tuning_records(), key=seconds_of)
    return [(seconds_of(record), recorded_decisions(record)[1]) for record in records]
