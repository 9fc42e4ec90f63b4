"""Times the dp4a rule beside the mma.sync rule on int8 matmuls with a few rows, and checks both.

    python benchmarks/dp4a.py

Needs the `bench` extra. Prints microseconds.
"""

from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import torch
import tvm
from harness import Contender, copies_for, race
from table_text import heading, row

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for

PROBLEMS = [(m, *layer) for layer in ((4096, 4096), (14336, 4096)) for m in (1, 4, 8)]
# A rule, and how its decisions differ from its default.
KERNELS = {
    "few_rows": ("few_rows", {}),
    "dp4a": ("dp4a", {}),
    "dp4a, 1 row x 8": ("dp4a", {"rows_b": 1, "depth": 8}),
    "dp4a, 2 rows x 8": ("dp4a", {"rows_b": 2, "depth": 8}),
    "dp4a, 4 rows x 2": ("dp4a", {"rows_b": 4, "depth": 2}),
}


def build(problem: tuple[int, int, int], kernel: str, arch: str, path: str) -> str:
    target, (name, changes) = tvm.target.Target({"kind": "cuda", "arch": arch}), KERNELS[kernel]
    rules = rules_for(tn.matmul(*problem, "int8", out_dtype="int32"), target)
    (rule,) = (rule for rule in rules if rule.name == name)
    func = rule.kernel({**rule.default(), **changes})
    tvm.compile(func, target, tir_pipeline="numerics").export_library(path)
    return path


def measure(m: int, n: int, k: int, libraries: dict[str, str]) -> list[float]:
    a, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device="cuda") for rows in (m, n))
    weights = [w.clone() for _ in range(copies_for(w))]
    c, exact = torch.empty(m, n, dtype=torch.int32, device="cuda"), a.double() @ w.double().T

    def contender(library: str) -> Contender:
        kernel = tvm.runtime.load_module(library)["main"]
        return Contender(
            lambda i: kernel(a, weights[i], c),
            len(weights),
            c,
            lambda output: float((output.double() != exact).sum()),
        )

    results = race({name: contender(path) for name, path in libraries.items()}, rest=0)
    return [results[name].microseconds for name in KERNELS]


def main() -> None:
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    with TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            built = {
                job: pool.submit(build, *job, arch, f"{folder}/{number}.so")
                for number, job in enumerate(product(PROBLEMS, KERNELS))
            }
        print(heading("M x N x K", *KERNELS))
        for problem in PROBLEMS:
            times = measure(*problem, {name: built[problem, name].result() for name in KERNELS})
            print(row(" x ".join(map(str, problem)), *times))


if __name__ == "__main__":
    main()
