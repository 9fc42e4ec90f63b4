"""A correct schedule for a function that no rule of ours takes."""

from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from ..expressions.mx_conversion import Conversion
from ..expressions.script import nodes_in, with_distinct_lets
from ..passes.accesses import widen_indices, with_root
from ..passes.alignment import require_aligned_vectors
from ..passes.narrow_floats import exact_narrow_floats
from ..targets import cuda_chip
from .cpu.conversion import schedule_dequantize
from .cpu.loops import schedule_loops
from .cuda.conversion import conversion_kernel
from .cuda.elementwise import elementwise_kernel
from .empty_loops import without_empty_loops
from .gpu_loops import bind_loops
from .grouped import finds_experts
from .limits import grid_fault


def general_schedule(func: Any, target: Any) -> Any:
    """dlight's schedule on a GPU, and threads on a CPU. On CUDA, streams have kernels of ours."""
    func = with_distinct_lets(without_empty_loops(func))
    if isinstance(func.body, tirx.Evaluate):
        return func
    conversion = Conversion.of(func)
    if chip := cuda_chip(target):
        own = conversion_kernel(func, conversion) if conversion else elementwise_kernel(func, chip)
        if own is not None:
            return own
    if "gpu" in target.keys:
        func = _unless_empty(_schedule_gpu(func, target))
        func = require_aligned_vectors(func) if target.kind.name == "cuda" else func
    elif target.kind.name == "llvm" and conversion and not conversion.scale_rule:
        func = schedule_dequantize(func, conversion.fmt, target)
    elif target.kind.name == "llvm":
        func = schedule_loops(func)
    if target.kind.name not in ("metal", "rocm"):  # there, lowering does it for every function
        func = exact_narrow_floats(func, target)
    return widen_indices(func)


def _unless_empty(func: Any) -> Any:
    """TVM launches one block for a grid of none, and that block would reach out of bounds."""
    written = {store.buffer for store in nodes_in(func.body, tirx.BufferStore)}
    sizes = [prod(buffer.shape) for buffer in func.params if buffer in written]
    if not sizes or any(isinstance(size, int | tirx.IntImm) for size in sizes):
        return func
    # A loop that runs once or never, since TVM places no barriers inside a condition.
    root, once = func.body.block, tirx.Var("once", "int32")
    count = tirx.any(*(size > 0 for size in sizes)).astype("int32")
    return with_root(func, body=tirx.For(once, 0, count, tirx.ForKind.SERIAL, root.body))


class _Matmul(dlight.gpu.Matmul):
    """Without its branch for Metal, which imports all TVM's intrinsics and ignores the types."""

    def apply(self, func: Any, target: Any, tunable: bool) -> Any:
        is_metal = target.kind.name == "metal"
        return super().apply(func, tvm.target.Target("webgpu") if is_metal else target, tunable)


def _schedule_gpu(func: Any, target: Any) -> Any:
    gpu = dlight.gpu
    rules = [_Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
    # In a fused reduction every block would sum all the experts' counts.
    if finds_experts(func.body) or _lacks_shuffles(func, target):
        rules = rules[-1:]
    try:
        with target:
            tiled = dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))["main"]
    except (s_tir.ScheduleError, tvm.error.InternalError, AssertionError):
        # dlight's rules raise, rather than decline, on many functions that resemble a matmul.
        return bind_loops(func)
    if grid_fault(tiled):  # dlight also uses the grid's two short axes
        return bind_loops(func)
    return tiled.with_body(tvm_ffi.structural_map(tiled.body, (tirx.For, _scalar_selects)))


def _lacks_shuffles(func: Any, target: Any) -> bool:
    """Metal shuffles no 64-bit values, so its threads cannot share a reduction of them."""
    reductions = [block for block in nodes_in(func.body, s_tir.SBlock) if block.init is not None]
    dtypes = {str(region.source.dtype) for block in reductions for region in block.writes}
    return target.kind.name == "metal" and bool(dtypes & {"int64", "uint64"})


def _scalar_selects(loop: Any) -> Any:
    """TVM prints CUDA that does not compile for a vector of Selects."""
    if loop.kind != tirx.ForKind.VECTORIZED or not nodes_in(loop.body, tirx.Select):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
