"""Times fused epilogues and the stochastic cast on a GPU, and checks every result.

    python benchmarks/epilogues.py

Needs the `bench` extra. Prints a Markdown table of microseconds.
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tvm
from epilogue_funcs import cast_func, gelu_func, nearest_func, residual_func, stochastic_func
from harness import Contender, close_to, copies_for, race
from table_text import heading, row
from torch.nn.functional import gelu, linear

ROUNDED = (
    (8192, 8192, 8192, "bfloat16"),
    (8192, 8192, 512, "bfloat16"),
    (8192, 8192, 512, "float16"),
)
ACTIVATED = (16, 14336, 4096), (2048, 14336, 4096), (8192, 3072, 768)
WITH_RESIDUAL = (256, 4096, 14336), (2048, 4096, 4096), (8192, 3072, 768)
CASTS = ((14336, 4096), "bfloat16"), ((14336, 4096), "float16"), ((14336 * 4096,), "bfloat16")
SEED, OFFSET = 42, 7


def build(builder, case: tuple, arch: str, path: Path) -> Path:
    target = {"kind": "cuda", "arch": arch}
    tvm.compile(builder(*case), target, tir_pipeline="numerics").export_library(str(path))
    return path


def matrices(m: int, n: int, k: int, dtype: str) -> tuple[torch.Tensor, list, torch.Tensor]:
    a, w = (torch.randn(rows, k, device="cuda") / k**0.25 for rows in (m, n))
    a, w = a.to(getattr(torch, dtype)), w.to(getattr(torch, dtype))
    return a, [w.clone() for _ in range(copies_for(w))][:8], a.new_empty(m, n)


def time_rounding(case: tuple, nearest, stochastic) -> None:
    a, weights, c = matrices(*case)
    error = close_to(a.double() @ weights[0].double().T)
    contenders = {
        "RS": Contender(
            lambda i: stochastic(a, weights[i], SEED, OFFSET, c), len(weights), c, error
        ),
        "RN": Contender(lambda i: nearest(a, weights[i], c), len(weights), c, error),
    }
    results = race(contenders, rest=0.02)
    if not results["RS"].error > 1.3 * results["RN"].error:  # in theory, the root of 2
        raise SystemExit("the stochastic matmul rounds to nearest")
    report("matmul {} x {} x {}, {}, RS".format(*case), "ours, RN", results)


def time_gelu(case: tuple, fused) -> None:
    a, weights, c = matrices(*case, "bfloat16")
    bias, theirs = torch.randn_like(c[0]), c.new_empty(0)
    error = close_to(gelu(linear(a.double(), weights[0].double(), bias.double())))
    contenders = {
        "ours": Contender(lambda i: fused(a, weights[i], bias, c), len(weights), c, error),
        "torch": Contender(
            lambda i: theirs.set_(gelu(linear(a, weights[i], bias))), len(weights), theirs, error
        ),
    }
    results = race(contenders, rest=0.02)
    report("matmul {} x {} x {} + bias + GELU".format(*case), "torch, in two kernels", results)


def time_residual(case: tuple, fused) -> None:
    a, weights, c = matrices(*case, "bfloat16")
    x = torch.randn_like(c)
    copies, error = [x.clone() for _ in weights], close_to(a.double() @ weights[0].double().T + x)
    calls = {
        "ours": lambda i: fused(a, weights[i], copies[i], c),
        "torch": lambda i: torch.addmm(copies[i], a, weights[i].T, out=c),
    }
    contenders = {name: Contender(call, len(weights), c, error) for name, call in calls.items()}
    report("matmul {} x {} x {} + residual".format(*case), "torch.addmm", race(contenders, 0.02))


def time_cast(case: tuple, cast) -> None:
    shape, dtype = case
    inputs = [torch.randn(shape, device="cuda")]
    inputs.append(inputs[0].clone())
    y = inputs[0].to(getattr(torch, dtype))
    sources = [x.flatten()[: x.numel() * 3 // 4] for x in inputs]
    copy = sources[0].clone()
    contenders = {
        "cast": Contender(lambda i: cast(inputs[i], SEED, OFFSET, y), 2, y, close_to(inputs[0])),
        "copy": Contender(lambda i: copy.copy_(sources[i]), 2, copy, close_to(sources[0])),
    }
    name = f"stochastic cast of {' x '.join(map(str, shape))} to {dtype}"
    report(name, "a copy of as many bytes", race(contenders, rest=0))


def report(work: str, peer: str, results: dict) -> None:
    ours, theirs = (result.microseconds for result in results.values())
    print(row(work, ours, peer, theirs, f"{theirs / ours:.3f}"), flush=True)


def main() -> None:
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    jobs = [(time_rounding, case, (nearest_func, stochastic_func)) for case in ROUNDED]
    jobs += [(time_cast, case, (cast_func,)) for case in CASTS]
    jobs += [(time_gelu, case, (gelu_func,)) for case in ACTIVATED]
    jobs += [(time_residual, case, (residual_func,)) for case in WITH_RESIDUAL]
    with TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            building = [
                [
                    pool.submit(build, one, case, arch, Path(folder, f"{number}{one.__name__}.so"))
                    for one in builders
                ]
                for number, (_, case, builders) in enumerate(jobs)
            ]
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print(heading("Work", "Ours", "Peer", "Its time", "Our speed"))
        for (timer, case, _), futures in zip(jobs, building, strict=True):
            timer(case, *(tvm.runtime.load_module(str(f.result()))["main"] for f in futures))


if __name__ == "__main__":
    main()
