"""What MetaSchedule's own `tune_tir` and `tune_relax` need to tune with our rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from math import inf
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any

import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from ..schedules.selection import rules_for
from ..targets import as_target
from .measuring import Bench
from .plugins import search_parts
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
        yield search_parts() | {
            "builder": _Builder(bench, modules),
            "runner": _Runner(bench, modules),
            "num_trials_per_iter": _BATCH,
        }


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
