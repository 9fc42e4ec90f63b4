"""Random inputs for a case, and each contender's way to multiply them."""

import json
from copy import deepcopy
from functools import cached_property

import torch
import tvm
from cases import Case
from harness import Contender, close_to, copies_for
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from kernels import OURS_REPACKED, READ_ONLY, READING_WARPS

import tvm_numerics as tn

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
HUMMING, CUBLAS = "Humming", "cuBLAS"


def random_values(rows: int, k: int, dtype: str) -> torch.Tensor:
    values = torch.randn(rows, k, device="cuda") * (20 if dtype == "int8" else 1)
    return values.to(getattr(torch, dtype))


def repacked(codes: torch.Tensor, scales: torch.Tensor) -> list[torch.Tensor]:
    tensor = tn.mx.MxTensor("mxfp4", codes.cpu().numpy(), scales.cpu().numpy())
    return [torch.from_numpy(array).cuda() for array in tn.mx.repack(tensor).arrays]


def humming_layer(case: Case, codes: torch.Tensor, scales: torch.Tensor) -> HummingLayer:
    layer = HummingLayer(
        shape_n=case.n,
        shape_k=case.k,
        weight_config={"quant_method": "mxfp4"},
        torch_dtype=getattr(torch, case.dtype),
        pad_n_to_multiple=256 if case.n % 128 else 1,  # so that it can use its larger tiles
        pad_k_to_multiple=128,
        num_experts=case.experts or None,
    ).cuda()
    layer.load_from_tensors({"weight": codes, "weight_scale": scales})
    layer.transform()
    return layer


class Weights:
    """One weight matrix in each form that a contender wants, copied until the L2 cannot hold it."""

    def __init__(self, case: Case) -> None:
        self.case, n, k = case, case.n, case.k
        if case.weight is None:
            self.tensors = (random_values(n, k, case.dtype),)
            self.exact = self.tensors[0].double()
            return
        scales = torch.randint(119, 124, (n, k // 32), dtype=torch.uint8, device="cuda")
        if case.weight == "mxfp4":
            codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
            nibbles = torch.stack([codes & 15, codes >> 4], -1).reshape(n, k).int()
            elements = torch.tensor(E2M1, device="cuda")[nibbles]
        else:
            elements = random_values(n, k, "float8_e4m3fn")
            codes = elements.view(torch.uint8)
        self.tensors = codes, scales
        self.exact = elements.double() * torch.exp2(scales.double() - 127).repeat_interleave(32, 1)

    @cached_property
    def stored(self) -> list[list[torch.Tensor]]:
        return [[t.clone() for t in self.tensors] for _ in range(copies_for(*self.tensors))]

    @cached_property
    def repacked(self) -> list[list[torch.Tensor]]:
        arrays = repacked(*self.tensors)
        return [[t.clone() for t in arrays] for _ in self.stored]

    @cached_property
    def dense(self) -> list[torch.Tensor]:
        """K x N, in the activations' type."""
        w = self.exact.to(getattr(torch, self.case.dtype))
        return [w.clone().T for _ in range(copies_for(w))]

    @cached_property
    def words(self) -> list[torch.Tensor]:
        words = torch.cat([tensor.flatten() for tensor in self.tensors]).view(torch.int32)
        return [words.clone() for _ in self.stored]

    @cached_property
    def humming(self) -> list[HummingLayer]:
        layer = humming_layer(self.case, *self.tensors)
        return [deepcopy(layer) for _ in self.stored]


class Problem:
    """A case with its inputs. Humming takes part with dependent launch off, and with it on."""

    def __init__(self, case: Case, weights: Weights) -> None:
        self.case, self.weights = case, weights
        self.a = random_values(case.m, case.k, case.dtype)
        self.c = torch.empty(case.m, case.n, dtype=getattr(torch, case.out_dtype), device="cuda")
        self._error = close_to(self.a.double() @ weights.exact.T)

    def compiled(self, name: str, library: str) -> Contender:
        kernel, weights = tvm.runtime.load_module(library)["main"], self.weights
        if name != READ_ONLY:
            stored = weights.repacked if name == OURS_REPACKED else weights.stored
            return self._contender(lambda i: kernel(self.a, *stored[i], self.c), stored)
        sums = torch.empty(READING_WARPS, dtype=torch.int32, device="cuda")

        def error(output: torch.Tensor) -> float:
            return float((output.sum() - weights.words[0].sum()) % 2**32)

        return Contender(lambda i: kernel(weights.words[i], sums), len(weights.words), sums, error)

    def humming(self, dependent_launch: bool) -> Contender:
        layers = self.weights.humming
        config = get_heuristics_config(layers[0].humming_config, self.case.m)
        chosen = json.dumps(config | {"use_pdl": dependent_launch})
        return self._contender(lambda i: layers[i](self.a, self.c, tuning_config=chosen), layers)

    def cublas(self) -> Contender:
        a, c, dense = self.a, self.c, self.weights.dense
        if self.case.dtype == "float8_e4m3fn":
            one = torch.ones((), device="cuda")
            return self._contender(
                lambda i: torch._scaled_mm(a, dense[i], one, one, out_dtype=c.dtype, out=c), dense
            )
        multiply = torch._int_mm if self.case.dtype == "int8" else torch.mm
        return self._contender(lambda i: multiply(a, dense[i], out=c), dense)

    def _contender(self, call, copies: list) -> Contender:
        return Contender(call, len(copies), self.c, self._error)


def fill_humming_cache(cases: list[Case], dependent_launch: bool) -> None:
    """Have Humming compile its kernels for one layer, so that layers can do so side by side."""
    weights = Weights(cases[0])
    for case in cases:
        Problem(case, weights).humming(dependent_launch).call(0)
    torch.cuda.synchronize()
