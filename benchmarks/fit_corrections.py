"""Fits the networks that correct the CUDA rules' modelled cycles. Needs no GPU.

python benchmarks/fit_corrections.py [--check]

Run it after any change to a kernel's `cycles`, to its resources or to `traits_of`.
"""

import argparse
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields
from itertools import groupby, product

import numpy as np
import tvm
from cases import REPACKED
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler
from survey_times import H100_TIMES, Timed, read_times

from tvm_numerics.schedules.cuda.correction import CORRECTIONS, traits_of
from tvm_numerics.schedules.selection import rules_for

CHIP = "sm_90"
# The weights that each rule's network serves. float16 has the kernels of bfloat16, which was timed.
RULES = {
    "few_rows": ("mxfp4", REPACKED, "mxfp8_e4m3", "nvfp4"),
    "warpgroups": ("mxfp4", REPACKED, "bfloat16", "float16"),
}
_HIDDEN, _PENALTY, _LAPS, _ITERATIONS = (32, 16), 10, 4, 200
_GAIN = 10  # brings the errors to the size of the network's first outputs
_FOCUS = 5  # a kernel counts by its speed, as a share of the best one's, to this power
# Several networks choose better for few rows. For wgmma, their mean favours blocks that pile up.
_NETWORKS = {"few_rows": 4, "warpgroups": 1}
_FOLDS = 4


@dataclass(frozen=True)
class Table:
    """One rule's kernels, a row each."""

    traits: np.ndarray
    cycles: np.ndarray  # this and the time are natural logs
    time: np.ndarray
    problem: np.ndarray
    family: np.ndarray  # problems that differ in N alone

    def rows(self, chosen: np.ndarray) -> "Table":
        return Table(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def slowdown(self) -> np.ndarray:
        """Each time over the best of its problem."""
        best = np.full(self.problem.max() + 1, np.inf)
        np.minimum.at(best, self.problem, self.time)
        return np.exp(self.time - best[self.problem])

    def slowdown_of_first(self, guess: np.ndarray) -> np.ndarray:
        """That of the kernel which a guess at the time puts first, for each problem."""
        order = np.argsort(guess)
        return self.slowdown()[order[np.unique(self.problem[order], return_index=True)[1]]]


def traits_of_problem(times: list[Timed]) -> list[dict[str, float]]:
    target = tvm.target.Target({"kind": "cuda", "arch": CHIP})
    rules = {rule.name: rule for rule in rules_for(times[0].case.func(), target)}
    return [traits_of(rules[one.rule].planned(one.decisions)) for one in times]


def table_of(times: list[Timed]) -> tuple[list[str], Table]:
    """The traits' names, and the table."""
    problems = [list(group) for _, group in groupby(times, lambda one: one.case)]
    with ProcessPoolExecutor() as pool:
        traits = [
            row for rows in pool.map(traits_of_problem, problems, chunksize=8) for row in rows
        ]
    families = [f"{one.case.m} {one.case.k} {one.case.weight}" for one in times]
    return list(traits[0]), Table(
        np.array([list(row.values()) for row in traits]),
        np.log(2) * np.array([row["log_cycles"] for row in traits]),
        np.log([one.microseconds for one in times]),
        np.repeat(np.arange(len(problems)), [len(one) for one in problems]),
        np.unique(families, return_inverse=True)[1],
    )


def fitted(table: Table, seed: int) -> tuple[StandardScaler, MLPRegressor]:
    """Only the order within a problem matters, so each lap gives each problem its own level."""
    scaler, weight = StandardScaler().fit(table.traits), table.slowdown() ** -_FOCUS
    inputs, error = scaler.transform(table.traits), _GAIN * (table.time - table.cycles)
    problem = np.unique(table.problem, return_inverse=True)[1]
    network = MLPRegressor(
        hidden_layer_sizes=_HIDDEN,
        activation="tanh",
        solver="lbfgs",
        alpha=_PENALTY,
        max_iter=_ITERATIONS,
        warm_start=True,
        random_state=seed,
    )
    left = error
    for _ in range(_LAPS):
        levels = np.bincount(problem, weight * left) / np.bincount(problem, weight)
        network.fit(inputs, error - levels[problem], sample_weight=weight / weight.mean())
        left = error - network.predict(inputs)
    return scaler, network


def layers_of(scaler: StandardScaler, network: MLPRegressor) -> list[tuple[np.ndarray, np.ndarray]]:
    """With the scaling of the inputs and of the output folded in."""
    matrices, biases = list(network.coefs_), list(network.intercepts_)
    matrices[0] = matrices[0] / scaler.scale_[:, None]
    biases[0] = biases[0] - scaler.mean_ @ matrices[0]
    matrices[-1], biases[-1] = matrices[-1] / _GAIN, biases[-1] / _GAIN
    return [(matrix, bias[None]) for matrix, bias in zip(matrices, biases, strict=True)]


def stored_layers(rule: str, table: Table) -> list:
    """For each layer, the matrices and the biases of all the networks."""
    networks = [layers_of(*fitted(table, seed)) for seed in range(_NETWORKS[rule])]
    return [
        [np.round(stack, 4).tolist() for stack in zip(*layer, strict=True)]
        for layer in zip(*networks, strict=True)
    ]


def cross_check(rule: str, table: Table) -> None:
    """Each family is ranked by networks that were fitted without it."""
    corrected = table.cycles.copy()
    for fold, seed in product(range(_FOLDS), range(_NETWORKS[rule])):
        is_held = table.family % _FOLDS == fold
        scaler, network = fitted(table.rows(~is_held), seed)
        guess = network.predict(scaler.transform(table.traits[is_held]))
        corrected[is_held] += guess / (_GAIN * _NETWORKS[rule])
    for name, guess in ("formula", table.cycles), ("corrected", corrected):
        slowdown = table.slowdown_of_first(guess)
        print(
            f"{rule}, {name}: {len(slowdown)} problems, mean {slowdown.mean():.3f} of the best,"
            f" {(slowdown > 1.1).mean():.1%} beyond 1.1, worst {slowdown.max():.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="cross-validate, and write nothing")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # a lap stops early by design
    everything, entries = read_times(H100_TIMES), []
    for rule, weights in RULES.items():
        times = [
            x for x in everything if x.rule == rule and (x.case.weight or x.case.dtype) in weights
        ]
        names, table = table_of(times)
        if options.check:
            cross_check(rule, table)
            continue
        ranges = np.stack([table.traits.min(0), table.traits.max(0)], 1).round(4).tolist()
        entries.append(
            {
                "chip": CHIP,
                "rule": rule,
                "weights": weights,
                "shortest": min(min(one.case.n, one.case.k) for one in times),
                "ranges": dict(zip(names, ranges, strict=True)),
                "layers": stored_layers(rule, table),
            }
        )
    if not options.check:
        CORRECTIONS.write_text(json.dumps(entries, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
