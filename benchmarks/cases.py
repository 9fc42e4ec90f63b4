"""The matmuls that are benchmarked, and for which tuning records ship."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm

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
# Layers, rows and cubes for which no record ships.
UNTUNED_LAYERS = (3584, 3584), (18944, 3584), (5120, 13824)
UNTUNED_ROWS = 3, 100, 1000
REPACKED = "mxfp4_repacked_v1"
# gpt-oss sends each token to four of its experts.
EXPERTS, TOKENS, CHOSEN = (32, 128), (1, 4, 16, 64), 4
_OUTPUT_DTYPES = {"int8": "int32", "float8_e4m3fn": "bfloat16"}


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    dtype: str
    weight: str | None = None
    experts: int = 0

    @property
    def out_dtype(self) -> str:
        return _OUTPUT_DTYPES.get(self.dtype, self.dtype)

    def func(self) -> tvm.tirx.PrimFunc:
        """Weights that were repacked ahead of time are also declared constant."""
        arguments = self.m, self.n, self.k, self.dtype, self.weight, self.out_dtype
        if self.experts:
            return tn.grouped_matmul(self.experts, *arguments)
        func = tn.matmul(*arguments)
        return tn.constant_weights(func, 1, 2) if self.weight == REPACKED else func


def _on_layers(
    layers: Sequence[tuple[int, int]], rows: Sequence[int], weight: str | None
) -> list[Case]:
    return [Case(m, n, k, "bfloat16", weight) for n, k in layers for m in rows]


def _cubes(dtypes: Sequence[str], sizes: Sequence[int]) -> list[Case]:
    return [Case(n, n, n, dtype) for dtype in dtypes for n in sizes]


SUITES = {
    "mxfp4": _on_layers(LAYERS, ROWS, "mxfp4"),
    "mxfp8": _on_layers([(n, k) for n, k in LAYERS if n * k > 30e6], (1, 8, 16), "mxfp8_e4m3"),
    "dense": _cubes(("float16", "bfloat16"), (1024, 2048, 4096, 8192))
    + _on_layers(LAYERS, [2048], None),
    "8-bit": _cubes(("float8_e4m3fn", "int8"), (4096, 8192)),
    "untuned-mxfp4": _on_layers(UNTUNED_LAYERS, UNTUNED_ROWS, "mxfp4"),
    "untuned-dense": _on_layers(UNTUNED_LAYERS, UNTUNED_ROWS, None),
}
GROUPED = [
    Case(CHOSEN * tokens, n, k, "bfloat16", "mxfp4", experts)
    for experts in EXPERTS
    for n, k in LAYERS[:2]
    for tokens in TOKENS
]
# What tune_logs/ has records for.
TUNED = {name: cases for name, cases in SUITES.items() if "untuned" not in name} | {
    "repacked": [replace(case, weight=REPACKED) for case in SUITES["mxfp4"]],
    "mlp": [Case(m, 14336, 4096, "bfloat16", w) for w in ("mxfp4", REPACKED) for m in (1, 8, 16)],
}
