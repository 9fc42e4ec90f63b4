"""The candidates of one function: the decisions of the rules that take it."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, product
from math import log, prod
from typing import Any, NamedTuple

import tvm
from tvm import s_tir

from ..schedules.cuda.rule import CudaRule
from ..schedules.rule import Decisions, Rule
from ..schedules.selection import rules_for
from .samples import Sample, samples_for

FEATURES = 40
_MOST_SURVEYED = 30_000  # of one rule; a second or two


class Candidate(NamedTuple):
    """A rule's name, and its decisions in the order of its `choices`."""

    rule: str
    values: tuple[int, ...]


class Space:
    """What a search needs to know of the rules."""

    def __init__(self, rules: Sequence[Rule], rows: int = 1) -> None:
        """`rows` is the number at which to measure, if it is dynamic."""
        self.first, self.rows = rules[0], rows
        self.rules = {rule.name: rule for rule in rules}
        self.problem, self.target = self.first.problem, self.first.target
        self.func = self.first.matmul.func.with_attr("global_symbol", "main")
        self.mod = tvm.IRModule({"main": self.func})

    @cached_property
    def samples(self) -> tuple[Sample, ...]:
        """The arguments to measure with. Raises Declined if their shapes are unknown."""
        return samples_for(self.first.matmul, self.rows)

    def rivals(self) -> list[Rule]:
        """The rules that deserve trials."""
        return [rule for rule in self.rules.values() if rule.can_rival(self.first)]

    def default(self) -> Candidate:
        """The kernel of a problem that has no record."""
        return self.candidate(self.first.name, self.first.default())

    def candidate(self, name: str, decisions: Decisions) -> Candidate:
        """The candidate with a rule's decisions."""
        return Candidate(name, tuple(self.rules[name].completed(decisions).values()))

    def read(self, candidate: Candidate) -> tuple[Rule, Decisions]:
        """A candidate's rule and decisions."""
        rule = self.rules[candidate.rule]
        return rule, dict(zip(rule.choices(), candidate.values, strict=True))

    def nearest(self, name: str, decisions: Decisions) -> Candidate | None:
        """The candidate that is most like a record's decisions, if it is valid here."""
        if (rule := self.rules.get(name)) is None:
            return None
        wanted, choices = rule.completed(decisions), rule.choices()
        values = tuple(min((abs(v - wanted[n]), v) for v in choices[n])[1] for n in choices)
        return Candidate(name, values) if self.is_valid(Candidate(name, values)) else None

    def is_valid(self, candidate: Candidate) -> bool:
        """Whether it gives a kernel."""
        rule, decisions = self.read(candidate)
        return rule.fault(decisions) is None

    def schedule(self, candidate: Candidate) -> s_tir.Schedule:
        """The function with the decisions noted on it, and the trace that a record stores."""
        sch = s_tir.Schedule(self.mod)
        rule, decisions = self.read(candidate)
        rule.sample(sch, decisions)
        sch.enter_postproc()
        return sch

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """Those with one or two decisions moved a step, valid or not. Some moves pay in pairs."""
        choices = self.rules[candidate.rule].choices().values()
        moves = [
            (place, values[step])
            for place, (values, now) in enumerate(zip(choices, candidate.values, strict=True))
            for step in (values.index(now) - 1, values.index(now) + 1)
            if 0 <= step < len(values)
        ]
        pairs = (pair for pair in combinations(moves, 2) if pair[0][0] != pair[1][0])
        for changes in map(dict, (*zip(moves), *pairs)):
            moved = tuple(changes.get(place, now) for place, now in enumerate(candidate.values))
            yield Candidate(candidate.rule, moved)

    def features(self, candidate: Candidate) -> list[float]:
        """What a cost model sees. First is a guess at the log of the time, over the default's."""
        rule, decisions = self.read(candidate)
        features = [self._guess(candidate), list(self.rules).index(rule.name)]
        features += rule.features(decisions)
        return (features + [0.0] * FEATURES)[:FEATURES]

    def _guess(self, candidate: Candidate) -> float:
        rule, decisions = self.read(candidate)
        default = rule.default()
        steps = sum(
            abs(values.index(decisions[name]) - values.index(default[name]))
            for name, values in rule.choices().items()
        )
        if isinstance(rule, CudaRule) and isinstance(self.first, CudaRule):
            cycles = self.first.planned(self.first.default()).cycles()
            return log(rule.planned(decisions).cycles() / cycles) + 0.002 * steps
        return 0.03 * steps


def survey(func: Any, target: Any) -> dict[Candidate, list[float]]:
    """The features of each promising candidate; of a huge rule, of a sample and its default."""
    space, found = Space(rules_for(func, target)), {}
    for rule in space.rivals():
        choices, draw = rule.choices(), random.Random(0).choice
        drawn = (tuple(map(draw, choices.values())) for _ in range(_MOST_SURVEYED))
        is_huge = prod(map(len, choices.values())) > _MOST_SURVEYED
        default = space.candidate(rule.name, rule.default()).values
        for values in (default, *(drawn if is_huge else product(*choices.values()))):
            decisions = dict(zip(choices, values, strict=True))
            if rule.fault(decisions) is None and rule.is_promising(decisions):
                candidate = Candidate(rule.name, values)
                found[candidate] = space.features(candidate)
    return found
