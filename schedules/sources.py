"""How a matmul's inputs lie in memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

import tvm

from ..expressions.script import Expr, dtype_of, item_bytes
from .problem import Axis, Matmul, Operand, evaluate_at

_WIDEST_VECTOR = 16
_SECTOR_BYTES = 32  # what a GPU's caches move at a time


@dataclass(frozen=True, eq=False)
class Source:
    """An input as a matrix of rows and columns along K; a column of bytes may span several K."""

    name: str
    value: Expr
    rows: Axis
    columns: Axis
    k_per_column: int
    transposed: bool  # its rows are neighbours in memory, and stay so in shared memory
    alignment: int  # bytes that always form an aligned vector; 0 if no two elements are neighbours
    fills_sectors: bool

    @classmethod
    def of(
        cls, name: str, value: Expr, rows: Axis, matmul: Matmul, k_per_column: int = 1
    ) -> Source:
        """Find out how an input lies in memory."""
        columns = matmul.k
        if k_per_column > 1:
            (k,) = columns.iterators
            columns = Axis((k,), (columns.extent // k_per_column,))
            value = tvm.sym.Analyzer().simplify(evaluate_at(value, {k: k * k_per_column}))
        along_k = matmul.is_contiguous(value, columns)
        transposed = k_per_column == 1 and not along_k and matmul.is_contiguous(value, rows)
        size = item_bytes(dtype_of(value))
        width = matmul.vector_width(value, rows if transposed else columns, _SECTOR_BYTES // size)
        alignment = width * size if along_k or transposed else 0
        layout = transposed, min(alignment, _WIDEST_VECTOR), alignment == _SECTOR_BYTES
        return cls(name, value, rows, columns, k_per_column, *layout)

    @cached_property
    def dtype(self) -> str:
        """The type of its elements. Ranking a rule's candidates asks thousands of times."""
        return dtype_of(self.value)

    def ends_at_multiple_of(self, size: int) -> bool:
        """Whether an aligned run of so many bytes that starts in its buffer also ends there."""
        total = prod(self.value.source.shape) * item_bytes(self.dtype)
        return bool(tvm.sym.Analyzer().can_prove(total % size == 0))


def sources_of(name: str, operand: Operand, matmul: Matmul) -> tuple[Source, ...]:
    """The inputs behind an operand: its values, or its codes and scales."""
    if (quantized := operand.quantized) is None:
        return (Source.of(name, operand.value, operand.rows, matmul),)
    fmt = quantized.fmt
    return (
        Source.of(f"{name}_codes", quantized.codes, operand.rows, matmul, fmt.codes_per_byte),
        Source.of(f"{name}_scales", quantized.scales, operand.rows, matmul, fmt.block_size),
    )
