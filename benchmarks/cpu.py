"""Times the CPU matmuls and the quantiser beside numpy, gguf and llama.cpp, and checks each result.

TVM_NUM_THREADS=$(nproc) python benchmarks/cpu.py [--ggml FOLDER_OF_LIBGGML]

Formats other than mxfp4 are timed alone, at the first value of M.
"""

import argparse
import time
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import tvm
from cases import Case
from ggml_matmul import Ggml

import tvm_numerics as tn
from tvm_numerics.descriptions.formats import FORMATS

COLD_BYTES = 200e6  # weights take turns, so that none is read from a cache
ROUNDS = 5
ROUND_SECONDS = 0.25
SETTLING_SECONDS = 0.2  # each library's threads spin for a while after their work
EXACT, ROUNDS_ACTIVATIONS = 1e-5, 2e-2  # llama.cpp quantises activations to 8 bits

Call = Callable[[], object]


def ours(case: Case, a: np.ndarray, weights: Sequence[np.ndarray], target: object = None) -> list:
    compiled = tvm.compile(case.func(), target or tn.native_target(), tir_pipeline="numerics")
    rows, out = tvm.runtime.tensor(a), tvm.runtime.empty((case.m, case.n), "float32")
    result = np.from_dlpack(out)

    def one_copy() -> Call:
        tensors = [tvm.runtime.tensor(array) for array in weights]
        return lambda: (compiled(rows, *tensors, out), result)[1]

    return [one_copy() for _ in range(copies_of(weights))]


def copies_of(weights: Sequence[np.ndarray]) -> int:
    return ceil(COLD_BYTES / sum(array.nbytes for array in weights))


def race(title: str, contenders: dict[str, list[Call]], reference: np.ndarray) -> None:
    """Print each contender's median time. They take turns, so they meet the same noise."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, calls in contenders.items():
            time.sleep(SETTLING_SECONDS)
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                result = calls[len(seconds[name]) % len(calls)]()
                seconds[name].append(time.perf_counter() - start)
            error = np.linalg.norm(result - reference) / np.linalg.norm(reference)
            if not error < (ROUNDS_ACTIVATIONS if name.startswith("llama.cpp") else EXACT):
                raise SystemExit(f"{name} is wrong: relative error {error:.2g} against float64")
    print(
        title, *(f"  {name:32}{median(s) * 1e3:9.2f} ms" for name, s in seconds.items()), sep="\n"
    )


def time_matmuls(m: int, format: str, x: np.ndarray, ggml: Ggml | None, in_full: bool) -> None:
    a = np.random.default_rng(1).standard_normal((m, x.shape[1]), np.float32)
    q = tn.mx.quantize(x, format)
    w = q.dequantize()
    case, dense = Case(m, *x.shape, "float32", format), Case(m, *x.shape, "float32")
    contenders = {"ours": ours(case, a, q.arrays)}
    if in_full:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that this target is slow
            contenders['ours, bare "llvm"'] = ours(case, a, q.arrays, "llvm")
        contenders["ours, float32 weights"] = ours(dense, a, [w])
        contenders["numpy, float32 weights"] = [lambda: a @ w.T]
        across = np.ascontiguousarray(w.T)
        contenders["ours, float32 [K, N]"] = ours(replace(dense, transposed="W"), a, [across])
        contenders["numpy, float32 [K, N]"] = [lambda: a @ across]
        contenders["dequantize, then numpy"] = [lambda: a @ q.dequantize().T]
    if in_full and ggml:
        for name, memory in (("llama.cpp", ggml.plain), ("llama.cpp, repacked", ggml.repacking())):
            contenders[name] = [ggml.matmul(a, q, memory) for _ in range(copies_of(q.arrays))]
    race(f"{format}, M = {m}", contenders, a.astype(np.float64) @ w.T.astype(np.float64))


def time_quantizers(x: np.ndarray) -> None:
    kind = gguf.GGMLQuantizationType.MXFP4
    contenders = {
        "ours": (lambda: tn.mx.quantize(x, "mxfp4"), tn.mx.MxTensor.dequantize),
        "gguf": (lambda: gguf.quantize(x, kind), lambda blocks: gguf.dequantize(blocks, kind)),
    }
    print("quantize to mxfp4")
    errors = []
    for name, (quantize, dequantize) in contenders.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            quantize()
            seconds.append(time.perf_counter() - start)
        tracemalloc.start()
        quantized, peak = quantize(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        errors.append(np.abs(dequantize(quantized) - x))
        print(
            f"  {name:32}{median(seconds) * 1e3:9.2f} ms, {peak / x.nbytes:.2f}x the input's memory"
        )
    # They break ties differently, and gguf's logarithm misjudges a few blocks' scales.
    if np.mean(errors[0] != errors[1]) > 1e-4:
        raise SystemExit("the quantisers disagree")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, help="the folder of llama.cpp's libggml-cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256], help="values of M")
    parser.add_argument("--layer", type=int, nargs=2, default=[14336, 4096], metavar=("N", "K"))
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    threads = tvm.runtime.num_threads()
    print(f"{tn.native_target().attrs['mcpu']}, {threads} TVM threads, layer {arguments.layer}")
    ggml = Ggml(arguments.ggml, threads) if arguments.ggml else None
    x = np.random.default_rng(0).standard_normal(arguments.layer, np.float32)
    for format in arguments.formats:
        for m in arguments.rows if format == "mxfp4" else arguments.rows[:1]:
            time_matmuls(m, format, x, ggml, in_full=format == "mxfp4")
    time_quantizers(x)


if __name__ == "__main__":
    main()
