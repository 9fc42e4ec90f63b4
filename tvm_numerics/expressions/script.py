"""Small additions to TVMScript's builder, for composing TIR from ordinary Python functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

Expr = Any  # a TIR expression, or a Python number that TVM converts to one
Buffer = Any


def with_emitted_body(func: Any, emit: Callable[[], None]) -> Any:
    """`func` with what `emit` builds in place of its body, inside a root block."""
    with IRBuilder() as builder, T.prim_func(s_tir=True), T.sblock("root"):
        T.reads()
        T.writes()
        emit()
    return func.with_body(builder.get().body)


def named[Node](name: str, value: Node) -> Node:
    """Give a variable or buffer the name under which it is printed."""
    return IRBuilder.name(name, value)


@contextmanager
def unrolled(name: str, extent: int) -> Iterator[Expr]:
    """A loop that lowering unrolls, so that its body is built and tensorized once."""
    if extent == 1:
        yield 0
    else:
        with T.unroll(extent) as index:
            yield named(name, index)


@contextmanager
def partly_unrolled(name: str, extent: int, factor: int) -> Iterator[Expr]:
    """A loop of which the CUDA compiler overlaps `factor` iterations."""
    if extent <= factor:
        with unrolled(name, extent) as index:
            yield index
    else:
        with T.serial(extent, annotations={"pragma_unroll": factor}) as index:
            yield named(name, index)


@contextmanager
def when(*conditions: Expr) -> Iterator[None]:
    """Run the body if all conditions hold. Python's True costs nothing."""
    with ExitStack() as frames:
        if (condition := all_of(conditions)) is not True:
            frames.enter_context(T.If(condition))
            frames.enter_context(T.Then())
        yield


def all_of(conditions: Sequence[Expr]) -> Expr:
    """The conjunction of conditions; Python's True if none is left to check."""
    remaining = [tirx.convert(condition) for condition in conditions if condition is not True]
    return tirx.all(*remaining) if remaining else True


def requirement(condition: Expr, message: str) -> Any:
    """A statement for host code, which raises ValueError unless the condition holds."""
    with IRBuilder() as builder, T.Assert(condition, message, "ValueError"):
        pass
    return builder.get()


def store(element: Expr, value: Expr) -> None:
    """Assign to a buffer element, given as the expression that would load it."""
    T.buffer_store(element.source, value, list(element.indices))


def scratch(name: str, count: int, dtype: str) -> Buffer:
    """A few registers."""
    return named(name, T.alloc_buffer((count,), dtype, scope="local"))


def computed_once(name: str, value: Expr) -> Expr:
    """An integer as a variable. TVM would copy a plain binding's value into every use."""
    held = scratch(f"{name}_held", 1, dtype_of(value))[0]
    store(held, value)
    return named(name, T.Bind(held))


def alias(name: str, element: Expr, count: int, dtype: str = "uint32") -> Buffer:
    """The memory from `element` on, seen as `count` values of another type."""
    data, scope = tirx.address_of(element), element.source.scope()
    if scope == "global":
        # A dynamic division is printed as statements, which a declaration cannot hold.
        data = named(f"{name}_address", T.Bind(data))
    scope = "local" if scope == "warp" else scope  # a lane reaches only its own part
    return named(name, T.decl_buffer((count,), dtype, data=data, scope=scope))


def u32(value: int) -> Expr:
    """A uint32 constant."""
    return tirx.const(value, "uint32")


def as_expr(value: Any) -> Expr:
    """An element of a TE tensor as an expression; anything else as it is."""
    return value.asobject() if isinstance(value, tvm_ffi.ObjectConvertible) else value


def op_name(call: Any) -> str:
    """The operator's name if this is a call of one, and otherwise empty."""
    is_call = isinstance(call, tvm.ir.Call) and isinstance(call.op, tvm.ir.Op)
    return str(call.op.name) if is_call else ""


def dtype_of(expr: Expr) -> str:
    """The dtype of a scalar or vector expression."""
    return str(expr.ty.dtype)


def is_zero(value: Expr) -> bool:
    """Whether an integer expression is the constant 0."""
    return isinstance(value, tirx.IntImm) and int(value) == 0


@cache
def item_bytes(dtype: str) -> int:
    """The size of one value."""
    return int(tvm.DataType(dtype).itemsize)


def nodes_in(root: Any, kind: Any) -> list[Any]:
    """The nodes of a kind below `root`, children first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append), order="post")
    return found


def distinct[Node](nodes: Sequence[Node]) -> list[Node]:
    """`nodes` without structural repeats, in order of first appearance."""
    kept: list[Node] = []
    for node in nodes:
        if not any(tvm_ffi.structural_equal(node, other) for other in kept):
            kept.append(node)
    return kept


def loads_in(root: Any) -> list[Expr]:
    """The different buffer loads below `root`."""
    return distinct(nodes_in(root, tvm.ir.TensorLoad))


def variables_in(root: Any) -> set[Any]:
    """The variables below `root`, buffers included."""
    return set(nodes_in(root, tvm.ir.Var))


def substitute[Node](root: Node, values: Mapping[Any, Expr]) -> Node:
    """`root` with variables replaced."""
    return tvm_ffi.structural_map(root, (tvm.ir.Var, lambda var: values.get(var, var)))


def with_loads_replaced[Node](root: Node, pairs: Sequence[tuple[Expr, Expr]]) -> Node:
    """`root` with the second of each pair wherever it has the first, a load."""

    def replaced(load: Expr) -> Expr:
        return next((new for old, new in pairs if tvm_ffi.structural_equal(load, old)), load)

    return tvm_ffi.structural_map(root, (tvm.ir.TensorLoad, replaced)) if pairs else root


def with_distinct_lets(func: Any) -> Any:
    """An expression that is used twice binds its Let's variable twice, which TVM refuses."""
    if not nodes_in(func.body, tirx.Let):
        return func
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))["main"]


@dataclass(frozen=True)
class Window:
    """The part of a buffer from `origin` on. Indices address its last dimensions."""

    buffer: Buffer
    origin: Sequence[Expr]

    def __getitem__(self, indices: Any) -> Expr:
        indices = indices if isinstance(indices, tuple) else (indices,)
        offsets = (0,) * (len(self.origin) - len(indices)) + indices
        return self.buffer[tuple(a + b for a, b in zip(self.origin, offsets, strict=True))]

    def region(self, shape: Sequence[int]) -> Any:
        """The window as a block's read or write region."""
        extents = (1,) * (len(self.origin) - len(shape)) + tuple(shape)
        ranges = map(tvm.ir.Range.from_min_extent, self.origin, extents)
        return tirx.BufferRegion(self.buffer, list(ranges))
