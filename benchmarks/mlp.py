"""Times the MLP block of Llama-3 8B, with MXFP4 weights and a dynamic M, beside torch's bfloat16.

    python benchmarks/mlp.py [M ...]

Ours is one Relax model, compiled once and called through TVM's VM. torch counts with the better of
separate and merged gate and up weights. Needs the `bench` extra.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import torch
import tvm
from cases import REPACKED, Case
from harness import Contender, close_to, race
from peers import Weights, random_values
from table_text import heading, row
from torch.nn.functional import silu
from tvm.relax.frontend import nn

from tvm_numerics.relax import MxLinear

WIDTH, INNER = 4096, 14336
FORMATS = "mxfp4", REPACKED


class Block(nn.Module):
    """Three launches: silu and the product become the epilogue of a matmul."""

    def __init__(self, format: str) -> None:
        self.gate, self.up = (MxLinear(WIDTH, INNER, bias=False, format=format) for _ in range(2))
        self.down = MxLinear(INNER, WIDTH, bias=False, format=format)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.down(nn.silu(self.gate(x)) * self.up(x))


def build(format: str, arch: str, path: str) -> str:
    mod, _ = Block(format).export_tvm({"forward": {"x": nn.spec.Tensor(["m", WIDTH], "bfloat16")}})
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    executable = tvm.compile(mod, target, relax_pipeline="numerics", tir_pipeline="numerics")
    executable.export_library(path)
    return path


def compile_blocks() -> dict:
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    with TemporaryDirectory() as folder, ProcessPoolExecutor(2, get_context("spawn")) as pool:
        paths = {name: pool.submit(build, name, arch, f"{folder}/{name}.so") for name in FORMATS}
        libraries = {name: tvm.runtime.load_module(path.result()) for name, path in paths.items()}
    return {n: tvm.relax.VirtualMachine(one, tvm.cuda())["forward"] for n, one in libraries.items()}


def contenders(blocks: dict, x: torch.Tensor, gate: Weights, up: Weights, down: Weights) -> dict:
    wide = x.double()
    error = close_to((silu(wide @ gate.exact.T) * (wide @ up.exact.T)) @ down.exact.T)
    merged = [torch.cat([g.T, u.T]).T for g, u in zip(gate.dense, up.dense, strict=True)]

    def ours(format: str, i: int) -> torch.Tensor:
        layers = (one.repacked if format == REPACKED else one.stored for one in (gate, up, down))
        result = blocks[format](x, *(part for one in layers for part in one[i]))
        return torch.from_dlpack(result.__dlpack__())  # a capsule puts no event in the stream

    def separately(i: int) -> torch.Tensor:
        return (silu(x @ gate.dense[i]) * (x @ up.dense[i])) @ down.dense[i]

    def together(i: int) -> torch.Tensor:
        gated, lifted = (x @ merged[i]).chunk(2, 1)
        return (silu(gated) * lifted) @ down.dense[i]

    def contender(compute, copies: list) -> Contender:
        output = x.new_empty(0)  # each call allocates its result, and `set_` launches nothing
        return Contender(lambda i: output.set_(compute(i)), len(copies), output, error)

    return {
        **{format: contender(partial(ours, format), gate.stored) for format in FORMATS},
        "torch": contender(separately, merged),
        "torch, merged": contender(together, merged),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "rows", nargs="*", type=int, default=[1, 2, 4, 8, 12, 16, 32, 64, 256, 2048]
    )
    rows = parser.parse_args().rows
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, TVM {tvm.__version__}")
    blocks = compile_blocks()
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    weights = [Weights(Case(m=0, n=n, k=k, dtype="bfloat16", weight="mxfp4")) for n, k in shapes]
    print("\n" + heading("M", "Checkpoint / repacked", "torch", "Speed", "Error", "Eager, host"))
    for m in rows:
        x = random_values(m, WIDTH, "bfloat16")
        results = race(contenders(blocks, x, *weights), rest=0.02 * (m > 64))
        ours = [results.pop(format) for format in FORMATS]
        theirs = min(result.microseconds for result in results.values())
        times = " / ".join(f"{one.microseconds:.1f}" for one in ours)
        speeds = " / ".join(f"{theirs / one.microseconds:.2f}" for one in ours)
        error, host = max(one.error for one in ours), ours[0].host_microseconds
        print(row(m, times, theirs, speeds, f"{error:.1e}", host), flush=True)


if __name__ == "__main__":
    main()
