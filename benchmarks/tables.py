"""Prints the tables of docs/performance.md from the results that `matmul.py --json` wrote.

python benchmarks/tables.py results.json
"""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from statistics import geometric_mean

from cases import SUITES, Case, by_layer
from kernels import (
    CUBLAS,
    HUMMING,
    MMA_SYNC,
    OURS,
    OURS_DYNAMIC,
    OURS_REPACKED,
    READ_ONLY,
    STOCK,
    weight_bytes,
)
from table_text import table

# For each case and contender: the fields of a harness.Result.
Results = dict[Case, dict[str, dict[str, float]]]
LAYOUTS = {"checkpoint": OURS, "repacked": OURS_REPACKED}
# Parts of the MXFP4 suite, and the peer for each.
COMPARISONS: dict[str, tuple[str, Callable[[Case], bool]]] = {
    "M <= 16, against Humming": (HUMMING, lambda case: case.m <= 16),
    "the same, on layers under 15 MB": (HUMMING, lambda c: c.m <= 16 and weight_bytes(c) < 15e6),
    "M = 1, against stock TVM": (STOCK, lambda case: case.m == 1),
    "M = 1, against cuBLAS on bfloat16 weights": (CUBLAS, lambda case: case.m == 1),
    "M = 2048, against the same": (CUBLAS, lambda case: case.m == 2048),
    "M <= 16 on layers over 60 MB, against a kernel that only reads the weights": (
        READ_ONLY,
        lambda case: case.m <= 16 and weight_bytes(case) > 60e6,
    ),
}


def load(path: Path) -> Results:
    names = [field.name for field in fields(Case)]
    return {Case(*map(entry.pop, names)): entry for entry in json.loads(path.read_text())}


def speed(results: Results, case: Case, name: str, peer: str) -> float:
    return results[case][peer]["microseconds"] / results[case][name]["microseconds"]


class Report:
    """The tables of a suite that ran to its end."""

    def __init__(self, suite: str, results: Results) -> None:
        self.suite, self.cases, self.results = suite, SUITES[suite], results

    def __str__(self) -> str:
        tables = {
            "mxfp4": self._mxfp4,
            "mxfp8": self._mxfp8,
            "wide": self._wide,
            "dynamic": self._dynamic,
        }
        lines = tables.get(self.suite, self._dense)()
        return "\n".join([f"\n### {self.suite}\n", *lines, *self._worst(), *self._contenders()])

    def _mxfp4(self) -> Iterator[str]:
        means = {f"mean speed, {layout}": name for layout, name in LAYOUTS.items()}
        yield from self._layers(self.cases, list(LAYOUTS.values()), means)
        rows = [
            [label, *(self._mean(filter(takes, self.cases), x, peer) for x in LAYOUTS.values())]
            for label, (peer, takes) in COMPARISONS.items()
        ]
        yield from table(["Speed", *map(str.title, LAYOUTS)], rows)

    def _mxfp8(self) -> list[str]:
        return self._layers(self.cases, [OURS], {"mean speed": OURS})

    def _wide(self) -> list[str]:
        return self._layers(self.cases, [OURS], {"mean speed": OURS}, names_work=True)

    def _dynamic(self) -> list[str]:
        means = {"mean speed, dynamic": OURS_DYNAMIC, "mean speed, static": OURS}
        return self._layers(self.cases, list(means.values()), means, names_work=True)

    def _dense(self) -> Iterator[str]:
        cubes = [case for case in self.cases if case.m == case.n == case.k]
        names = OURS, CUBLAS, MMA_SYNC, STOCK
        rows = [[case.dtype, case.m, *(self._time(case, n) for n in names)] for case in cubes]
        yield from table(
            ["Type", "M = N = K", "Ours", "cuBLAS", "Ours, mma.sync only", "Stock TVM"], rows
        )
        if layers := [case for case in self.cases if case not in cubes]:
            yield from self._layers(layers, [OURS], {"mean speed": OURS})

    def _layers(
        self, cases: list[Case], ours: list[str], means: dict[str, str], names_work: bool = False
    ) -> list[str]:
        """A row for each layer and a column for each M. A cell's last time is the peer's."""
        layers = by_layer(cases)
        rows = [
            [layer[0].work] * names_work
            + [f"{layer[0].n} x {layer[0].k}"]
            + [" / ".join(self._time(c, name) for name in (*ours, self._peer(c))) for c in layer]
            for layer in layers
        ]
        for label, name in means.items():
            speeds = [f"**{self._mean(column, name)}**" for column in zip(*layers, strict=True)]
            rows.append([f"**{label}**", *[""] * names_work, *speeds])
        return table(["Work"] * names_work + ["N x K", *(f"M = {c.m}" for c in layers[0])], rows)

    def _worst(self) -> Iterator[str]:
        for name in LAYOUTS.values():
            speeds = {c: self._speed(c, name) for c in self.cases if name in self.results[c]}
            for case in sorted(speeds, key=speeds.get)[:3]:
                shape = f"{case.m} x {case.n} x {case.k}"
                yield f"- among the worst of {name}: {case.work}, {shape}, at {speeds[case]:.2f}"

    def _contenders(self) -> Iterator[str]:
        results = [self.results[case] for case in self.cases]
        for name in dict.fromkeys(name for result in results for name in result):
            own = [result[name] for result in results if name in result]
            host = geometric_mean(one["host_microseconds"] for one in own)
            error = max(one["error"] for one in own)
            yield f"- {name}: an eager call takes the host {host:.0f} us; worst error {error:.1e}"

    def _peer(self, case: Case) -> str:
        return next(name for name in (HUMMING, READ_ONLY, CUBLAS) if name in self.results[case])

    def _time(self, case: Case, name: str) -> str:
        result = self.results[case].get(name)
        return f"{result['microseconds']:.1f}" if result else ""

    def _speed(self, case: Case, name: str, peer: str | None = None) -> float:
        return speed(self.results, case, name, peer or self._peer(case))

    def _mean(self, cases: Iterable[Case], name: str, peer: str | None = None) -> str:
        return f"{geometric_mean(self._speed(case, name, peer) for case in cases):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    results = load(parser.parse_args().results)
    for suite, cases in SUITES.items():
        if set(cases) <= results.keys():
            print(Report(suite, results))


if __name__ == "__main__":
    main()
