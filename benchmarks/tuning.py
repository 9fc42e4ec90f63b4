"""Tunes one matmul on this machine's GPU, and prints the best time against the time spent.

python benchmarks/tuning.py 16 4096 4096 --weight mxfp4 --seconds 600 --cold
"""

import argparse
from contextlib import closing
from math import inf
from pathlib import Path
from time import monotonic

import tvm

import tvm_numerics as tn
from tvm_numerics.schedules import records
from tvm_numerics.tuning.measuring import Bench
from tvm_numerics.tuning.problems import spaces_in
from tvm_numerics.tuning.search import Search
from tvm_numerics.tuning.summary import summary
from tvm_numerics.tuning.trials import run_trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for extent in "mnk":
        parser.add_argument(extent, type=int)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--weight")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--cores", type=int, help="that build candidates; by default all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cold", action="store_true", help="start without the shipped records")
    options = parser.parse_args()
    if options.cold:
        records.TUNE_LOGS = Path(__file__).parent / "no records"
    func = tn.matmul(options.m, options.n, options.k, options.dtype, options.weight)
    start, target = monotonic(), tvm.target.Target.from_device(options.device)
    (space,) = spaces_in(func, target)
    search, history = Search(space, inf, {}), []
    bench = Bench(target, workers=options.cores)
    with closing(run_trials([search], bench, start + options.seconds)) as trials:
        for trial in trials:
            elapsed = monotonic() - start
            prefix = f"{elapsed:6.1f} s  trial {search.finished:4}"
            if trial.error:
                print(f"{prefix}  FAILED {trial.candidate}: {trial.error[-600:]}", flush=True)
            elif trial.seconds == search.best_seconds:
                history.append((elapsed, trial.seconds))
                print(f"{prefix}  {trial.seconds * 1e6:9.2f} us  {trial.candidate}", flush=True)
    print(*summary([search]), sep="\n")
    # Until the limit, a search goes the same way whatever the limit is.
    for limit in (options.seconds / 10, options.seconds / 4, options.seconds / 2):
        best = min((seconds for elapsed, seconds in history if elapsed <= limit), default=inf)
        print(f"After {limit:.0f} s: {best / search.best_seconds - 1:.1%} above the final time")
    spent = monotonic() - start
    print(f"{search.finished} trials in {spent:.1f} s, {len(search.errors)} failed")


if __name__ == "__main__":
    main()
