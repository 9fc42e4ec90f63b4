"""More kernels for rows with no bound, since whole tiles fill the chip only at some counts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import numpy as np

from ..cuda.kernel import Kernel
from ..rule import Alternative, Decisions

Cost = Callable[[Kernel], float]

_MOST_ALTERNATIVES = 2
_LEAST_GAIN = 0.02  # on average, for the half second that compiling a kernel takes
_HANDICAP = 1.02  # against an alternative, so that a tie makes no range
_SAMPLES = 24
_STEP = 32  # every candidate's tile has a multiple of so many rows
_MOST_ROWS = 8192  # beyond, a last partial wave hardly matters


def alternatives_to(
    main: Kernel, candidates: Iterable[tuple[Kernel, Decisions]], cost: Cost, above: int
) -> list[Alternative]:
    """The few candidates that best make up for `main` beyond so many rows, and where they do."""
    by_tile = {}  # the pipelines of one tile rank alike at any number of rows
    for kernel, decisions in sorted(candidates, key=lambda pair: -cost(pair[0])):
        plan = kernel.plan
        by_tile[plan.matmul, plan.block_a, plan.block_b, plan.tiling.split_k] = kernel, decisions
    kernels, decided = zip(*by_tile.values(), strict=True)
    # Whatever the model says, a tuned kernel is the best at the rows that it was timed with.
    trust = min(1, min(map(cost, kernels)) / cost(main))

    def log_costs(others: Sequence[Kernel], counts: Sequence[int]) -> np.ndarray:
        table = [trust * _costs(main, cost, counts)]
        return np.log(table + [_HANDICAP * _costs(one, cost, counts) for one in others])

    ends = range(above // _STEP * _STEP + _STEP, _MOST_ROWS + 1, _STEP)
    samples = np.geomspace(ends[0], ends[-1], _SAMPLES, dtype=int).tolist()
    chosen = _best_additions(log_costs(kernels, samples))
    winners = log_costs([kernels[n] for n in chosen], ends).argmin(0)
    ranges: dict[int, list[tuple[int, int | None]]] = {}
    for winner, run in groupby(zip(winners, ends, strict=True), key=lambda pair: pair[0]):
        *_, (_, end) = run
        ranges.setdefault(winner, []).append((above + 1, end if end < _MOST_ROWS else None))
        above = end
    return [Alternative(decided[chosen[n - 1]], tuple(ranges[n])) for n in ranges if n]


def _costs(kernel: Kernel, cost: Cost, counts: Sequence[int]) -> np.ndarray:
    """At each number of rows. Those that make as many blocks cost the same."""
    kernels = [kernel.with_rows(count) for count in counts]
    known = {blocks: cost(one) for blocks, one in {x.blocks: x for x in kernels}.items()}
    return np.array([known[one.blocks] for one in kernels])


def _best_additions(log_costs: np.ndarray) -> list[int]:
    """Which of the rows after the first, in turn, most lower the mean of the best so far."""
    best, others, chosen = log_costs[0], log_costs[1:], []
    for _ in range(_MOST_ALTERNATIVES):
        gains = np.maximum(best - others, 0).mean(1)
        if gains.max() < _LEAST_GAIN:
            break
        chosen.append(int(gains.argmax()))
        best = np.minimum(best, others[chosen[-1]])
    return chosen
