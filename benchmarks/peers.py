"""Random inputs for a case, and each contender's way to multiply them."""

import json
import re
from copy import deepcopy
from functools import cached_property

import ml_dtypes  # noqa: F401  (gives numpy the names of narrow floats)
import numpy as np
import torch
import tvm
from cases import Case
from harness import Contender, close_to, copies_for
from humming import ops
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from kernels import OURS_REPACKED, READ_ONLY, READING_WARPS

import tvm_numerics as tn

# Each format's element type, in ml_dtypes and in Humming.
ELEMENTS = {
    "mxfp4": ("float4_e2m1fn", "float4e2m1"),
    "nvfp4": ("float4_e2m1fn", "float4e2m1"),
    "mxfp6_e2m3": ("float6_e2m3fn", "float6e2m3"),
    "mxfp6_e3m2": ("float6_e3m2fn", "float6e3m2"),
    "mxfp8_e4m3": ("float8_e4m3fn", "float8e4m3"),
    "mxfp8_e5m2": ("float8_e5m2", "float8e5m2"),
    "mxint8": ("int8", "uint8"),
}
_FEWEST_INT8_ROWS = 17  # that torch._int_mm takes


def random_values(rows: int, k: int, dtype: str, batch: int = 0) -> torch.Tensor:
    values = torch.randn(*[batch] * (batch > 0), rows, k, device="cuda")
    return (values * (20 if dtype == "int8" else 1)).to(torch_dtype(dtype))


def torch_dtype(dtype: str) -> torch.dtype:
    return torch.float32 if dtype == "tf32" else getattr(torch, dtype)


def bits_of(weight: str) -> int:
    return int(re.search(r"\d", weight)[0])


def random_blocks(case: Case) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The arguments that hold MX weights, and their values. Every finite code is as likely."""
    n, k, weight = case.n, case.k, case.weight
    table = np.arange(2 ** bits_of(weight), dtype=np.uint8).view(ELEMENTS[weight][0]).astype(float)
    table = torch.tensor(table / (64 if weight == "mxint8" else 1), device="cuda")
    finite = table.isfinite().nonzero()[:, 0].int()
    codes = finite[torch.randint(len(finite), (n, k), dtype=torch.int32, device="cuda")]
    if weight == "nvfp4":
        scales = torch.randint(0x10, 0x30, (n, k // 16), dtype=torch.uint8, device="cuda")
        factors, more = scales.view(torch.float8_e4m3fn).double(), [torch.ones(1, device="cuda")]
    else:
        lowest = 121 - int(table[finite].max().log2())
        scales = torch.randint(lowest, lowest + 5, (n, k // 32), dtype=torch.uint8, device="cuda")
        factors, more = torch.exp2(scales.double() - 127), []
    values = table[codes] * factors.repeat_interleave(k // factors.shape[1], 1)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if bits_of(weight) == 4 else codes
    return [codes.to(torch.uint8), scales, *more], values


def repacked(codes: torch.Tensor, scales: torch.Tensor) -> list[torch.Tensor]:
    tensor = tn.mx.MxTensor("mxfp4", codes.cpu().numpy(), scales.cpu().numpy())
    return [torch.from_numpy(array).cuda() for array in tn.mx.repack(tensor).arrays]


def humming_layer(case: Case, codes: torch.Tensor, scales: torch.Tensor, *_) -> HummingLayer:
    is_nv, bits = case.weight == "nvfp4", bits_of(case.weight)
    if case.weight == "mxint8":  # its integers are whole, and offset by 128
        codes, scales = codes ^ 0x80, scales - 6
    words = ops.pack_weight(codes.int(), bits) if bits == 6 else codes.view(torch.int32)
    scales = scales.view(torch.float8_e4m3fn if is_nv else torch.float8_e8m0fnu)
    layer = HummingLayer(
        shape_n=case.n,
        shape_k=case.k,
        weight_config={
            "dtype": ELEMENTS[case.weight][1],
            "scale_dtype": "float8e4m3" if is_nv else "float8e8m0",
            "group_size": 16 if is_nv else 32,
        },
        torch_dtype=getattr(torch, case.dtype),
        pad_n_to_multiple=256 if case.n % 128 else 1,  # so that it can use its larger tiles
        pad_k_to_multiple=128,
        num_experts=case.experts or None,
    ).cuda()
    layer.load_from_tensors({"weight": words, "weight_scale": scales})
    layer.transform()
    return layer


class Weights:
    """One weight matrix in each form that a contender wants, copied until the L2 cannot hold it."""

    def __init__(self, case: Case) -> None:
        self.case = case
        if case.weight:
            self.tensors, self.exact = random_blocks(case)
        else:
            w = random_values(case.n, case.k, case.dtype, case.batch)
            self.tensors = [w.mT.contiguous() if "W" in case.transposed else w]
            self.exact = w.double()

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
        if not self.case.weight:
            return [w if "W" in self.case.transposed else w.mT for (w,) in self.stored]
        w = self.exact.to(torch_dtype(self.case.dtype))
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
        a = random_values(case.m, case.k, case.dtype, case.batch)
        self.a = a.mT.contiguous() if "A" in case.transposed else a
        self.c = a.new_empty(*a.shape[:-1], case.n, dtype=torch_dtype(case.out_dtype))
        self._error = close_to(a.double() @ weights.exact.mT)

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
        a = a.mT if "A" in self.case.transposed else a
        torch.backends.cuda.matmul.allow_tf32 = self.case.dtype == "tf32"
        if self.case.dtype == "float8_e4m3fn":
            one = torch.ones((), device="cuda")
            return self._contender(
                lambda i: torch._scaled_mm(a, dense[i], one, one, out_dtype=c.dtype, out=c), dense
            )
        if self.case.dtype != "int8":
            return self._contender(lambda i: torch.matmul(a, dense[i], out=c), dense)
        a = torch.nn.functional.pad(a, (0, 0, 0, max(_FEWEST_INT8_ROWS - len(a), 0)))
        padded = c.new_empty(len(a), self.case.n)
        return Contender(
            lambda i: torch._int_mm(a, dense[i], out=padded),
            len(dense),
            padded[: len(c)],
            self._error,
        )

    def _contender(self, call, copies: list) -> Contender:
        return Contender(call, len(copies), self.c, self._error)


def fill_humming_cache(cases: list[Case], dependent_launch: bool) -> None:
    """Have Humming compile its kernels for one layer, so that layers can do so side by side."""
    weights = Weights(cases[0])
    for case in cases:
        Problem(case, weights).humming(dependent_launch).call(0)
    torch.cuda.synchronize()
