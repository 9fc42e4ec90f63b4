"""Times the MLP block of Llama-3 8B, with MXFP4 weights and a dynamic M, beside torch's bfloat16.

    python benchmarks/mlp.py [M ...]

Ours is one Relax model, compiled once and called through TVM's VM. torch counts with the better of
separate and merged gate and up weights. Needs the `bench` extra.
"""

import argparse

import torch
import tvm
from cases import Case
from harness import Contender, close_to, race
from peers import Weights, random_values
from torch.nn.functional import silu
from tvm.relax.frontend import nn

from tvm_numerics.relax import MxLinear

WIDTH, INNER = 4096, 14336
OURS = "tvm-numerics"


class Block(nn.Module):
    """Three launches: silu and the product become the epilogue of a matmul."""

    def __init__(self) -> None:
        self.gate, self.up = (MxLinear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = MxLinear(INNER, WIDTH, bias=False)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.down(nn.silu(self.gate(x)) * self.up(x))


def compile_block(device: tvm.runtime.Device):
    mod, _ = Block().export_tvm({"forward": {"x": nn.spec.Tensor(["m", WIDTH], "bfloat16")}})
    target = tvm.target.Target.from_device(device)
    executable = tvm.compile(mod, target, relax_pipeline="numerics", tir_pipeline="numerics")
    return tvm.relax.VirtualMachine(executable, device)["forward"]


def contenders(block, x: torch.Tensor, gate: Weights, up: Weights, down: Weights) -> dict:
    wide = x.double()
    error = close_to((silu(wide @ gate.exact.T) * (wide @ up.exact.T)) @ down.exact.T)
    merged = [torch.cat([g.T, u.T]).T for g, u in zip(gate.dense, up.dense, strict=True)]

    def ours(i: int) -> torch.Tensor:
        result = block(x, *gate.stored[i], *up.stored[i], *down.stored[i])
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
        OURS: contender(ours, gate.stored),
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
    block = compile_block(tvm.cuda())
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    weights = [Weights(Case(m=0, n=n, k=k, dtype="bfloat16", weight="mxfp4")) for n, k in shapes]
    print(f"\n| M | {OURS}, us | torch, us | speed | our error | our eager call, host us |")
    print("| --- " * 6 + "|")
    for m in rows:
        x = random_values(m, WIDTH, "bfloat16")
        results = race(contenders(block, x, *weights), rest=0.02 * (m > 64))
        ours = results.pop(OURS)
        theirs = min(result.microseconds for result in results.values())
        print(
            f"| {m} | {ours.microseconds:.1f} | {theirs:.1f} | {theirs / ours.microseconds:.2f} "
            f"| {ours.error:.1e} | {ours.host_microseconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
