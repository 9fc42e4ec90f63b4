"""Moves the constant part of a PTX address into the instruction's immediate offset.

Left to itself the CUDA compiler spends two or three instructions on each address of an unrolled
loop, although the addresses differ by constants.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..expressions.script import op_name

_INSTRUCTIONS = ("tirx.ptx.ldmatrix", "tirx.ptx.cp_async_c")  # cp.async.ca and cp.async.cg
_LARGEST_OFFSET = 2**23 - 1  # what the hardware encodes


def fold_address_offsets(func: Any) -> Any:
    """`func` with immediate offsets. Its buffers must be flat, and its indices simplified."""

    def on_call(call: Any) -> Any:
        if not op_name(call).startswith(_INSTRUCTIONS):
            return call
        return tirx.call_intrin("", call.op.name, *map(_fold, call.args))

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, on_call)))


def _fold(argument: Any) -> Any:
    is_shared = op_name(argument) == "tirx.cuda.cvta_generic_to_shared"
    pointer = argument.args[0] if is_shared else argument
    if op_name(pointer) != "tirx.address_of":
        return argument
    buffer, (index,) = pointer.args[0].source, pointer.args[0].indices
    if not (isinstance(index, tirx.Add) and isinstance(index.b, tirx.IntImm)):
        return argument
    offset = int(index.b) * tvm.DataType(buffer.dtype).itemsize
    if not 0 < offset <= _LARGEST_OFFSET:
        return argument
    base = tirx.address_of(buffer[index.a])
    base = T.cuda.cvta_generic_to_shared(base) if is_shared else base
    return tirx.call_intrin(base.ty, "tirx.ptx.addr", base, tirx.const(offset, "int32"))
