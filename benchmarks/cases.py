"""The matmuls that are benchmarked, and for which tuning records ship."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import tvm
from tvm import te

import tvm_numerics as tn

# N x K of gpt-oss experts, Llama-3 8B and Llama-3 70B.
LAYERS = (
    (5760, 2880),
    (2880, 2880),
    (6144, 4096),
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
    (10240, 8192),
    (8192, 28672),
)
ROWS = (1, 8, 16, 64, 256, 2048)
UNTUNED_ROWS = 1, 3, 17, 100, 1000
DYNAMIC_ROWS = 40, 150, 300, 700, 1300, 2000, 5000
REPACKED = "mxfp4_repacked_v1"
# gpt-oss sends each token to four of its experts.
EXPERTS, TOKENS, CHOSEN = (32, 128), (1, 4, 16, 64), 4
_OUTPUT_DTYPES = {"int8": "int32", "float8_e4m3fn": "bfloat16", "tf32": "float32"}


@dataclass(frozen=True)
class Case:
    m: int | str
    n: int
    k: int
    dtype: str
    weight: str | None = None
    experts: int = 0
    batch: int = 0
    transposed: str = ""  # which of "A" and "W" have K as their slower axis

    @property
    def out_dtype(self) -> str:
        return _OUTPUT_DTYPES.get(self.dtype, self.dtype)

    @property
    def work(self) -> str:
        """All but the sizes, in words."""
        notes = [f"batch {self.batch}"] * (self.batch > 0) + [f"{x}.T" for x in self.transposed]
        return ", ".join([" x ".join(filter(None, (self.weight, self.dtype))), *notes])

    def func(self) -> tvm.tirx.PrimFunc:
        """Weights that were repacked ahead of time are also declared constant."""
        arguments = self.m, self.n, self.k, self.dtype, self.weight, self.out_dtype
        if self.experts:
            return tn.grouped_matmul(self.experts, *arguments)
        if self.batch or self.transposed:
            return self._written_in_te()
        func = tn.matmul(*arguments)
        return tn.constant_weights(func, 1, 2) if self.weight == REPACKED else func

    def _written_in_te(self) -> tvm.tirx.PrimFunc:
        batch, r = [self.batch] * (self.batch > 0), te.reduce_axis((0, self.k))
        order_a, order_w = (-1 if name in self.transposed else 1 for name in "AW")
        a = te.placeholder((*batch, *(self.m, self.k)[::order_a]), self.dtype, "A")
        w = te.placeholder((*batch, *(self.n, self.k)[::order_w]), self.dtype, "W")

        def total(*indices):
            *outer, i, j = indices
            factors = a[(*outer, *(i, r)[::order_a])], w[(*outer, *(j, r)[::order_w])]
            return te.sum(factors[0].astype("float32") * factors[1].astype("float32"), r)

        sums = te.compute((*batch, self.m, self.n), total)
        c = te.compute(sums.shape, lambda *indices: sums[indices].astype(self.out_dtype))
        return te.create_prim_func([a, w, c])


def by_layer(cases: list[Case]) -> list[list[Case]]:
    """Runs of cases that differ only in M."""
    return [list(group) for _, group in groupby(cases, lambda case: replace(case, m=0))]


def _on_layers(
    layers: Sequence[tuple[int, int]], rows: Sequence[int], weight: str | None
) -> list[Case]:
    return [Case(m, n, k, "bfloat16", weight) for n, k in layers for m in rows]


def _cubes(dtypes: Sequence[str], sizes: Sequence[int]) -> list[Case]:
    return [Case(n, n, n, dtype) for dtype in dtypes for n in sizes]


_SIZES = (768, 768), (3584, 3584), (18944, 3584), (5120, 13824), (50257, 768)
_OTHER_FORMATS = "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8", "nvfp4"
_OTHER_DTYPES = "float16", "float8_e4m3fn", "int8", "tf32", "float32", "float64"
_SQUARE = Case(0, 3584, 3584, "bfloat16")
_UNTUNED_LAYERS = [
    *_on_layers([*_SIZES, (3000, 3000), (1001, 1001), (256, 16384)], [0], None),
    *(replace(_SQUARE, transposed=names) for names in ("W", "A")),
    Case(0, 50257, 768, "bfloat16", transposed="W"),
    Case(0, 1000, 128, "bfloat16", batch=32),  # the two products of attention
    Case(0, 128, 1000, "bfloat16", batch=32, transposed="W"),
    *(replace(_SQUARE, dtype=dtype) for dtype in _OTHER_DTYPES),
    *_on_layers(_SIZES, [0], "mxfp4"),
    *(replace(_SQUARE, weight=weight) for weight in _OTHER_FORMATS),
    *(replace(_SQUARE, dtype="float16", weight=weight) for weight in ("mxfp4", "mxfp8_e4m3")),
]
SUITES = {
    "mxfp4": _on_layers(LAYERS, ROWS, "mxfp4"),
    "mxfp8": _on_layers([(n, k) for n, k in LAYERS if n * k > 30e6], (1, 8, 16), "mxfp8_e4m3"),
    "dense": _cubes(("float16", "bfloat16"), (1024, 2048, 4096, 8192))
    + _on_layers(LAYERS, [2048], None),
    "8-bit": _cubes(("float8_e4m3fn", "int8"), (4096, 8192)),
    "dynamic": [
        case
        for weight in (None, "mxfp4")
        for case in _on_layers([(14336, 4096), (4096, 14336)], DYNAMIC_ROWS, weight)
    ],
    "wide": [replace(layer, m=m) for layer in _UNTUNED_LAYERS for m in UNTUNED_ROWS],
}
GROUPED = [
    Case(CHOSEN * tokens, n, k, "bfloat16", "mxfp4", experts)
    for experts in EXPERTS
    for n, k in LAYERS[:2]
    for tokens in TOKENS
]
# What tune_logs/ has records for.
TUNED = {name: SUITES[name] for name in ("mxfp4", "mxfp8", "dense", "8-bit")} | {
    "repacked": [replace(case, weight=REPACKED) for case in SUITES["mxfp4"]],
    "mlp": [Case(m, 14336, 4096, "bfloat16", w) for w in ("mxfp4", REPACKED) for m in (1, 8, 16)],
    "experts": [replace(case, weight=w) for w in ("mxfp4", REPACKED) for case in GROUPED],
}
