"""How one thread reads a run of an operand's elements, plain or MX-coded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.metal_decode import WORD_BYTES
from ...expressions.script import (
    Expr,
    Window,
    alias,
    dtype_of,
    loads_in,
    named,
    nodes_in,
    op_name,
    scratch,
    store,
    substitute,
    unrolled,
    variables_in,
)
from ...intrinsics.metal_upcast import MetalUpcast
from ..problem import Axis, Matmul, Operand, Quantized, evaluate_at
from ..sources import Source, sources_of

WIDEST_VECTOR = 4  # elements, whatever their type
Batch = Mapping[Any, Expr]


@dataclass(frozen=True, eq=False)
class Input:
    """An operand, and how it lies in memory.

    `codes` is set for an MX operand whose codes are aligned words along K. Any other is evaluated
    element by element, as is every producer that is more than a load.
    """

    operand: Operand
    k: Axis
    values: Source
    codes: Quantized | None

    @classmethod
    def of(cls, name: str, operand: Operand, matmul: Matmul) -> Input:
        """Find out how an operand lies in memory."""
        is_packed = (
            operand.quantized and sources_of(name, operand, matmul)[0].alignment >= WORD_BYTES
        )
        values = Source.of(name, operand.value, operand.rows, matmul)
        return cls(operand, matmul.k, values, operand.quantized if is_packed else None)

    @property
    def width(self) -> int:
        """How many neighbours always form an aligned vector: along the rows if transposed."""
        aligned = self.values.alignment // tvm.DataType(self.operand.dtype).itemsize
        return max(1, min(aligned, WIDEST_VECTOR))

    def along_k(self) -> Input:
        """The same input for a reader that only moves along K."""
        if not self.values.transposed:
            return self
        return replace(self, values=replace(self.values, transposed=False, alignment=0))

    def at(self, expr: Expr, batch: Batch, row: Expr, k: Expr) -> Expr:
        """An expression of the iterators at one position."""
        return evaluate_at(expr, batch, self.operand.rows.at(row), self.k.at(k))

    def copy_vector(self, target: Window, batch: Batch, row: Expr, k: Expr) -> None:
        """Copy `width` neighbours, the first at (row, k)."""
        value, dtype = self.operand.value, target.buffer.dtype
        if self.width == 1:
            return store(target[0], _without_repeats(self.at(value, batch, row, k)).astype(dtype))
        with T.vectorized(self.width) as i:
            # An aligned vector moves the innermost iterator only.
            inner = (self.operand.rows if self.values.transposed else self.k).iterators[-1]
            value = evaluate_at(value, {inner: inner + i.astype(dtype_of(inner))})
            store(target[named("i", i)], self.at(value, batch, row, k).astype(dtype))

    def decode(
        self, target: Window, count: int, batch: Batch, row: Expr, k: Expr, scaled: bool = True
    ) -> None:
        """Decode `count` MX elements from (row, k) on, all of one block."""
        assert self.codes is not None
        fmt, dtype = self.codes.fmt, self.operand.dtype
        if dtype != target.buffer.dtype:  # the function rounds its weights before it widens them
            rounded = scratch("rounded", count, dtype)
            self.decode(Window(rounded, [0]), count, batch, row, k, scaled)
            with unrolled("i", count) as i:
                return store(target[i], rounded[i].astype(target.buffer.dtype))

        def view(name: str, load: Expr, size: int) -> Window:
            return Window(alias(name, self.at(load, batch, row, k), size, "uint8"), [0])

        scales = [view("scale", self.codes.scales, 1)] if scaled else []
        codes = view("packed", self.codes.codes, count // fmt.codes_per_byte)
        upcast = MetalUpcast(fmt, dtype, count, "global", target.buffer.scope(), scaled)
        upcast.place(target, *scales, codes)


def _without_repeats(value: Expr) -> Expr:
    """`value` with each integer that it derives from loads and uses again in a register.

    A decode uses its code dozens of times, and TVM would simplify and print every copy.
    """
    calls = {op_name(call) for call in nodes_in(value, tvm.ir.Call)}
    # Metal's `select` evaluates both sides, but these may keep a load in bounds.
    may_guard = calls - {"tirx.reinterpret"} or nodes_in(value, (tirx.Let, tirx.And, tirx.Or))
    if may_guard or len(nodes_in(value, tvm.ir.TensorLoad)) == len(loads_in(value)):
        return value
    names: dict[Any, Expr] = {}
    parts: dict[Expr, Expr] = {}  # by name, in terms of earlier names

    def name_of(part: Expr) -> Expr:
        if isinstance(part, tvm.ir.Var) or not tvm.ir.is_prim_expr(part):
            return part
        if (key := tvm_ffi.StructuralKey(part)) not in names:
            is_loaded = isinstance(part, tvm.ir.TensorLoad) or variables_in(part) & parts.keys()
            if not is_loaded:
                return part
            names[key] = tirx.Var("part", dtype_of(part))
            parts[names[key]] = part
        return names[key]

    value = tvm_ffi.structural_map(value, (tvm.ir.Expr, name_of))
    uses = Counter(nodes_in(list(parts.values()), tvm.ir.Var))
    for name, part in parts.items():
        parts[name] = substitute(part, parts)
        if uses[name] > 1 and "int" in dtype_of(name):
            register = scratch("bits", 1, dtype_of(name))[0]  # TVM would inline a Bind again
            store(register, parts[name])
            parts[name] = register
    return substitute(value, parts)


def clear(target: Window, count: int) -> None:
    """Set `count` elements to zero."""
    with unrolled("i", count) as i:
        store(target[i], tirx.const(0, target.buffer.dtype))
