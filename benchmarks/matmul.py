"""Times tvm-numerics beside Humming, cuBLAS and stock TVM on one GPU, and checks every result.

    python benchmarks/matmul.py [mxfp4 dense ...] [--json results.json]

Needs the `bench` extra. Prints Markdown tables of microseconds.
"""

import argparse
import json
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tvm
from cases import SUITES, Case, by_layer
from harness import Result, race
from kernels import CUBLAS, HUMMING, build, built_for, contenders_for
from peers import Problem, Weights, fill_humming_cache
from tables import Report
from tqdm import tqdm


def has_humming(case: Case) -> bool:
    return bool(case.weight) and case not in SUITES["mxfp8"]


def prepare(cases: list[Case], folder: str) -> dict[tuple[Case, str], str]:
    """Compile all of a suite before any of it is timed. Returns the libraries' paths."""
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    layers = by_layer([case for case in cases if has_humming(case)])
    jobs = dict.fromkeys((built_for(c, name), name) for c in cases for name in contenders_for(c))
    # The workers end with the suite, and so free their weights on the device.
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        filling = [pool.submit(fill_humming_cache, *job) for job in product(layers, (False, True))]
        building = {job: pool.submit(build, *job, arch, folder) for job in jobs}
        for future in tqdm([*filling, *building.values()], "compiling", mininterval=5):
            future.result()
    return {job: future.result() for job, future in building.items()}


def measure(
    cases: list[Case], libraries: dict[tuple[Case, str], str]
) -> Iterator[tuple[Case, dict[str, Result]]]:
    for layer in tqdm(by_layer(cases), "timing", mininterval=5):
        weights = Weights(layer[0])
        for case in layer:
            problem = Problem(case, weights)
            contenders = {
                name: problem.compiled(name, libraries[built_for(case, name), name])
                for name in contenders_for(case)
            }
            if has_humming(case):
                contenders |= {HUMMING: problem.humming(False), "early": problem.humming(True)}
            if not case.weight or case not in SUITES["wide"] + SUITES["dynamic"]:
                contenders[CUBLAS] = problem.cublas()
            result = race(contenders, rest=0.02 * (case.m > 64))
            if HUMMING in result:  # it counts with the better of its two settings
                both = result[HUMMING], result.pop("early")
                result[HUMMING] = min(both, key=lambda one: one.microseconds)
            yield case, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"some of {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"unknown suite {unknown.pop()!r}; accepted: {', '.join(SUITES)}")
    suites = {name: SUITES[name] for name in options.suites or SUITES}
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, TVM {tvm.__version__}")
    results = {}
    with TemporaryDirectory() as folder:
        for suite, cases in suites.items():
            for case, result in measure(cases, prepare(cases, folder)):
                results[case] = {name: asdict(one) for name, one in result.items()}
                if options.json:
                    figures = [asdict(one) | own for one, own in results.items()]
                    options.json.write_text(json.dumps(figures, indent=1))
            print(Report(suite, results), flush=True)


if __name__ == "__main__":
    main()
