"""`tn.tune`."""

from __future__ import annotations

import os
from contextlib import closing
from math import inf
from numbers import Real
from pathlib import Path
from tempfile import mkdtemp
from time import monotonic
from typing import Any

from tqdm import tqdm

from ..descriptions.arguments import require_integer
from ..schedules.records import records_by_problem
from ..targets import as_target
from .database import Records
from .measuring import Bench
from .problems import spaces_in
from .search import Search
from .summary import summary
from .trials import run_trials

_TRIALS = 64
_BAR = "tuning {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def tune(
    func: Any,
    target: Any,
    max_trials: int | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    *,
    seconds: float | None = None,
    rpc: Any = None,
    workers: int | None = None,
    progress: bool = True,
    seed: int = 0,
) -> Any:
    """Search for the fastest kernels, and return the database for `with db: tvm.compile(...)`.

    `func` is a PrimFunc or a model. Each of its problems gets up to `max_trials` new trials: by
    default 64, or as many as fit if `seconds` limits the whole run. Records are added to those in
    `work_dir`. `rpc`, an RPCConfig, measures on a tracker's devices. `workers` processes build.
    """
    start, limit, target = monotonic(), _time_limit(seconds), as_target(target)
    trials: float = _TRIALS if limit == inf else inf
    if max_trials is not None:
        trials = require_integer("max_trials", max_trials, minimum=1)
    if workers is not None:
        workers = require_integer("workers", workers, minimum=1)
    spaces, bench = spaces_in(func, target), Bench(target, rpc, workers)
    folder = Path(mkdtemp(prefix="tvm-numerics-") if work_dir is None else work_dir)
    folder.mkdir(parents=True, exist_ok=True)
    database = Records(folder)
    records = records_by_problem(database)
    searches = [Search(space, trials, records, seed) for space in spaces]
    workloads = {space: database.commit_workload(space.mod) for space in spaces}
    with (
        tqdm(total=1.0, bar_format=_BAR, mininterval=1, disable=not progress) as bar,
        closing(run_trials(searches, bench, start + limit)) as outcomes,
    ):
        for count, trial in enumerate(outcomes, 1):
            database.commit_tuning_record(trial.record(workloads[trial.search.space]))
            failed = sum(len(search.errors) for search in searches)
            bar.set_postfix_str(f"{count} trials, {failed} failed", refresh=False)
            share = max(count / (trials * len(searches)), (monotonic() - start) / limit)
            bar.update(min(share, 0.99) - bar.n)
        bar.update(1 - bar.n)
    if progress:
        print("\n".join(summary(searches)))
    for search in searches:
        if search.errors and not search.times:
            raise RuntimeError(f"every trial of {search.space.problem} failed: {search.errors[0]}")
    return database


def _time_limit(seconds: Any) -> float:
    if seconds is None:
        return inf
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ValueError(f"seconds={seconds!r} must be a number above 0")
    return float(seconds)
