"""Chooses the next candidates of one problem, from what has been measured so far."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from ..schedules.records import FAILED_SECONDS, recorded_decisions, replays, seconds_of
from .seeds import near_candidates, untuned_candidate
from .space import Candidate, Space

_FEWEST_TO_LEARN_FROM = 6
_CLIMBERS = 3  # the best candidates, whose neighbours are tried even if they look unpromising
_WILDCARDS = 64  # of the best-looking candidates, among which one trial in eight is drawn
_HOPELESS = 8  # failures without one success
_TREES = 48
_BOOSTING = {"max_depth": 4, "eta": 0.2, "base_score": 0, "tree_method": "exact", "nthread": 1}


class Search:
    """Ranks candidates by the rule's guess, which XGBoost corrects as times come in."""

    def __init__(
        self, space: Space, max_trials: float, records: Mapping[str, Sequence[Any]], seed: int = 0
    ) -> None:
        """`records` are those of earlier runs, by problem. What they measured is not repeated."""
        self.space, self.max_trials = space, max_trials
        self.started = self.finished = 0
        self.errors: list[str] = []
        self.times: dict[Candidate, float] = {}
        self._records, self._random = records, random.Random(seed)
        self.preferred: list[Candidate] = []  # a caller's own first candidates
        self._features: dict[Candidate, list[float]] = {}
        self._around: dict[Candidate, set[Candidate]] = {}
        self._invalid: set[Candidate] = set()
        self._taken = self._resume()
        self.best_seconds = min(self.times.values(), default=inf)

    @cached_property
    def untuned(self) -> Candidate:
        """The kernel to beat."""
        return untuned_candidate(self.space)

    def add_survey(self, features: Mapping[Candidate, list[float]]) -> None:
        """Learn of candidates."""
        self._features.update(features)

    def seeds(self) -> list[Candidate]:
        """The first candidates, which need no survey."""
        near = near_candidates(self.space, self._records)
        return self._take([*self.preferred, self.untuned, self.space.default(), *near])

    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` more candidates. If there is none, a later result may still bring some."""
        if self.started >= self.max_trials or (len(self.errors) >= _HOPELESS and not self.times):
            return []
        leaders = sorted(self.times, key=self.times.__getitem__)
        # Once all else has been tried, the search spreads from the slower candidates too.
        for rank, leader in enumerate(leaders):
            if leader not in self._around:
                if rank >= _CLIMBERS and len(self._untried()) >= count:
                    break
                self._around[leader] = set(filter(self._admit, self.space.neighbours(leader)))
        ranked, around = self._ranked(self._untried()), self._around[leaders[0]] if leaders else ()
        picks: list[Candidate] = []
        while ranked and len(picks) < count:
            # Trees rank whole regions alike, so half of the trials climb from the best time.
            turn = (self.started + len(picks)) % 8
            if turn == 7:
                pick = self._random.choice(ranked[:_WILDCARDS])
            elif turn % 2 == 0:
                pick = next((one for one in ranked if one in around), ranked[0])
            else:
                pick = ranked[0]
            ranked.remove(pick)
            picks.append(pick)
        return self._take(picks)

    def report(self, candidate: Candidate, seconds: float, error: str | None) -> None:
        """Learn a trial's outcome."""
        self.finished += 1
        if error is None:
            self.times[candidate] = seconds
            self.best_seconds = min(self.best_seconds, seconds)
        else:
            self.errors.append(error)

    def _resume(self) -> set[Candidate]:
        tried = set()
        for record in filter(replays, self._records.get(self.space.problem, ())):
            if (noted := recorded_decisions(record)) and (one := self.space.nearest(*noted)):
                tried.add(one)
                if (seconds := seconds_of(record)) < FAILED_SECONDS:
                    self.times[one] = min(seconds, self.times.get(one, inf))
        # If nothing ever ran, the machine was more likely at fault than the candidates.
        return tried if self.times else set()

    def _untried(self) -> list[Candidate]:
        return [one for one in self._features if one not in self._taken]

    def _take(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        taken = []
        for candidate in candidates:
            if candidate not in self._taken and self.started < self.max_trials:
                self._taken.add(candidate)
                self.started += 1
                taken.append(candidate)
        return taken

    def _admit(self, candidate: Candidate) -> bool:
        """Whether a candidate is valid; if so, it has features from now on."""
        if candidate not in self._features and candidate not in self._invalid:
            if self.space.is_valid(candidate):
                self._features[candidate] = self.space.features(candidate)
            else:
                self._invalid.add(candidate)
        return candidate in self._features

    def _ranked(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        if not candidates:
            return []
        features = np.array([self._features[one] for one in candidates], np.float32)
        scores = features[:, 0]
        if len(self.times) >= _FEWEST_TO_LEARN_FROM:
            scores = scores + self._corrections(features)
        return [candidates[number] for number in np.argsort(scores, kind="stable")]

    def _corrections(self, features: np.ndarray) -> np.ndarray:
        import xgboost  # takes a quarter of a second, which compiling need not pay

        known = np.array([self._features[one] for one in filter(self._admit, self.times)])
        slowness = np.log(np.array(list(self.times.values())) / self.best_seconds)
        errors = slowness - known[:, 0]
        # It is among the fast candidates that the order matters.
        data = xgboost.DMatrix(
            known, errors - np.median(errors), weight=np.exp(-slowness), nthread=1
        )
        return np.asarray(xgboost.train(_BOOSTING, data, _TREES).inplace_predict(features))
