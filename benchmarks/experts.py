"""Times gpt-oss's expert layers beside Humming's two MoE paths, and checks every result.

    python benchmarks/experts.py

Each token goes to four experts at random, and every contender gets the rows already grouped. A
graph cycles through several such routings, so the experts in use seldom stay in the L2. Needs the
`bench` extra. Prints microseconds: checkpoint / repacked / Humming.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from itertools import product
from multiprocessing import get_context
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import torch
import tvm
from cases import CHOSEN, GROUPED, TOKENS, Case, by_layer
from harness import Contender, close_to, race
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from kernels import OURS, OURS_REPACKED, build
from peers import Weights, humming_layer, random_values, repacked
from table_text import heading, row

ROUTINGS = 8
DISTINCT = 5  # matrices, which the experts repeat
HUMMING_PATHS = tuple(product(("indexed", "grouped_contiguous"), (False, True)))


class Stack:
    """The experts' weights in each contender's form."""

    def __init__(self, case: Case) -> None:
        self.experts, self.distinct = case.experts, [Weights(case) for _ in range(DISTINCT)]
        self.checkpoint = self._stacked([one.tensors for one in self.distinct])
        self.humming = humming_layer(case, *self.checkpoint)

    @cached_property
    def repacked(self) -> list[torch.Tensor]:
        return self._stacked([repacked(*one.tensors) for one in self.distinct])

    def _stacked(self, matrices: list) -> list[torch.Tensor]:
        experts = [matrices[e % DISTINCT] for e in range(self.experts)]
        return [torch.stack(parts) for parts in zip(*experts, strict=True)]


class Problem:
    """A case's rows, and for each routing the expert of each."""

    def __init__(self, case: Case, stack: Stack) -> None:
        self.case, self.stack = case, stack
        self.a = random_values(case.m, case.k, case.dtype)
        self.c = self.a.new_empty(case.m, case.n)
        scores = torch.rand(ROUTINGS, case.m // CHOSEN, case.experts, device="cuda")
        self.routings = scores.topk(CHOSEN).indices.flatten(1).sort().values
        products = torch.stack([self.a.double() @ one.exact.T for one in stack.distinct])
        self.error = close_to(products[self.routings[-1] % DISTINCT, torch.arange(case.m)])

    def compiled(self, name: str, library: str) -> Contender:
        kernel = tvm.runtime.load_module(library)["main"]
        weights = self.stack.repacked if name == OURS_REPACKED else self.stack.checkpoint
        counts = [ids.bincount(minlength=self.case.experts).int() for ids in self.routings]
        return self._contender(lambda i: kernel(self.a, *weights, counts[i], self.c))

    def humming(self, path: str, dependent_launch: bool) -> Contender:
        layer, case = self.stack.humming, self.case
        config = get_heuristics_config(layer.humming_config, case.m, gemm_type=path)
        options = {
            "compute_config": json.dumps({"gemm_type": path}),
            "tuning_config": json.dumps(config | {"use_pdl": dependent_launch}),
        }
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        tables = [
            generate_moe_tensors(ids[:, None].int(), case.experts, path, config["block_shape"][0])
            for ids in self.routings
        ]
        given = [dict(zip(names, table[1:], strict=True)) for table in tables]
        return self._contender(lambda i: layer(self.a, self.c, **given[i], **options))

    def _contender(self, call) -> Contender:
        return Contender(call, ROUTINGS, self.c, self.error)


def fill_humming_cache(cases: list[Case], path: str, dependent_launch: bool) -> None:
    stack = Stack(cases[0])
    for case in cases:
        Problem(case, stack).humming(path, dependent_launch).call(0)
    torch.cuda.synchronize()


def main() -> None:
    torch.manual_seed(0)
    arch, names = "sm_{}{}".format(*torch.cuda.get_device_capability()), (OURS, OURS_REPACKED)
    speeds: dict[str, list[float]] = {name: [] for name in names}
    with TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            filling = [
                pool.submit(fill_humming_cache, layer, *path)
                for layer, path in product(by_layer(GROUPED), HUMMING_PATHS)
            ]
            built = {job: pool.submit(build, *job, arch, folder) for job in product(GROUPED, names)}
        for future in filling:
            future.result()
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print(heading("Experts", "N x K", *(f"Tokens = {count}" for count in TOKENS)))
        for layer in by_layer(GROUPED):
            stack, cells = Stack(layer[0]), []
            for case in layer:
                problem = Problem(case, stack)
                contenders = {n: problem.compiled(n, built[case, n].result()) for n in names}
                contenders |= {str(path): problem.humming(*path) for path in HUMMING_PATHS}
                times = {name: one.microseconds for name, one in race(contenders, rest=0).items()}
                ours = [times.pop(name) for name in names]
                for name, own in zip(names, ours, strict=True):
                    speeds[name].append(min(times.values()) / own)
                cells.append(" / ".join(f"{time:.1f}" for time in (*ours, min(times.values()))))
            print(row(case.experts, f"{case.n} x {case.k}", *cells), flush=True)
    for name, ratios in speeds.items():
        print(f"\nGeometric mean speed of {name} against Humming: {geometric_mean(ratios):.3f}.")


if __name__ == "__main__":
    main()
