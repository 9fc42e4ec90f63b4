"""Rewrites the indices of buffer accesses."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..expressions.script import Buffer, Expr


def map_indices(root: Any, change: Callable[[Buffer, list[Expr]], list[Expr]]) -> Any:
    """`root` with the indices of every load and store passed through `change`."""

    def on_load(load: Any) -> Any:
        return tirx.BufferLoad(load.source, change(load.source, list(load.indices)))

    def on_store(stmt: Any) -> Any:
        return tirx.BufferStore(stmt.buffer, stmt.value, change(stmt.buffer, list(stmt.indices)))

    return tvm_ffi.structural_map(
        root, [(tvm.ir.TensorLoad, on_load), (tirx.BufferStore, on_store)]
    )


def changed_block(block: Any, **changes: Any) -> Any:
    """A copy of an SBlock with some fields replaced."""
    fields = "iter_vars reads writes name_hint body init alloc_buffers match_buffers annotations"
    return s_tir.SBlock(*(changes.get(name, getattr(block, name)) for name in fields.split()))


def with_root(func: Any, **changes: Any) -> Any:
    """`func` with some fields of its root block replaced."""
    return func.with_body(s_tir.SBlockRealize([], True, changed_block(func.body.block, **changes)))


def with_checks_first(func: Any, checks: list[Any]) -> Any:
    """`func` with `checks` at the start of its root block."""
    if not checks:
        return func
    return with_root(func, body=tirx.stmt_seq(*checks, *tirx.stmt_list(func.body.block.body)))


def widen_indices(func: Any) -> Any:
    """Index with 64 bits wherever a buffer may hold 2^31 elements; TVM would let 32 bits wrap."""

    def widen(buffer: Buffer, indices: list[Expr]) -> list[Expr]:
        return [index.astype("int64") for index in indices] if _may_be_huge(buffer) else indices

    return func.with_body(map_indices(func.body, widen))


def _may_be_huge(buffer: Buffer) -> bool:
    size = 1
    for extent in buffer.shape:
        if not isinstance(extent, tirx.IntImm):
            return True
        size *= int(extent)
    return size >= 2**31
