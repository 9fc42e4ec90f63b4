"""bfloat16 on Metal.

Memory holds it as uint16 and arithmetic is float32, as TVM's legalisation leaves them. That needs
no `bfloat` type, whose vectors TVM would print as scalars. These passes mend the rest.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..descriptions.simdgroup import MATRIX_SIZE, SIMDGROUP_LANES, has_bfloat
from ..expressions.narrow_floats import rounded_to_bfloat16
from ..expressions.script import Buffer, Expr, dtype_of, nodes_in, op_name, substitute
from ..intrinsics.simdgroup import MATRIX_SCOPE

_ELEMENTS = MATRIX_SIZE**2
_LOAD, _STORE = "tirx.simdgroup_load", "tirx.simdgroup_store"
_POINTER, _PITCH = 2, 3  # among the arguments of both

# Rounding reads its operand several times, which would multiply along a chain of casts. A Let would
# help, but legalisation skips a Let's value. So rounding stays one call until that is over.
_NARROW = "tirx.numerics_bfloat16_code"


def _lower_narrow(call: Any) -> Expr:
    wide = tirx.Var("wide", call.args[0].ty)
    lanes = list(range(tvm.DataType(dtype_of(call)).lanes))
    if len(lanes) == 1:
        return tirx.Let(wide, call.args[0], _narrowed(wide))
    codes = [_narrowed(tirx.Shuffle([wide], [lane])) for lane in lanes]
    return tirx.Let(wide, call.args[0], tirx.Shuffle(codes, lanes))


tvm.ir.register_op_attr(_NARROW, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
tvm.ir.register_op_attr(_NARROW, "TVectorizable", True)
tirx.register_intrin_lowering(_NARROW, "default", f=_lower_narrow)


def round_bfloat_casts(func: Any) -> Any:
    """Spell out each cast to bfloat16. TVM drops some, and in others turns a NaN into zero."""

    def on_cast(cast: Any) -> Expr:
        if dtype_of(cast) != "bfloat16":
            return cast
        code = tirx.call_intrin("uint16", _NARROW, cast.value.astype("float32"))
        return tirx.reinterpret("bfloat16", code)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Cast, on_cast)))


def mend_access_pointers(func: Any) -> Any:
    """Legalisation makes a bfloat16 buffer uint16, but a pointer into it float32."""

    def on_call(call: Any) -> Expr:
        if op_name(call) != "tirx.tvm_access_ptr":
            return call
        annotation, data, *rest = call.args
        is_torn = dtype_of(annotation) == "float32" and str(data.ty.element_type) == "uint16"
        return tirx.tvm_access_ptr("uint16", data, *rest) if is_torn else call

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, on_call)))


def lower_bfloat_matrices(func: Any) -> Any:
    """Give the SIMD-group matrices that legalisation left as uint16 a type that Metal has."""
    is_native = has_bfloat(func.attrs["target"].keys)
    dtype = "bfloat16" if is_native else "float32"
    matrices = {
        old: tirx.decl_buffer(old.shape, dtype, old.name, scope=MATRIX_SCOPE, layout=None)
        for old in (allocation.buffer for allocation in nodes_in(func.body, tirx.AllocBuffer))
        if old.scope() == MATRIX_SCOPE and old.dtype == "uint16"
    }
    if not matrices:
        return func
    staging = None if is_native else _Staging(func)

    def on_statement(statement: Any) -> Any:
        call = statement.value
        if (
            op_name(call) == "tirx.make_filled_simdgroup_matrix"
            and call.args[0].args[0] in matrices
        ):
            return _with_arguments(call, {2: tirx.Cast(dtype, call.args[2])})
        if not (op_name(call) in (_LOAD, _STORE) and call.args[0].args[0] in matrices):
            return statement
        if staging:
            return staging.move(call)
        pointer = call.args[_POINTER]
        as_bfloat = tvm.ir.PointerType(tvm.ir.PrimType(dtype), pointer.ty.storage_scope)
        return _with_arguments(call, {_POINTER: tirx.reinterpret(as_bfloat, pointer)})

    body = substitute(tvm_ffi.structural_map(func.body, (tirx.Evaluate, on_statement)), matrices)
    return func.with_body(
        tirx.stmt_seq(tirx.AllocBuffer(staging.buffer), body) if staging else body
    )


class _Staging:
    """A float32 tile for each SIMD-group, through which its lanes convert a matrix."""

    def __init__(self, func: Any) -> None:
        launches = {
            str(attribute.node.thread_tag): (attribute.node.var.astype("int32"), attribute.value)
            for attribute in nodes_in(func.body, tirx.AttrStmt)
            if attribute.attr_key == "thread_extent"
        }
        thread, threads = tirx.const(0, "int32"), 1
        for axis in "xyz":
            index, extent = launches.get(f"threadIdx.{axis}", (0, 1))
            thread, threads = thread + index * threads, threads * int(extent)
        self._lane = tirx.truncmod(thread, SIMDGROUP_LANES)
        self._first = tirx.truncdiv(thread, SIMDGROUP_LANES) * _ELEMENTS
        size = threads // SIMDGROUP_LANES * _ELEMENTS
        self.buffer = tirx.decl_buffer((size,), "float32", "widened", scope="shared", layout=None)

    def move(self, call: Any) -> Any:
        """A load or store of bfloat16 memory, as one of this tile."""
        corner = call.args[_POINTER].args[0]
        own_corner = tirx.address_of(self.buffer[self._first])
        on_tile = _with_arguments(call, {_POINTER: own_corner, _PITCH: MATRIX_SIZE})
        copies = []
        for first in range(0, _ELEMENTS, SIMDGROUP_LANES):
            number = self._lane + first
            row, column = tirx.truncdiv(number, MATRIX_SIZE), tirx.truncmod(number, MATRIX_SIZE)
            index = corner.indices[0] + row * call.args[_PITCH] + column
            copies.append(self._copy(call, corner.source, index, self._first + number))
        barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "warp"))
        steps = (
            [*copies, barrier, on_tile] if op_name(call) == _LOAD else [on_tile, barrier, *copies]
        )
        return tirx.stmt_seq(*steps, barrier)

    def _copy(self, call: Any, memory: Buffer, index: Expr, own_index: Expr) -> Any:
        if op_name(call) == _STORE:
            return tirx.BufferStore(memory, _narrowed(self.buffer[own_index]), [index])
        widened = memory[index].astype("uint32") << tirx.const(16, "uint32")
        return tirx.BufferStore(self.buffer, tirx.reinterpret("float32", widened), [own_index])


def _narrowed(value: Expr) -> Expr:
    """The uint16 code of the nearest bfloat16, ties to even."""
    return (tirx.reinterpret("int32", rounded_to_bfloat16(value)) >> 16).astype("uint16")


def _with_arguments(call: Any, changed: dict[int, Expr]) -> Any:
    arguments = (changed.get(number, old) for number, old in enumerate(call.args))
    return tirx.Evaluate(tirx.call_intrin("void", call.op.name, *arguments))
