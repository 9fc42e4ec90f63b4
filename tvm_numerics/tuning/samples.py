"""Realistic random arguments for a matmul. Zeros, NaN and infinities would run at another speed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (gives numpy the names of bfloat16 and float8)
import numpy as np
import tvm
from tvm import tirx

from ..expressions.script import dtype_of, nodes_in, variables_in
from ..schedules.problem import Matmul

_DISTINCT_VALUES = 1_000_003  # a prime, so that repeating them leaves no two rows alike


@dataclass(frozen=True)
class Sample:
    """How to fill one argument. `kind` is "codes", "scales", "values", "scalar", "indices",
    "output", or "updated" for an output that is read first.
    """

    shape: tuple[int, ...]
    dtype: str
    kind: str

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
            values = np.array(seed + 1)
        elif self.kind == "indices":
            values = np.zeros(count)  # the one value that is in range for any buffer
        elif self.kind == "scales":
            values = random.integers(120, 126, count)  # finite as E8M0 and as E4M3
        elif self.kind == "codes":
            values = random.integers(0, 0x7C, count) | random.integers(0, 2, count) << 7  # no NaN
        else:
            values = random.normal(size=count)
            values = values if "float" in self.dtype else (values * 20).astype(np.int64)
        return np.resize(values.astype(self.dtype), self.shape)


def samples_for(matmul: Matmul) -> tuple[Sample, ...]:
    """One sample for each parameter of the matmul's function."""
    loads = nodes_in([matmul.a.value, matmul.b.value, *matmul.outputs], tvm.ir.TensorLoad)
    indices = [index for access in (*loads, *matmul.outputs) for index in access.indices]
    kinds = dict.fromkeys(variables_in(indices), "indices")
    read = {load.source for load in loads}
    kinds |= {one.buffer: "updated" if one.buffer in read else "output" for one in matmul.outputs}
    if quantized := matmul.b.quantized:
        kinds |= {quantized.codes.source: "codes", quantized.scales.source: "scales"}
    samples = []
    for param in matmul.func.params:
        if not tirx.is_buffer_var(param):
            samples.append(Sample((), dtype_of(param), "scalar"))
        elif all(isinstance(extent, tirx.IntImm) for extent in param.shape):
            shape = tuple(map(int, param.shape))
            samples.append(Sample(shape, str(param.dtype), kinds.get(param, "values")))
        else:
            raise ValueError(
                f"parameter {param.name} is not a buffer of fixed shape, so it cannot be timed"
            )
    return tuple(samples)


def arguments_on(device: Any, samples: Sequence[Sample]) -> list[Any]:
    """The samples as tensors on a device, and Python numbers for scalars."""
    arrays = (sample.array(seed) for seed, sample in enumerate(samples))
    return [
        array.item() if sample.kind == "scalar" else tvm.runtime.tensor(array, device)
        for sample, array in zip(samples, arrays, strict=True)
    ]
