"""Tensors as the copy engine (TMA) sees them."""

from __future__ import annotations

from dataclasses import dataclass

import tvm
from tvm import tirx

from ...expressions.script import Expr, dtype_of, item_bytes, variables_in
from ...intrinsics.tensor_maps import ALIGNMENT, TensorMap
from ..problem import Axis, Matmul, evaluate_at


@dataclass(frozen=True, eq=False)
class Strided:
    """A tensor that TMA can address. Its axes are the contiguous one, the other, and any batch."""

    first: Expr
    axes: tuple[Axis, ...]
    strides: tuple[Expr, ...]  # in elements, of all but the first axis

    @classmethod
    def of(cls, access: Expr, along: Axis, across: Axis, matmul: Matmul) -> Strided | None:
        """The tensor behind an access, or None if TMA cannot address it."""
        is_batched = variables_in(access) & set(matmul.batch.iterators)
        axes = (along, across, matmul.batch)[: 3 if is_batched else 2]
        width = ALIGNMENT // item_bytes(dtype_of(access))
        strides = [matmul.uniform_stride(access, axis) for axis in axes]
        if matmul.vector_width(access, along, width) < width or along.size == 0:
            return None
        if any(s is None or (isinstance(s, tirx.IntImm) and int(s) <= 0) for s in strides):
            return None
        first = evaluate_at(access, *(axis.at(0) for axis in axes))
        return cls(tvm.sym.Analyzer().simplify(first), axes, tuple(strides[1:]))

    @classmethod
    def of_results(cls, access: Expr, matmul: Matmul) -> Strided | None:
        """The same, for an access with an element for each result, that runs as the output does."""
        axes = (matmul.a.rows, matmul.b.rows)[:: 1 if matmul.stores_along_a else -1]
        return cls.of(access, axes[0], axes[1], matmul)

    def encode(self, name: str, box: tuple[Expr, int], rounds_to_tf32: bool = False) -> TensorMap:
        """On the host: describe boxes of (lines, width), swizzled over their width."""
        extents = [axis.extent for axis in self.axes]
        return TensorMap.encode(name, self.first, extents, self.strides, box, rounds_to_tf32)
