"""Chooses the next candidates of one problem, from what has been measured so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import inf
from typing import Any

from ..schedules.records import FAILED_SECONDS, recorded_decisions, replays, seconds_of
from .evolution import Evolution
from .seeds import near_candidates, untuned_candidate
from .space import Candidate, Space

_HOPELESS = 8  # failures without one success
_BARREN_ROUNDS = 3  # in a row that bring no new candidate, after which a space counts as used up


class Search:
    """Known good candidates come first, and then those of MetaSchedule's evolutionary search."""

    def __init__(
        self, space: Space, max_trials: float, records: Mapping[str, Sequence[Any]], seed: int = 0
    ) -> None:
        """`records` are those of earlier runs, by problem. What they measured is not repeated."""
        self.space, self.max_trials = space, max_trials
        self.started = self.finished = 0
        self.errors: list[str] = []
        self.times: dict[Candidate, float] = {}
        self._records, self._seed = records, seed
        self.preferred: list[Candidate] = []  # a caller's own first candidates
        self._barren_rounds = 0
        self._taken = self._resume()
        self.best_seconds = min(self.times.values(), default=inf)

    @cached_property
    def untuned(self) -> Candidate:
        """The kernel to beat."""
        return untuned_candidate(self.space)

    def seeds(self) -> list[Candidate]:
        """The first candidates."""
        near = near_candidates(self.space, self._records)
        return self._take([*self.preferred, self.untuned, self.space.default(), *near])

    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` more candidates."""
        if self.started >= self.max_trials or (len(self.errors) >= _HOPELESS and not self.times):
            return []
        while self._barren_rounds < _BARREN_ROUNDS:
            self._evolution.learn(self.times)
            # The strategy cannot be told of seeds or of earlier runs, so it may name those again.
            best = self._evolution.best(len(self._taken) + count)
            if new := [one for one in best if one not in self._taken]:
                self._barren_rounds = 0
                return self._take(new[:count])
            self._barren_rounds += 1
        return []

    def report(self, candidate: Candidate, seconds: float, error: str | None) -> None:
        """Learn a trial's outcome."""
        self.finished += 1
        if error is None:
            self.times[candidate] = seconds
            self.best_seconds = min(self.best_seconds, seconds)
        else:
            self.errors.append(error)

    @cached_property
    def _evolution(self) -> Evolution:
        return Evolution(self.space, self._seed)

    def _resume(self) -> set[Candidate]:
        tried = set()
        for record in filter(replays, self._records.get(self.space.problem, ())):
            if (noted := recorded_decisions(record)) and (one := self.space.nearest(*noted)):
                tried.add(one)
                if (seconds := seconds_of(record)) < FAILED_SECONDS:
                    self.times[one] = min(seconds, self.times.get(one, inf))
        # If nothing ever ran, the machine was more likely at fault than the candidates.
        return tried if self.times else set()

    def _take(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        taken = []
        for candidate in candidates:
            if candidate not in self._taken and self.started < self.max_trials:
                self._taken.add(candidate)
                self.started += 1
                taken.append(candidate)
        return taken
