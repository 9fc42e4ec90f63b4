"""Times what users wait for: imports, the command, untuned compiles and the loaders.

    python benchmarks/waiting.py [--only cuda]

Figures are CPU seconds, children included, so other jobs on the machine change them little.
Each is taken in a process that has compiled and loaded nothing yet. No GPU is needed.
"""

import argparse
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import safetensors.numpy
import tvm
from table_text import table

import tvm_numerics as tn
from tvm_numerics.nvrtc_header import COMPILE_CALLBACK

N, K = 5120, 3072  # a layer that no shipped record covers
ROWS = 1, 100, 1000, "m"
WEIGHTS = None, "mxfp4", "mxfp4_repacked_v1", "mxfp8_e4m3", "nvfp4"
TENSORS = (256, 256), (14336, 4096)
VOCABULARY = 150_000  # tokens in a GGUF file's header, as a real model has
SM90 = {"kind": "cuda", "arch": "sm_90"}
_COMMAND = "from tvm_numerics.cli import main; main({!r}.split())".format
PROGRAMS = {
    "`import tvm`": "import tvm",
    "`import tvm_numerics`": "import tvm_numerics",
    "the same, and a group's five intrinsics": (
        f"import tvm_numerics as tn; dict(tn.get_intrin_group({SM90}, 'float16', 'float32'))"
    ),
    "`import tvm.s_tir.tensor_intrin.cuda`": "import tvm.s_tir.tensor_intrin.cuda",
    "`tvm-numerics --help`": _COMMAND("--help"),
    "`tvm-numerics list`": _COMMAND("list --target sm_90"),
    "`tvm-numerics show`": _COMMAND("show --target sm_90 NAME"),
}
# What installing adds to `import tvm` is this hook, which is too short to see in a difference.
_HOOK = """
import time, tvm
start = time.process_time()
import _tvm_numerics_autoload as hook; hook.register()
print(time.process_time() - start)
"""


def cpu_seconds(work: Callable[[], object]) -> float:
    def used() -> float:
        return sum(
            sum(resource.getrusage(who)[:2])
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    start = used()
    work()
    return used() - start


def each_in_a_new_process(jobs: Sequence[Callable[[], float]], workers: int) -> list[float]:
    with get_context("fork").Pool(workers, maxtasksperchild=1) as pool:
        return [result.get() for result in [pool.apply_async(job) for job in jobs]]


def compile_seconds(kind: str, weight: str | None, m: int | str) -> float:
    """From the call of tvm.compile until the kernel could run; Metal's compiler is left out."""
    func = tn.matmul(m, N, K, weight=weight)
    has_gpu = kind == "cuda" and tvm.cuda().exist
    target = {"cuda": SM90, "llvm": tn.native_target(), "metal": "metal"}[kind]
    target = tvm.target.Target.from_device("cuda") if has_gpu else target

    def compile_fully() -> None:
        mod = tvm.compile(func, target, tir_pipeline="numerics").mod
        mod.get_function("main")  # LLVM makes machine code only now
        if kind == "cuda" and not has_gpu:  # TVM has left the source as it is
            with tvm.target.Target(SM90 | {"arch": "sm_90a"}):
                tvm.get_global_func(COMPILE_CALLBACK)(mod.imports[0].inspect_source())

    return cpu_seconds(compile_fully)


def compiles(kind: str, workers: int) -> list[str]:
    # The slowest go first, so that the workers end together.
    cases = [(weight, m) for m in reversed(ROWS) for weight in WEIGHTS]
    jobs = [partial(compile_seconds, kind, *case) for case in cases]
    seconds = dict(zip(cases, each_in_a_new_process(jobs, workers), strict=True))
    rows = [[w or "bfloat16", *(f"{seconds[w, m]:.2f}" for m in ROWS)] for w in WEIGHTS]
    return table([f"Weights, on {kind}", *(f"M = {m}" for m in ROWS[:-1]), "Dynamic M"], rows)


def programs(_workers: int) -> list[str]:
    def output(program: str, **environment: str) -> str:
        command = [sys.executable, "-c", program]
        return subprocess.check_output(command, text=True, env=os.environ | environment)

    name = tn.get_intrin_group(SM90, "float16", "float32").intrinsics["compute"].name
    rows = [
        [label, f"{cpu_seconds(partial(output, program.replace('NAME', name))):.2f}"]
        for label, program in PROGRAMS.items()
    ]
    hook = float(output(_HOOK, TVM_DEVICE_BACKEND_AUTOLOAD="0"))
    rows.insert(1, ["of which the package's hook", f"{hook:.4f}"])
    return table(["A whole process", "Seconds"], rows)


def write_files(folder: Path, q: tn.mx.MxTensor) -> None:
    parts = {"w.weight_packed": q.codes, "w.weight_scale": q.scales}
    safetensors.numpy.save_file(parts, folder / "w.safetensors")
    blocks = np.concatenate([q.scales[..., None], q.codes.reshape(*q.scales.shape, -1)], -1)
    writer = gguf.GGUFWriter(folder / "w.gguf", "llama")
    writer.add_token_list([f"token{number}" for number in range(VOCABULARY)])
    writer.add_tensor(
        "w", blocks.reshape(len(blocks), -1), raw_dtype=gguf.GGMLQuantizationType.MXFP4
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def loader_seconds(shape: tuple[int, int]) -> dict[str, float]:
    x = np.random.default_rng(0).standard_normal(shape, np.float32).astype("bfloat16")
    seconds = {"`quantize` to mxfp4": cpu_seconds(partial(tn.mx.quantize, x, "mxfp4"))}
    q = tn.mx.quantize(x, "mxfp4")
    with TemporaryDirectory() as folder:
        write_files(Path(folder), q)
        work = {
            "`quantize` to nvfp4": partial(tn.mx.quantize, x, "nvfp4"),
            "`dequantize`": q.dequantize,
            "`repack`": partial(tn.mx.repack, q),
            "`load` from safetensors": partial(tn.mx.load, f"{folder}/w.safetensors", "w"),
            f"`load` from GGUF with {VOCABULARY:,} tokens": partial(
                tn.mx.load, f"{folder}/w.gguf", "w"
            ),
        }
        return seconds | {label: cpu_seconds(one) for label, one in work.items()}


def loaders(workers: int) -> list[str]:
    columns = each_in_a_new_process([partial(loader_seconds, x) for x in TENSORS], workers)
    rows = [[label, *(f"{column[label]:.3f}" for column in columns)] for label in columns[0]]
    return table(["`tn.mx`", *("{} x {}".format(*shape) for shape in TENSORS)], rows)


def main() -> None:
    suites = {kind: partial(compiles, kind) for kind in ("cuda", "llvm", "metal")}
    suites |= {"programs": programs, "loaders": loaders}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    parser.add_argument("--workers", type=int, default=max((os.cpu_count() or 1) * 3 // 4, 1))
    arguments = parser.parse_args()
    for name in arguments.only:
        print(*suites[name](arguments.workers), sep="\n", flush=True)


if __name__ == "__main__":
    main()
