"""Supplies what the warpgroup intrinsics of a custom schedule leave open: the layout of their
shared memory, tensor maps, and fences.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ..expressions.script import Buffer, Expr, nodes_in, op_name, variables_in, when
from ..intrinsics.hopper_ptx import fence_async_proxy
from ..intrinsics.tensor_maps import TensorMap
from ..intrinsics.warpgroup import BOX_COPY, NEEDS_BOXES, load_box, store_box
from .accesses import changed_block
from .boxed_buffers import BOX_ALIGNMENT, lay_out_in_boxes
from .lowering import function_pass


def uses_warpgroups(mod: Any) -> bool:
    """Whether any function has an intrinsic that needs these passes."""
    blocks = nodes_in(list(mod.functions.values()), s_tir.SBlock)
    return any(NEEDS_BOXES in block.annotations for block in blocks)


def first_passes() -> list[Any]:
    """The start of TVM's pipeline, which settles sizes and threads, and then ours."""
    return [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerCrossThreadReduction(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        s_tir.transform.ManifestSharedMemoryLocalStage(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerAutoCopy(),
        s_tir.transform.UnifyThreadBinding(),
        function_pass(_connect_copies),
        function_pass(lay_out_in_boxes),
    ]


def last_pass() -> Any:
    """For after TVM's pipeline, which places the barriers and pools dynamic shared memory."""
    return function_pass(_fence_and_align)


def _fence_and_align(func: Any) -> Any:
    operators = {op_name(call) for call in nodes_in(func.body, tvm.ir.Call)}
    if not any("wgmma" in name or "cp_async_bulk" in name for name in operators):
        return func
    changes = [(tirx.Evaluate, _fenced), (tirx.AllocBuffer, _aligned_pool)]
    return func.with_body(tvm_ffi.structural_map(func.body, changes))


def _fenced(statement: Any) -> Any:
    """TMA and wgmma are to see what threads wrote before a barrier."""
    if op_name(statement.value) != "tirx.tvm_storage_sync":
        return statement
    return tirx.stmt_seq(tirx.Evaluate(fence_async_proxy()), statement)


def _aligned_pool(allocation: Any) -> Any:
    """TVM aligns each buffer within the pool, but not the pool itself."""
    if allocation.buffer.scope() != "shared.dyn":
        return allocation
    alignment = {"buffer_data_alignment": tirx.const(BOX_ALIGNMENT, "int32")}
    return tirx.AllocBuffer(allocation.buffer, annotations={**allocation.annotations, **alignment})


def _connect_copies(func: Any) -> Any:
    """`func` with the tensor maps of each kernel's copies encoded before its launch."""
    launches = _thread_loops(func.body)
    inner = {loop.loop_var for outer in launches for loop in _thread_loops(outer.body)}

    def on_loop(loop: Any) -> Any:
        is_kernel = loop.thread_binding is not None and loop.loop_var not in inner
        return _Kernel(loop).connected() if is_kernel else loop

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, on_loop)))


class _Kernel:
    def __init__(self, launch: Any) -> None:
        self._launch = launch
        self._threads = [
            loop for loop in _thread_loops(launch) if "threadIdx" in loop.thread_binding.thread_tag
        ]
        self._maps: dict[tuple[Buffer, tuple[int, int]], TensorMap] = {}
        self._on_host: list[Any] = []

    def connected(self) -> Any:
        launch = tvm_ffi.structural_map(self._launch, (s_tir.SBlock, self._on_block))
        return tirx.stmt_seq(*self._on_host, launch)

    def _on_block(self, block: Any) -> Any:
        def on_attribute(marked: Any) -> Any:
            if marked.attr_key != BOX_COPY:
                return marked
            return self._copy(block, loads=bool(int(marked.value)))

        if NEEDS_BOXES not in block.annotations:
            return block
        body = tvm_ffi.structural_map(block.body, (tirx.AttrStmt, on_attribute))
        return changed_block(block, body=body)

    def _copy(self, block: Any, loads: bool) -> Any:
        box, tile = sorted(block.match_buffers, key=lambda match: match.buffer.scope() == "global")
        lines, width = map(int, box.buffer.shape)
        tensor = self._map(tile.source.source, (lines, width))
        corner = tuple(span.min for span in reversed(tile.source.region))
        # Threads that would all make the same copy leave it to the first of them.
        telling_apart = self._variables_behind(block)
        is_first, group, groups = [], 0, 1
        for loop in self._threads:
            if loop.loop_var in telling_apart and loop.thread_binding.thread_tag != "threadIdx.x":
                group, groups = group * loop.extent + loop.loop_var, groups * int(loop.extent)
            else:
                is_first.append(loop.loop_var == 0)

        def emit() -> None:
            with when(*is_first):
                if loads:
                    load_box(box.buffer, tensor, corner, group, groups)
                else:
                    store_box(box.buffer, tensor, corner)

        return _statements(emit)

    def _variables_behind(self, block: Any) -> set[Any]:
        """The variables that may decide what a block copies, or whether it does."""
        deciding = [span.min for match in block.match_buffers for span in match.source.region]
        deciding += [bind.value for bind in nodes_in(self._launch, tirx.Bind)]
        for kind, field in ((tirx.IfThenElse, "condition"), (s_tir.SBlockRealize, "predicate")):
            for around in nodes_in(self._launch, kind):
                if block.match_buffers[0].buffer in variables_in(around):
                    deciding.append(getattr(around, field))
        return variables_in(deciding)

    def _map(self, whole: Buffer, box: tuple[int, int]) -> TensorMap:
        def encode() -> None:
            first, extents = whole[(0,) * len(whole.shape)], list(whole.shape)[::-1]
            name = f"{whole.name}_map"
            self._maps[whole, box] = TensorMap.encode(name, first, extents, _strides(whole), box)

        if (whole, box) not in self._maps:
            self._on_host.append(_statements(encode))
        return self._maps[whole, box]


def _strides(buffer: Buffer) -> list[Expr]:
    """Of all but the contiguous axis, from the inside out."""
    if buffer.strides:
        return list(buffer.strides)[-2::-1]
    strides = [tirx.const(1, "int64")]
    for extent in list(buffer.shape)[:0:-1]:
        strides.append(strides[-1] * extent.astype("int64"))
    return strides[1:]


def _thread_loops(root: Any) -> list[Any]:
    return [loop for loop in nodes_in(root, tirx.For) if loop.thread_binding is not None]


def _statements(emit: Callable[[], None]) -> Any:
    with IRBuilder() as builder, T.prim_func(s_tir=True, is_private=True):
        emit()
    return builder.get().body
