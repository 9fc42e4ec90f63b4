"""Our rules as a MetaSchedule design space, with its filter, mutator and features."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..schedules.rule import Decisions, Rule, noted_decisions


class Space:
    """The candidates of one function."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = {rule.name: rule for rule in rules if rule.can_rival(rules[0])}

    def generator(self) -> Any:
        """One design space for each rule."""

        def sample_each(sch: s_tir.Schedule) -> list[s_tir.Schedule]:
            copies = [sch.copy() for _ in self.rules]
            for rule, copy in zip(self.rules.values(), copies, strict=True):
                rule.sample(copy)
            return copies

        return ms.space_generator.ScheduleFn(
            sample_each, [], [_Filter(self)], {_Step(random.Random()): 1.0}
        )

    def read(self, sch: s_tir.Schedule) -> tuple[Rule, Decisions]:
        """The rule and the decisions of a candidate."""
        noted = noted_decisions(sch.mod["main"])
        assert noted is not None
        rule = self.rules[noted[0]]
        return rule, rule.completed(noted[1])


@derived_object
class _Filter(ms.postproc.PyPostproc):
    """Drops candidates that cannot run or cannot win, before they cost a build."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: s_tir.Schedule) -> bool:
        rule, decisions = self.space.read(sch)
        return rule.fault(decisions) is None and rule.is_promising(decisions)

    def clone(self) -> Any:
        return _Filter(self.space)


@derived_object
class _Step(ms.mutator.PyMutator):
    """Moves one or two decisions to a neighbouring value. Some moves pay off only in pairs."""

    def __init__(self, generator: random.Random) -> None:
        self.random = generator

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
        return _Step(self.random)


@derived_object
class Features(ms.feature_extractor.PyFeatureExtractor):
    """A candidate's loops exist only once it is lowered, so its rule describes it to the model."""

    WIDTH = 32

    def __init__(self, spaces: dict[str, Space]) -> None:
        self.spaces = spaces

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        rows = []
        for candidate in candidates:
            rule, decisions = self.spaces[context.task_name].read(candidate.sch)
            features = rule.features(decisions)
            rows.append(
                tvm.runtime.tensor(np.pad([features], ((0, 0), (0, self.WIDTH - len(features)))))
            )
        return rows
