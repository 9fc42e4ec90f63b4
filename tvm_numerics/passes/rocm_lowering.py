"""What the pipeline adds for ROCm, before lowering and after it."""

from collections.abc import Iterable
from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..descriptions.rocm_chips import MOST_THREADS, ROCM_CHIPS
from ..expressions.script import Buffer, Expr, nodes_in, op_name, substitute, variables_in
from ..intrinsics.intrinsic import TENSORIZED
from ..llvm_worker import try_amdgpu
from ..targets import rocm_chip
from .accesses import changed_block
from .lowering import SELF_CONTAINED, function_pass
from .metal_bfloat import round_bfloat_casts
from .narrow_floats import exact_narrow_floats
from .rocm_math import lower_kept_values
from .rocm_views import resolve_views

_LDS_IDLE = (
    0xC07F  # s_waitcnt's operand on gfx9: lgkmcnt(0), and the other counters at their maximum
)


def is_rocm(func: Any) -> bool:
    """Whether a function is bound to a ROCm target."""
    return "target" in func.attrs and func.attrs["target"].kind.name == "rocm"


def prepare_for_rocm(func: Any) -> Any:
    """A scheduled function, ready for either way of lowering."""
    _check_chip(func.attrs["target"])
    if SELF_CONTAINED not in func.attrs:  # our rules take no float8
        func = exact_narrow_floats(func, func.attrs["target"])
    func = _pin_bfloat_buffers(round_bfloat_casts(_with_static_shared_memory(func)))
    if SELF_CONTAINED not in func.attrs:
        return func
    return tirx.transform.BF16ComputeLegalize()(tvm.IRModule({"main": func}))["main"]


def check_amd_instructions(func: Any) -> None:
    """Raise ValueError for one on a CPU, where LLVM aborts, or one of gfx950's conversions on an
    earlier chip, for which LLVM emits it all the same."""
    for call in nodes_in(func.body, tvm.ir.Call):
        if not op_name(call).startswith("tirx.call_llvm_"):
            continue
        name = str(tvm.target.codegen.llvm_get_intrinsic_name(int(call.args[0])))
        target = func.attrs["target"]
        if name.startswith("llvm.amdgcn.") and not is_rocm(func):
            raise ValueError(f"{name} is for rocm targets, and this one is {target.kind.name}")
        if name.startswith("llvm.amdgcn.cvt.scalef32.pk."):
            chip = rocm_chip(target)
            if not (chip and chip.has_scaled_cvt):
                raise ValueError(
                    f"mcpu {target.attrs['mcpu']} lacks {name}; look the group up for that target"
                )


def finalize_rocm(stock: Any) -> Any:
    """TVM's last passes on device functions, with ours around them for those on ROCm."""

    @tvm.transform.module_pass(opt_level=0, name="finalize_rocm")
    def finalize(mod: Any, _context: Any) -> Any:
        kernels = list(filter(is_rocm, mod.functions.values()))
        if not kernels:
            return stock(mod)
        for kernel in kernels:
            _check_threads(kernel)
        ours = map(function_pass, (_drop_marks, _complete_barriers, resolve_views))
        mod = tvm.transform.Sequential([*ours, stock, function_pass(lower_kept_values)])(mod)
        try_amdgpu(mod, kernels[0].attrs["target"])  # what would end this process ends a child
        return mod

    return finalize


def _check_chip(target: Any) -> None:
    mcpu = str(target.attrs["mcpu"])
    if mcpu in ROCM_CHIPS:
        return
    amdgpu = tvm.target.Target({"kind": "llvm", "mtriple": target.attrs["mtriple"]})
    if mcpu not in tvm.target.codegen.llvm_get_cpu_archlist(amdgpu):
        raise ValueError(
            f"LLVM knows no mcpu {mcpu}; those with MFMA here: {', '.join(ROCM_CHIPS)}"
        )


def _check_threads(kernel: Any) -> None:
    extents = {
        str(attribute.node.thread_tag): attribute.value
        for attribute in nodes_in(kernel.body, tirx.AttrStmt)
        if attribute.attr_key == "thread_extent" and isinstance(attribute.value, tirx.IntImm)
    }
    threads = prod(int(extents.get(f"threadIdx.{axis}", 1)) for axis in "xyz")
    limit = tvm.rocm().max_threads_per_block if tvm.rocm().exist else MOST_THREADS
    if threads > limit:
        raise ValueError(
            f"{kernel.attrs['global_symbol']} has {threads} threads in a block, and on this "
            f"machine TVM compiles ROCm kernels for at most {limit}"
        )


def _with_static_shared_memory(func: Any) -> Any:
    """TVM tells LLVM that dynamic shared memory is empty. On AMD, static arrays may be as large."""
    buffers = filter(tirx.is_buffer_var, variables_in(func.body))
    static = {buffer: _static(buffer) for buffer in buffers if buffer.scope() == "shared.dyn"}
    return func.with_body(substitute(func.body, static)) if static else func


def _static(buffer: Buffer) -> Buffer:
    return tirx.decl_buffer(
        buffer.shape,
        buffer.dtype,
        buffer.name,
        strides=buffer.strides,
        elem_offset=buffer.elem_offset,
        scope="shared",
        data_alignment=buffer.data_alignment,
        offset_factor=buffer.offset_factor,
        layout=None,
    )


def _pin_bfloat_buffers(func: Any) -> Any:
    """TVM widens a bfloat16 buffer to float32 unless it sees its pointer, which a mark shows."""

    def on_block(block: Any) -> Any:
        if TENSORIZED not in block.annotations:
            return block
        marks = _marks(match.buffer for match in block.match_buffers)
        return changed_block(block, body=tirx.stmt_seq(*marks, *tirx.stmt_list(block.body)))

    def on_sequence(sequence: Any) -> Any:
        marked = []
        for statement in tirx.stmt_list(sequence):
            marked.append(statement)
            if isinstance(statement, tirx.AllocBuffer):
                marked += _marks([statement.buffer])
        return tirx.stmt_seq(*marked)

    # Our rules' kernels are legalised while a matched buffer is not yet known as its source.
    callback = (
        (tirx.SeqStmt, on_sequence) if SELF_CONTAINED in func.attrs else (s_tir.SBlock, on_block)
    )
    return func.with_body(tvm_ffi.structural_map(func.body, callback))


def _marks(buffers: Iterable[Buffer]) -> list[Expr]:
    return [buffer.access_ptr("") for buffer in buffers if buffer.dtype == "bfloat16"]


def _drop_marks(func: Any) -> Any:
    def on_statement(statement: Any) -> Any:
        return tirx.Evaluate(0) if op_name(statement.value) == "tirx.tvm_access_ptr" else statement

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Evaluate, on_statement)))


def _complete_barriers(func: Any) -> Any:
    """TVM emits a bare s_barrier, which from gfx90a on does not wait for accesses to the LDS.

    For a barrier within a wavefront it emits nothing, and LLVM may then reorder the accesses.
    """

    is_gfx9 = str(func.attrs["target"].attrs["mcpu"]).startswith("gfx9")

    def emit(name: str, *operands: int) -> Any:
        return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.amdgcn.{name}", *operands))

    def on_statement(statement: Any) -> Any:
        if op_name(statement.value) != "tirx.tvm_storage_sync":
            return statement
        if statement.value.args[0].value == "warp":
            return emit("wave.barrier")
        if not statement.value.args[0].value.startswith("shared"):
            return statement
        barrier = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
        return tirx.stmt_seq(emit("s.waitcnt", _LDS_IDLE), barrier) if is_gfx9 else barrier

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Evaluate, on_statement)))
