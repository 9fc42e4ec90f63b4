"""Turns accesses through a view of shared or local memory into accesses of the array itself.

TVM's LLVM back end casts the pointer of every declared buffer to the global address space, which
on AMD's GPUs holds neither the LDS nor registers.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..expressions.llvm_vectors import span
from ..expressions.script import Buffer, Expr, dtype_of, item_bytes, nodes_in, op_name


def resolve_views(func: Any) -> Any:
    """`func`, whose buffers are flat, with no view but those of global memory."""
    pointers = [call for call in nodes_in(func.body, tvm.ir.Call) if _is_address(call)]
    if any(call.args[0].source.scope() == "global" for call in pointers):
        func = func.without_attr("tirx.noalias")  # or LLVM is told that a view overlaps nothing
    return func.with_body(_Resolver(func.body).rewritten())


class _Resolver:
    def __init__(self, body: Any) -> None:
        self._body = body
        self._arrays = {stmt.buffer: stmt.buffer for stmt in nodes_in(body, tirx.AllocBuffer)}
        self._roots = {array: array for array in self._arrays}
        for view in nodes_in(body, tirx.DeclBuffer):
            if (root := self._roots.get(_target(view.data)[0])) is not None:
                self._roots[view.buffer] = root
                self._arrays[root] = _no_coarser(self._arrays[root], item_bytes(view.buffer.dtype))
        # Where each view starts, in elements of its array.
        self._starts = {
            view: tirx.Var(f"{view.name}_start", "int32")
            for view in self._roots
            if view not in self._arrays
        }

    def rewritten(self) -> Any:
        return tvm_ffi.structural_map(
            self._body,
            [
                (tvm.ir.TensorLoad, self._on_load),
                (tirx.BufferStore, self._on_store),
                (tirx.AllocBuffer, self._on_allocation),
                (tirx.DeclBuffer, self._on_view),
                (tvm.ir.Call, _without_cast_in_address),
            ],
        )

    def _on_allocation(self, allocation: Any) -> Any:
        return tirx.AllocBuffer(self._arrays[allocation.buffer], annotations=allocation.annotations)

    def _on_view(self, view: Any) -> Any:
        if view.buffer not in self._starts:
            return view
        buffer, index = _target(view.data)  # an element's address is already in the array's terms
        start = index.base if isinstance(index, tirx.Ramp) else index
        return tirx.Bind(
            self._starts[view.buffer], self._starts.get(buffer, 0) + start.astype("int32")
        )

    def _on_load(self, load: Any) -> Any:
        if not self._moves(load.source):
            return load
        return tirx.reinterpret(dtype_of(load), self._element(load.source, *load.indices))

    def _on_store(self, stmt: Any) -> Any:
        if not self._moves(stmt.buffer):
            return stmt
        element = self._element(stmt.buffer, *stmt.indices)
        # TVM takes a reinterpreted integer 0 for a null pointer.
        is_zero = isinstance(stmt.value, tirx.IntImm) and int(stmt.value) == 0
        dtype = dtype_of(element)
        value = stmt.value.astype(dtype) if is_zero else tirx.reinterpret(dtype, stmt.value)
        return tirx.BufferStore(element.source, value, element.indices)

    def _moves(self, buffer: Buffer) -> bool:
        return buffer in self._roots and not buffer.same_as(self._arrays[self._roots[buffer]])

    def _element(self, buffer: Buffer, index: Expr) -> Expr:
        array = self._arrays[self._roots[buffer]]
        start, ratio = (
            self._starts.get(buffer, 0),
            item_bytes(buffer.dtype) // item_bytes(array.dtype),
        )
        if ratio == 1:
            return array[index + start]
        lanes = index.ty.dtype.lanes
        if lanes > 1 and not (isinstance(index, tirx.Ramp) and _is_one(index.stride)):
            raise ValueError(f"a vector of {buffer.name} must be contiguous on ROCm; it is {index}")
        first = start + (index.base if lanes > 1 else index) * ratio
        return array[span(first, lanes * ratio)]


def _is_one(value: Expr) -> bool:
    return isinstance(value, tirx.IntImm) and int(value) == 1


def _is_address(call: Any) -> bool:
    return op_name(call) == "tirx.address_of"


def _target(pointer: Expr) -> tuple[Buffer | None, Expr]:
    """The buffer that a pointer is known to lie in, and the index there."""
    if _is_address(pointer):
        return pointer.args[0].source, pointer.args[0].indices[0]
    is_whole = op_name(pointer) == "tirx.buffer_data"
    return pointer.args[0] if is_whole else None, tirx.const(0, "int32")


def _without_cast_in_address(call: Any) -> Any:
    if _is_address(call) and isinstance(call.args[0], tvm.ir.Call):
        return tirx.address_of(call.args[0].args[0])
    return call


def _no_coarser(array: Buffer, size: int) -> Buffer:
    """The array, with elements of at most `size` bytes."""
    ratio = item_bytes(array.dtype) // size
    if ratio <= 1:
        return array
    shape = (array.shape[0] * ratio,)
    return tirx.decl_buffer(shape, f"uint{8 * size}", array.name, scope=array.scope(), layout=None)
