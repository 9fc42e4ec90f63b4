"""The times of candidate kernels on random layers, to which the corrections are fitted."""

import csv
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cases import Case

H100_TIMES = Path(__file__).with_name("h100_times.csv.xz")


class Timed(NamedTuple):
    case: Case
    rule: str
    decisions: dict[str, int]
    microseconds: float


def append_times(path: Path, times: Iterable[Timed]) -> None:
    """A row for each: M, N, K, the weights' format, the rule, its decisions, and the time."""
    with lzma.open(path, "at", newline="") as file:
        for case, rule, decisions, microseconds in times:
            listed = " ".join(f"{name}={value}" for name, value in decisions.items())
            row = case.m, case.n, case.k, case.weight, rule, listed, f"{microseconds:.4g}"
            csv.writer(file).writerow(row)


def read_times(path: Path) -> list[Timed]:
    with lzma.open(path, "rt", newline="") as file:
        return [
            Timed(
                Case(int(m), int(n), int(k), "bfloat16", weight or None),
                rule,
                {name: int(value) for name, value in (one.split("=") for one in listed.split())},
                float(microseconds),
            )
            for m, n, k, weight, rule, listed, microseconds in csv.reader(file)
        ]
