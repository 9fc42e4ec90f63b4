"""Our rules as parts for MetaSchedule's own `tune_tir` and `tune_relax`."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import lru_cache
from math import inf
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from ..schedules.problem import Declined
from ..schedules.rule import noted_decisions
from ..schedules.selection import rules_for
from ..targets import as_target
from .measuring import Bench
from .reference import Expected
from .space import Space

_BATCH = 16  # trials between updates of the cost model


@contextmanager
def meta_schedule_options(
    target: Any, *, rpc: Any = None, workers: int | None = None
) -> Iterator[dict[str, Any]]:
    """Keyword arguments for `ms.tune_tir` and `tune_relax`. Leaving ends the worker processes."""
    with closing(Bench(as_target(target), rpc, workers)) as bench:
        modules: dict[str, Any] = {}
        yield {
            "space": ms.space_generator.PostOrderApply(
                None, [MatmulRule()], [DropUnfit()], {MoveDecisions(): 1.0}
            ),
            "strategy": ms.search_strategy.EvolutionarySearch(
                population_size=128,
                init_measured_ratio=0.1,
                init_min_unmeasured=32,
                genetic_num_iters=3,
            ),
            "cost_model": ms.cost_model.XGBModel(
                extractor=_Features(),
                num_warmup_samples=_BATCH,
                early_stopping_rounds=10,
                num_tuning_cores=1,
            ),
            "builder": _Builder(bench, modules),
            "runner": _Runner(bench, modules),
            "num_trials_per_iter": _BATCH,
        }


@derived_object
class MatmulRule(ms.schedule_rule.PyScheduleRule):
    """Notes sampled decisions on a matmul. Only `tir_pipeline="numerics"` acts on them."""

    def __init__(self, space: Space | None = None) -> None:
        self.space = space

    def _initialize_with_tune_context(self, context: Any) -> None:
        self.space = _space_of(context.mod, context.target)

    def apply(self, sch: s_tir.Schedule, block: Any) -> list[s_tir.Schedule]:
        if self.space is None or noted_decisions(sch.mod["main"]):
            return [sch]
        copies = {rule: sch.copy() for rule in self.space.rivals()}
        for rule, copy in copies.items():
            rule.sample(copy)
        return list(copies.values())

    def clone(self) -> Any:
        return MatmulRule(self.space)


@derived_object
class DropUnfit(ms.postproc.PyPostproc):
    """Drops candidates that cannot run or cannot win, and functions that no rule takes."""

    def __init__(self, space: Space | None = None) -> None:
        self.space = space

    def _initialize_with_tune_context(self, context: Any) -> None:
        self.space = _space_of(context.mod, context.target)

    def apply(self, sch: s_tir.Schedule) -> bool:
        if self.space is None or (noted := noted_decisions(sch.mod["main"])) is None:
            return False
        rule = self.space.rules[noted[0]]
        decisions = rule.completed(noted[1])
        return rule.fault(decisions) is None and rule.is_promising(decisions)

    def clone(self) -> Any:
        return DropUnfit(self.space)


@derived_object
class MoveDecisions(ms.mutator.PyMutator):
    """Moves one or two decisions to a neighbouring value. Some moves pay off only in pairs."""

    def __init__(self) -> None:
        self.random = random.Random()

    def _initialize_with_tune_context(self, context: Any) -> None:
        self.random.seed(context.rand_state)

    def apply(self, trace: Any, _: Any) -> Any:
        draws = [
            i for i in trace.insts if i.kind.name == "SampleCategorical" and len(i.attrs[0]) > 1
        ]
        for draw in self.random.sample(draws, min(len(draws), self.random.choice((1, 2)))):
            now = int(trace.get_decision(draw))
            moves = [n for n in (now - 1, now + 1) if 0 <= n < len(draw.attrs[0])]
            trace = trace.with_decision(draw, self.random.choice(moves), remove_postproc=True)
        return trace

    def clone(self) -> Any:
        return MoveDecisions()


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    """A candidate's loops exist only once it is lowered, so its rule describes it to the model."""

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        rows = []
        for one in candidates:
            space, noted = (
                _space_of(context.mod, context.target),
                noted_decisions(one.sch.mod["main"]),
            )
            assert space is not None and noted is not None
            features = space.features(space.candidate(*noted))
            rows.append(tvm.runtime.tensor(np.array([features], np.float64)))
        return rows


@derived_object
class _Builder(ms.builder.PyBuilder):
    """Builds with our pipeline, and leaves each file's module in `modules` for the runner."""

    def __init__(self, bench: Bench, modules: dict[str, Any]) -> None:
        self.bench, self.modules = bench, modules

    def build(self, build_inputs: Sequence[Any]) -> list[Any]:
        with ThreadPoolExecutor(self.bench.builders.count) as threads:
            return list(threads.map(self._build, build_inputs))

    def _build(self, one: Any) -> Any:
        folder = mkdtemp(prefix="tvm-numerics-")  # MetaSchedule deletes it after the run
        try:
            path = self.bench.build(one.mod, folder)
        except Exception as error:
            rmtree(folder)
            return ms.builder.BuilderResult(None, repr(error))
        self.modules[path] = one.mod
        return ms.builder.BuilderResult(path, None)


@derived_object
class _Runner(ms.runner.PyRunner):
    """Checks and times what `_Builder` built."""

    def __init__(self, bench: Bench, modules: dict[str, Any]) -> None:
        self.bench, self.modules = bench, modules
        self.expected: dict[Any, Expected] = {}

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        paths = [str(one.artifact_path) for one in runner_inputs]
        with ThreadPoolExecutor(self.bench.runners.count) as threads:
            return list(threads.map(self._run, paths))

    def _run(self, path: str) -> Any:
        try:
            space = Space(rules_for(self.modules.pop(path)["main"], self.bench.target))
            # The root block's annotations are all that differs between candidates.
            key = space.samples, tvm_ffi.structural_hash(space.func.body.block.body, True)
            if key not in self.expected:
                self.expected[key] = self.bench.expect(space, space.schedule(space.default()).mod)
            seconds = self.bench.checked_seconds(path, space, self.expected[key], inf)
        except Exception as error:  # whatever a candidate does, the search goes on
            return LocalRunnerFuture(None, repr(error))
        return LocalRunnerFuture([seconds], None)


@lru_cache(maxsize=64)
def _space_of(mod: Any, target: Any) -> Space | None:
    try:
        return Space(rules_for(mod["main"], target))
    except Declined:
        return None
