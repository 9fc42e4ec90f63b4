"""Realistic random arguments for a matmul. Zeros, NaN and infinities would run at another speed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (gives numpy the names of bfloat16 and float8)
import numpy as np
import tvm
from tvm import tirx

from ..descriptions.formats import MxFormat
from ..descriptions.repacking import REPACKED, SCALE_SHIFT
from ..expressions.script import Expr, dtype_of, nodes_in, substitute, variables_in
from ..schedules.grouped import GroupedMatmul
from ..schedules.problem import Declined, Matmul
from ..schedules.repacked_analysis import with_repacked_weights

_DISTINCT_VALUES = 1_000_003  # a prime, so that repeating them leaves no two rows alike
_LOWEST_SCALE = 122  # over the largest element; then six in a row are finite as E4M3 too


@dataclass(frozen=True)
class Sample:
    """How to fill one argument. `kind` is "codes", "scales", "values", "scalar", "indices",
    "counts", "output", or "updated" for an output that is read first.
    """

    shape: tuple[int, ...]
    dtype: str
    kind: str
    value: int = 1  # of a scalar, the sum of counts, or the lowest of scales

    @property
    def is_written(self) -> bool:
        """Whether the function stores to it."""
        return self.kind in ("output", "updated")

    def array(self, seed: int) -> np.ndarray:
        """The same array for the same seed. An output has every bit set: NaN, if it is a float."""
        if self.kind == "output":
            return np.full((*self.shape, np.dtype(self.dtype).itemsize), 0xFF, np.uint8).view(
                self.dtype
            )[..., 0]
        random, count = np.random.default_rng(seed), min(_DISTINCT_VALUES, int(np.prod(self.shape)))
        values: np.ndarray
        if self.kind == "scalar":
            values = np.array(self.value)
        elif self.kind == "indices":
            values = np.zeros(count)  # the one value that is in range for any buffer
        elif self.kind == "scales":
            values = random.integers(self.value, self.value + 6, count)
        elif self.kind == "counts":
            values = random.multinomial(self.value, np.full(count, 1 / count))
        elif self.kind == "codes" and self.dtype != "uint8":
            values = random.integers(-(2**31), 2**31, count)
        elif self.kind == "codes":
            values = random.integers(0, 0x7C, count) | random.integers(0, 2, count) << 7  # no NaN
        else:
            values = random.normal(size=count)
            values = values if "float" in self.dtype else (values * 20).astype(np.int64)
        return np.resize(values.astype(self.dtype), self.shape)


def samples_for(matmul: Matmul, rows: int = 1) -> tuple[Sample, ...]:
    """One sample for each parameter of the function. Dynamic rows number about `rows`."""
    sizes = sizes_for(matmul, rows)
    loads = nodes_in([matmul.a.value, matmul.b.value, *matmul.outputs], tvm.ir.TensorLoad)
    indices = [index for access in (*loads, *matmul.outputs) for index in access.indices]
    kinds = dict.fromkeys(variables_in(indices), "indices")
    read = {load.source for load in loads}
    kinds |= {one.buffer: "updated" if one.buffer in read else "output" for one in matmul.outputs}
    values = {param: int(size) for param, size in sizes.items()}
    if quantized := with_repacked_weights(matmul).b.quantized:
        kinds |= {quantized.codes.source: "codes", quantized.scales.source: "scales"}
        values[quantized.scales.source] = _lowest_scale(quantized.fmt)
    if isinstance(matmul, GroupedMatmul):
        kinds[matmul.counts] = "counts"
        (values[matmul.counts],) = evaluated([matmul.tokens.extent], sizes)
    return tuple(
        Sample(
            evaluated(param.shape, sizes),
            str(param.dtype),
            kinds.get(param, "values"),
            values.get(param, 1),
        )
        if tirx.is_buffer_var(param)
        else Sample((), dtype_of(param), "scalar", values.get(param, 1))
        for param in matmul.func.params
    )


def _lowest_scale(fmt: MxFormat) -> int:
    """Weights are of a real size, since kernels may take a slower way with others."""
    return _LOWEST_SCALE - fmt.element.largest_exponent + SCALE_SHIFT * (fmt is REPACKED)


def sizes_for(matmul: Matmul, rows: int) -> dict[Any, Expr]:
    """Values for the variables in one operand's number of rows, which bring it near `rows`."""
    dynamic = [one.rows for one in (matmul.a, matmul.b) if one.rows.size is None]
    if len(dynamic) != 1:
        return {}
    variables = nodes_in(dynamic[0].extent, tvm.ir.Var)
    sizes = {one: tirx.const(1, dtype_of(one)) for one in variables}
    (fewest,) = evaluated([dynamic[0].extent], sizes)
    return sizes | {
        variables[-1]: tirx.const(max(1, rows // max(1, fewest)), dtype_of(variables[-1]))
    }


def evaluated(extents: Iterable[Expr], sizes: Mapping[Any, Expr]) -> tuple[int, ...]:
    """Extents as numbers. Raises Declined if `sizes` leave one open."""
    values = [tvm.sym.Analyzer().simplify(substitute(tirx.convert(one), sizes)) for one in extents]
    for value in values:
        if not isinstance(value, tirx.IntImm):
            raise Declined(f"extent {value} is dynamic, and only one operand's rows may be")
    return tuple(map(int, values))


def arguments_on(device: Any, samples: Sequence[Sample]) -> list[Any]:
    """The samples as tensors on a device, and Python numbers for scalars."""
    arrays = (sample.array(seed) for seed, sample in enumerate(samples))
    return [
        array.item() if sample.kind == "scalar" else tvm.runtime.tensor(array, device)
        for sample, array in zip(samples, arrays, strict=True)
    ]
