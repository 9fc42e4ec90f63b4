"""Times tvm-numerics beside MLX and dlight on a Mac's GPU, and checks every result.

    python benchmarks/metal.py [--rows 1 8 64] [--dtype bfloat16] [--trials 64]

Needs `pip install mlx`. Prints a Markdown table of microseconds.
"""

import argparse
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product
from statistics import median
from time import perf_counter

import mlx.core as mx
import numpy as np
import tvm
from cases import LAYERS, ROWS, Case
from table_text import heading, row

import tvm_numerics as tn
from tvm_numerics.schedules.general import general_schedule
from tvm_numerics.tuning.timing import argument_sets

TARGET = tvm.target.Target({"kind": "metal", "thread_warp_size": 32, "max_threads_per_block": 1024})
TOLERANCE = 1e-2  # of the norm; rounding a result to bfloat16 alone costs 2e-3
ROUNDS = 7

# Runs once on each set of inputs and waits; the number of sets; fetches the first result.
Contender = tuple[Callable[[], None], int, Callable[[], np.ndarray]]


def inputs_of(case: Case) -> tuple[list[np.ndarray], np.ndarray]:
    """The arrays that `tn.matmul` reads, and their product."""
    random = np.random.default_rng(0)
    x = random.standard_normal((case.m, case.k), "float32").astype(case.dtype)
    w = random.standard_normal((case.n, case.k), "float32").astype(case.dtype)
    stored = [w]
    if case.weight:
        quantized = tn.mx.quantize(w.astype("float32"), case.weight)
        stored, w = [quantized.codes, quantized.scales], quantized.dequantize()
    return [x, *stored], x.astype("float32") @ w.astype("float32").T


def on_tvm(executable: Callable[..., None], case: Case, inputs: list[np.ndarray]) -> Contender:
    device = tvm.device_from_target(TARGET)
    output = np.full((case.m, case.n), np.nan, "float32").astype(case.dtype)
    sets = argument_sets([*inputs, output], device)

    def call_each() -> None:
        for arguments in sets:
            executable(*arguments)
        device.sync()

    return call_each, len(sets), lambda: sets[0][-1].numpy().astype("float32")


def on_mlx(case: Case, inputs: list[np.ndarray], copies: int) -> Contender:
    def upload(array: np.ndarray) -> mx.array:
        if array.dtype == np.uint8:
            return mx.array(array)
        return mx.array(array.astype("float32")).astype(getattr(mx, case.dtype))

    def multiply(x: mx.array, w: mx.array, scales: mx.array | None = None) -> mx.array:
        if scales is None:
            return x @ w.T
        return mx.quantized_matmul(x, w, scales, transpose=True, mode=case.weight)

    sets = [[upload(array) for array in inputs] for _ in range(copies)]
    if case.weight:  # the same bytes, as words
        sets = [[x, codes.view(mx.uint32), scales] for x, codes, scales in sets]
    mx.eval(sets)
    return (
        lambda: mx.eval([multiply(*arguments) for arguments in sets]),
        copies,
        lambda: np.array(multiply(*sets[0]).astype(mx.float32)),
    )


def race(case: Case, trials: int) -> dict[str, float]:
    """Microseconds per call. The contenders take turns, so that they meet the same clocks."""
    func, (inputs, reference) = case.func(), inputs_of(case)
    with tn.tune(func, TARGET, trials) if trials else nullcontext():
        ours = on_tvm(tvm.compile(func, TARGET, tir_pipeline="numerics"), case, inputs)
    contenders = {
        "tvm-numerics": ours,
        "MLX": on_mlx(case, inputs, ours[1]),
        "dlight": on_tvm(tvm.compile(general_schedule(func, TARGET), TARGET), case, inputs),
    }
    for name, (call_each, _, result) in contenders.items():
        call_each()
        error = np.linalg.norm(result() - reference) / np.linalg.norm(reference)
        if not error < TOLERANCE:
            raise SystemExit(f"{name} is wrong on {case}: relative error {error:.2g}")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, (call_each, copies, _)) in product(range(ROUNDS), contenders.items()):
        start = perf_counter()
        call_each()
        times[name].append((perf_counter() - start) / copies * 1e6)
    return {name: median(rounds) for name, rounds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--trials", type=int, default=0, help="tune each shape first")
    options = parser.parse_args()
    if not tvm.device_from_target(TARGET).exist:
        raise SystemExit("this benchmark needs a Mac's GPU")
    print(f"{mx.device_info()['device_name']}, MLX {mx.__version__}, {options.dtype}\n")
    print(heading("weights", "N x K", "M", "tvm-numerics", "MLX", "dlight"))
    for weight, (n, k), m in product((None, "mxfp4"), LAYERS, options.rows):
        times = race(Case(m, n, k, options.dtype, weight), options.trials)
        print(row(weight or options.dtype, f"{n} x {k}", m, *times.values()), flush=True)


if __name__ == "__main__":
    main()
