"""Tunes random layers on this machine's GPU, and compares each one's default with the best.

python benchmarks/survey.py --seed 1 [--shapes 30] [--times benchmarks/h100_times.csv.xz]

The times that --times adds are for fit_corrections.py. A seed whose shapes went there no longer
tests the defaults.
"""

import argparse
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from math import exp, inf, log
from pathlib import Path
from random import Random
from statistics import geometric_mean
from time import monotonic

import tvm
from cases import REPACKED, Case
from survey_times import Timed, append_times

from tvm_numerics.schedules.selection import rules_for
from tvm_numerics.tuning.measuring import Bench
from tvm_numerics.tuning.search import Search
from tvm_numerics.tuning.space import Space
from tvm_numerics.tuning.summary import summary
from tvm_numerics.tuning.trials import run_trials

_N, _K = (1280, 30000), (1024, 16384)
_MOST_WEIGHTS, _MOST_PRODUCTS = 1e8, 9e10


def random_cases(seed: int, rows: tuple[int, int]) -> Iterator[Case]:
    """Sizes are spread evenly over their logs. The kinds of weights take turns."""
    random = Random(seed)

    def size(low: int, high: int, unit: int) -> int:
        return round(exp(random.uniform(log(low), log(high))) / unit) * unit

    for weight in cycle(("mxfp4", REPACKED, None)):
        m = n = k = _MOST_WEIGHTS
        while n * k > _MOST_WEIGHTS or m * n * k > _MOST_PRODUCTS:
            m, n, k = size(*rows, 1), size(*_N, 128), size(*_K, 256)
        yield Case(m, n, k, "bfloat16", weight)


def times_of(case: Case, search: Search) -> Iterator[Timed]:
    for candidate, seconds in search.times.items():
        yield Timed(case, candidate.rule, search.space.read(candidate)[1], seconds * 1e6)


def verdict(searches: list[Search]) -> str:
    ratios = [
        one.times[one.untuned] / one.best_seconds for one in searches if one.untuned in one.times
    ]
    return (
        f"{sum(ratio <= 1.1 for ratio in ratios)} of {len(searches)} defaults are within 10% of the"
        f" best; the mean is {geometric_mean(ratios):.3f} and the worst {max(ratios):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", type=int, default=30)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--rows", type=int, nargs=2, default=(1, 4096), help="the range of M")
    parser.add_argument("--trials", type=int, default=48, help="for each shape")
    parser.add_argument("--seconds", type=int, help="the time limit, shared among the shapes")
    parser.add_argument("--times", type=Path, help="a file to which every trial's time is added")
    options = parser.parse_args()
    deadline, target = monotonic() + (options.seconds or inf), tvm.target.Target.from_device("cuda")
    searches = {
        case: Search(Space(rules_for(case.func(), target)), options.trials, {})
        for case in islice(random_cases(options.seed, options.rows), options.shapes)
    }
    with closing(run_trials([*searches.values()], Bench(target), deadline)) as trials:
        for _ in trials:
            pass
    if options.times:
        append_times(options.times, (one for pair in searches.items() for one in times_of(*pair)))
    print(*summary([*searches.values()]), verdict([*searches.values()]), sep="\n")


if __name__ == "__main__":
    main()
