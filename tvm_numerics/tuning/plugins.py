"""Our rules as parts of MetaSchedule's search, for `tn.tune` and `ms.tune_tir` alike."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import exp
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from ..schedules.problem import Declined
from ..schedules.rule import noted_decisions
from ..schedules.selection import rules_for
from .space import Candidate, Space

SpaceOf = Callable[[Any, Any], Space | None]  # of a tuning task's module and target

_EVOLUTION = {
    "population_size": 64,
    "init_measured_ratio": 0.125,
    "init_min_unmeasured": 32,
    "genetic_num_iters": 3,
    "eps_greedy": 0.0,
}
# TVM's defaults ignore differences of a few percent, which are all that is left to find here.
_BOOSTING = XGBConfig(max_depth=4, gamma=1e-5, eta=0.3, nthread=1, tree_method="exact")
_FEWEST_TO_LEARN_FROM = 6
_SELECTIVITY = 20  # parents are drawn in proportion to this power of their predicted speed


@lru_cache(maxsize=64)
def _space_of(mod: Any, target: Any) -> Space | None:
    try:
        return Space(rules_for(mod["main"], target))
    except Declined:
        return None


def search_parts(space_of: SpaceOf = _space_of) -> dict[str, Any]:
    """The space, the strategy and the cost model, under the names that `ms.tune_tir` gives them."""
    return {
        "space": ms.space_generator.PostOrderApply(
            None, [MatmulRule(space_of)], [DropUnfit(space_of)], {MoveDecisions(): 1.0}
        ),
        "strategy": ms.search_strategy.EvolutionarySearch(**_EVOLUTION),
        "cost_model": _CorrectedGuess(space_of),
    }


def candidate_in(space: Space, sch: s_tir.Schedule) -> Candidate:
    """The candidate that `MatmulRule` noted on a schedule."""
    noted = noted_decisions(sch.mod["main"])
    assert noted is not None  # DropUnfit has seen to that
    return space.candidate(*noted)


@derived_object
class MatmulRule(ms.schedule_rule.PyScheduleRule):
    """Notes sampled decisions on a matmul. Only `tir_pipeline="numerics"` acts on them."""

    def __init__(self, space_of: SpaceOf = _space_of) -> None:
        self.space_of = space_of

    def _initialize_with_tune_context(self, context: Any) -> None:
        self.space = self.space_of(context.mod, context.target)

    def apply(self, sch: s_tir.Schedule, block: Any) -> list[s_tir.Schedule]:
        if self.space is None or noted_decisions(sch.mod["main"]):
            return [sch]
        copies = {rule: sch.copy() for rule in self.space.rivals()}
        for rule, copy in copies.items():
            rule.sample(copy)
        return list(copies.values())

    def clone(self) -> Any:
        return MatmulRule(self.space_of)


@derived_object
class DropUnfit(ms.postproc.PyPostproc):
    """Drops candidates that cannot run, and functions that no rule takes."""

    def __init__(self, space_of: SpaceOf = _space_of) -> None:
        self.space_of = space_of

    def _initialize_with_tune_context(self, context: Any) -> None:
        self.space = self.space_of(context.mod, context.target)

    def apply(self, sch: s_tir.Schedule) -> bool:
        if self.space is None or (noted := noted_decisions(sch.mod["main"])) is None:
            return False
        return self.space.is_valid(self.space.candidate(*noted))

    def clone(self) -> Any:
        return DropUnfit(self.space_of)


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

    def __init__(self, space_of: SpaceOf) -> None:
        self.space_of = space_of

    def rows(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        space = self.space_of(context.mod, context.target)
        assert space is not None
        return np.array([space.features(candidate_in(space, one.sch)) for one in candidates])

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        return [tvm.runtime.tensor(row[None]) for row in self.rows(context, candidates)]


@derived_object
class _CorrectedGuess(ms.cost_model.PyCostModel):
    """The rule's guess at a time. MetaSchedule's XGBModel learns by what factor that is off."""

    def __init__(self, space_of: SpaceOf) -> None:
        self.features = _Features(space_of)
        self.model = ms.cost_model.XGBModel(
            extractor=self.features,
            config=_BOOSTING,
            num_warmup_samples=_FEWEST_TO_LEARN_FROM,
            early_stopping_rounds=2,
        )

    def load(self, path: str) -> None:
        self.model.load(path)

    def save(self, path: str) -> None:
        self.model.save(path)

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        factors = [
            ms.runner.RunnerResult([float(s) / exp(row[0]) for s in result.run_secs or ()], None)
            for row, result in zip(self.features.rows(context, candidates), results, strict=True)
        ]
        self.model.update(context, candidates, factors)

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        speeds = np.exp(-self.features.rows(context, candidates)[:, 0])
        if self.model.data_size >= _FEWEST_TO_LEARN_FROM:  # until then, it predicts at random
            speeds *= np.maximum(self.model.predict(context, candidates), 0.01)
        return np.asarray(speeds**_SELECTIVITY)
