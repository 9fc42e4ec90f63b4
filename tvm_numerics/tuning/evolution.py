"""Drives MetaSchedule's search strategy and cost model by hand, so that builds can overlap it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule as ms

from .plugins import candidate_in, search_parts
from .space import Candidate, Space

_SEEDS = 2**31 - 2  # MetaSchedule's are from 1 to this


class Evolution:
    """One problem's evolutionary search.

    Decisions are only notes on the root block, so it runs on an empty function. That replays
    faster than the matmul, and has no dynamic extent, which MetaSchedule would refuse.
    """

    def __init__(self, space: Space, seed: int) -> None:
        root = s_tir.SBlock([], [], [], "root", tirx.Evaluate(0))
        func = tirx.PrimFunc([], s_tir.SBlockRealize([], True, root))
        self._space, self._mod = space, tvm.IRModule({"main": func})
        parts = search_parts(lambda *_: space)
        self._context = _tune_context(self._mod, space.target, parts, seed)
        self._designs, self._model = self._context.generate_design_space(), parts["cost_model"]
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._mod)
        self._learnt: set[Candidate] = set()

    def learn(self, times: Mapping[Candidate, float]) -> None:
        """Add those times that are new to the pool of parents and to the cost model."""
        measured, results = [], []
        for candidate in [one for one in times if one not in self._learnt]:
            sch, seconds = self._space.schedule(candidate, self._mod), [times[candidate]]
            record = ms.database.TuningRecord(sch.trace, self._workload, seconds)
            self._database.commit_tuning_record(record)
            measured.append(ms.MeasureCandidate(sch, []))
            results.append(ms.runner.RunnerResult(seconds, None))
        self._learnt.update(times)
        self._model.update(self._context, measured, results)

    def best(self, count: int) -> list[Candidate]:
        """Up to `count` candidates from one round of evolution, best first, measured or not."""
        self._context.pre_tuning(count, count, self._designs, self._database, self._model)
        found: Any = self._context.generate_measure_candidates() or ()
        self._context.post_tuning()
        return [candidate_in(self._space, one.sch) for one in found]


def _tune_context(mod: Any, target: Any, parts: Mapping[str, Any], seed: int) -> Any:
    """As `ms.TuneContext`, without the many seconds that it takes to import TVM's intrinsics."""
    create, initialize = (
        tvm_ffi.get_global_func(f"s_tir.meta_schedule.TuneContext{step}")
        for step in ("", "Initialize")
    )
    threads, state, logger = 1, 1 + seed % _SEEDS, lambda *_: None
    context = create(mod, target, parts["space"], parts["strategy"], "main", threads, state, logger)
    initialize(context)
    return context
