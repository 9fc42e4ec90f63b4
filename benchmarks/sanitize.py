"""Runs kernels of every CUDA rule, on ragged shapes, under compute-sanitizer.

    python benchmarks/sanitize.py

Kernels are compiled first, since TVM is slow under the sanitizer. Exits with 1 on any finding.
"""

import pickle
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import tvm
from epilogue_funcs import residual_func

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for
from tvm_numerics.tuning.samples import samples_for

MATMULS = [
    (1, 1001, 2880, "bfloat16", "mxfp4"),
    (8, 1002, 2880, "bfloat16", "mxfp4"),
    (13, 333, 1056, "float16", "mxfp4"),
    (7, 200, 480, "bfloat16", "mxfp8_e4m3"),
    (5, 130, 208, "bfloat16", "nvfp4"),
    (3, 257, 1001, "float16"),
    (77, 392, 544, "bfloat16", "mxfp4"),
    (131, 260, 96, "bfloat16", "mxfp4"),
    (40, 136, 4128, "bfloat16", "mxfp4"),  # more stages than the ring has
    (70, 136, 416, "float16", "mxfp4"),
    (41, 200, 160, "bfloat16", "mxfp6_e3m2"),
    (150, 140, 100, "tf32"),
    (19, 75, 101, "float32"),
    (35, 45, 77, "int8", None, "int32"),
    (129, 67, 333, "bfloat16"),
    (200, 328, 264, "float16"),
    (100, 136, 400, "int8", None, "int32"),
    (72, 264, 272, "float8_e4m3fn", None, "bfloat16"),
    (2312, 2056, 40, "bfloat16"),  # more tiles than multiprocessors
    (1, 1000, 2880, "bfloat16", "mxfp4_repacked_v1"),
    (77, 392, 544, "bfloat16", "mxfp4_repacked_v1"),
    (5, 21, 132, 288, "bfloat16", "mxfp4"),  # of five experts
    (4, 9, 100, 2080, "bfloat16", "mxfp4_repacked_v1"),
    (3, 150, 136, 104, "bfloat16"),
]
WITH_RESIDUAL = [(2312, 2056, 64), (1200, 2056, 64, True), (200, 264, 1056, True)]
SAMPLES = 2  # for each matmul and rule: the default, then random decisions
TOOLS = "memcheck", "racecheck"
PROCESSES = 4  # for each tool


def build(matmul: tuple, seed: int, arch: str, folder: str) -> list[Path]:
    """Write a library, and beside it a description of its arguments, for each rule."""
    target, draw, paths = tvm.target.Target({"kind": "cuda", "arch": arch}), random.Random(seed), []
    if matmul in WITH_RESIDUAL:
        func = residual_func(*matmul)
    else:
        func = tn.grouped_matmul(*matmul) if isinstance(matmul[3], int) else tn.matmul(*matmul)
    for rule in rules_for(tn.constant_weights(func, 1, 2) if seed else func, target):
        decisions = None if seed else rule.default()
        while decisions is None or rule.fault(decisions):
            decisions = {name: draw.choice(values) for name, values in rule.choices().items()}
        path = Path(folder, "-".join(map(str, (*matmul, rule.name, seed))) + ".so")
        compiled = tvm.compile(rule.kernel(decisions), target, tir_pipeline="numerics")
        compiled.export_library(str(path))
        path.with_suffix(".arguments").write_bytes(pickle.dumps(samples_for(rule.matmul)))
        paths.append(path)
    return paths


def launch(path: Path) -> None:
    """Each argument is an allocation of its own, so memcheck knows its exact bounds."""
    samples = pickle.loads(path.with_suffix(".arguments").read_bytes())
    tensors = [tvm.runtime.tensor(one.array(n), tvm.cuda()) for n, one in enumerate(samples)]
    tvm.runtime.load_module(str(path))["main"](*tensors)
    tvm.cuda().sync()
    print(f"ran {path.stem}", flush=True)


def is_clean(tool: str, paths: list[Path]) -> bool:
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command = [*sanitizer, sys.executable, __file__, *map(str, paths)]
    return subprocess.run(command).returncode == 0


def main() -> None:
    arch = tvm.target.Target.from_device("cuda").attrs["arch"]
    with TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            jobs = product(MATMULS + WITH_RESIDUAL, range(SAMPLES))
            building = [pool.submit(build, *job, str(arch), folder) for job in jobs]
            paths = [path for future in building for path in future.result()]
        runs = [(tool, paths[n::PROCESSES]) for tool in TOOLS for n in range(PROCESSES)]
        with ThreadPoolExecutor(len(runs)) as threads:
            sys.exit(not all(list(threads.map(lambda run: is_clean(*run), runs))))


if __name__ == "__main__":
    if sys.argv[1:]:  # under the sanitizer
        for library in sys.argv[1:]:
            launch(Path(library))
    else:
        main()
