"""Keeps the builders and the device busy with the candidates of several searches."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from math import inf
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..schedules.records import FAILED_SECONDS
from .measuring import Bench, DevicesLost
from .reference import Expected
from .search import Search
from .space import Candidate

_BATCH = 8  # trials of one problem in a row: the device must load each problem's arguments
_SPARE_JOBS = 6  # beyond one for each builder, so that none waits for the device or the search


@dataclass(frozen=True)
class Trial:
    """A candidate that was timed and found right, or else has an `error`."""

    search: Search
    candidate: Candidate
    trace: Any
    seconds: float = FAILED_SECONDS
    error: str | None = None

    def record(self, workload: Any) -> Any:
        """As MetaSchedule stores it."""
        space = self.search.space
        tensors = [one for one in space.samples if one.kind != "scalar"]
        infos = [ms.arg_info.TensorInfo(one.dtype, one.shape) for one in tensors]
        return ms.database.TuningRecord(self.trace, workload, [self.seconds], space.target, infos)


def run_trials(
    searches: Sequence[Search], bench: Bench, deadline: float = inf
) -> Generator[Trial, None, None]:
    """Each trial as it ends, until the searches are done or `time.monotonic()` is at `deadline`.

    The problems advance together, so all have had their share when time runs out. Closes the bench.
    """
    slots = bench.builders.count + (0 if bench.shares_cores else _SPARE_JOBS)
    with ThreadPoolExecutor(2 * slots + 2) as threads:
        try:
            yield from _Scheduler(searches, bench, threads, slots).run(deadline)
        finally:
            bench.close()


class _Scheduler:
    """Each job is a thread that waits for workers. Searches change in the calling thread only."""

    def __init__(
        self, searches: Sequence[Search], bench: Bench, threads: ThreadPoolExecutor, slots: int
    ) -> None:
        self.searches, self.bench, self.threads, self.slots = searches, bench, threads, slots
        self.expected: dict[Search, Future[Expected]] = {}
        self.running: set[Future[Any]] = set()
        self.waiting: deque[tuple[Search, Candidate]] = deque()

    def run(self, deadline: float) -> Iterator[Trial]:
        self._start_jobs(deadline)
        most = min(self.bench.builders.count, sum(search.max_trials for search in self.searches))
        self.bench.warm_up(self.threads, int(most) - len(self.running))
        while self.running and monotonic() < deadline:
            timeout = None if deadline == inf else max(0, deadline - monotonic())
            done, self.running = wait(self.running, timeout, FIRST_COMPLETED)
            for job in done:
                if job not in self.expected.values():
                    trial = job.result()
                    trial.search.report(trial.candidate, trial.seconds, trial.error)
                    yield trial
            # A CPU is timed while nothing builds, so there the builds go in batches.
            if not (self.bench.shares_cores and self.running):
                self._start_jobs(deadline)

    def _start_jobs(self, deadline: float) -> None:
        with self.bench.computing():
            while len(self.running) < self.slots and monotonic() < deadline and self._start_job():
                pass

    def _start_job(self) -> bool:
        """False if there is nothing to do until some job ends."""
        for search in [] if self.waiting else sorted(self.searches, key=_progress):
            if search not in self.expected:
                self._open(search)
                return True
            self.waiting += [(search, candidate) for candidate in search.propose(_BATCH)]
            if self.waiting:
                break
        if not self.waiting:
            return False
        search, candidate = self.waiting.popleft()
        sch = search.space.schedule(candidate)
        self._submit(self._trial, search, candidate, sch.mod, sch.trace)
        return True

    def _open(self, search: Search) -> None:
        space = search.space
        self.waiting += [(search, candidate) for candidate in search.seeds()]
        self.expected[search] = self._submit(
            self.bench.expect, space, space.schedule(search.untuned).mod
        )

    def _submit(self, *job: Any) -> Future[Any]:
        self.running.add(future := self.threads.submit(*job))
        return future

    def _trial(self, search: Search, candidate: Candidate, mod: Any, trace: Any) -> Trial:
        try:
            with TemporaryDirectory(prefix="tvm-numerics-") as folder:
                path, expected = self.bench.build(mod, folder), self.expected[search].result()
                seconds = self.bench.checked_seconds(
                    path, search.space, expected, search.best_seconds
                )
        except DevicesLost:
            raise
        except Exception as error:  # whatever a candidate does, the search goes on
            return Trial(search, candidate, trace, error=f"{type(error).__name__}: {error}")
        return Trial(search, candidate, trace, seconds)


def _progress(search: Search) -> tuple[float, int]:
    return search.started / search.max_trials, len(search.times) + search.started
