"""Hopper's instructions for custom schedules. Each is over when it returns.

They describe shared memory as plain rows. `passes/warpgroup_kernels.py` then gives it the layout
of TMA's boxes, which is also the one that wgmma reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..descriptions.cuda_chips import WARP_LANES
from ..descriptions.layouts import weigh_bits
from ..descriptions.mma import MmaTile
from ..descriptions.wgmma import SWIZZLE_BYTES, WARPGROUP_WARPS, WgmmaTile
from ..expressions.script import (
    Buffer,
    Expr,
    Window,
    alias,
    item_bytes,
    named,
    scratch,
    store,
    unrolled,
    when,
)
from .fragments import GuardedIntrinsic, each_lane, fragment_parameter
from .hopper_ptx import (
    commit_and_await,
    expect_bytes,
    fence_async_proxy,
    fence_registers,
    init_barrier,
    store_matrices,
)
from .intrinsic import Parameter
from .tensor_maps import ALIGNMENT, TensorMap
from .transfers import Load, Store
from .wgmma import Slabs, Wgmma

# A block annotation: true if the intrinsic's shared memory must lie in boxes, false if it may.
NEEDS_BOXES = "numerics.needs_boxes"
# Marks the statements of a copy, which the pass emits again with a tensor map from the host.
BOX_COPY = "numerics.box_copy"
BOX_LINES = 64  # unless an instruction reads more at once
_LANES = WARPGROUP_WARPS * WARP_LANES


def _tile_parameter(name: str, shape: tuple[int, int], dtype: str, scope: str) -> Parameter:
    return Parameter(name, shape, dtype, scope, ALIGNMENT // item_bytes(dtype))


@dataclass(frozen=True)
class WarpgroupCompute(GuardedIntrinsic):
    """C += A B, with B in shared memory, and A there too unless it is `a_in_registers`."""

    tile: WgmmaTile
    scope: str
    trans_a: bool
    trans_b: bool
    a_in_registers: bool = False

    def name_parts(self) -> Sequence[str]:
        a = "registers_a" if self.a_in_registers else ""
        flags = "trans_a" * self.trans_a, "trans_b" * self.trans_b
        return "wgmma", self.tile.shape_name, self.tile.instruction.in_dtype, self.scope, a, *flags

    def parameters(self) -> Sequence[Parameter]:
        tile, (m, n, k), dtype = self.tile, self.tile.shape, self.tile.storage("A")
        a = _tile_parameter("A", (k, m) if self.trans_a else (m, k), dtype, self.scope)
        b = _tile_parameter("B", (n, k) if self.trans_b else (k, n), dtype, self.scope)
        if self.a_in_registers:
            a = fragment_parameter("A", self._load_a.layout, dtype)
        return fragment_parameter("C", tile.layout("C"), tile.storage("C")), a, b

    def loops(self) -> tuple[str, tuple[int, ...]]:
        return "SSR", self.tile.shape

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        (i, j, k), acc_dtype = indices, self.tile.storage("C")
        in_a = (k, i) if self.trans_a else (i, k)
        c = buffers[0][self.tile.layout("C").owner(i, j)]
        a = buffers[1][self._load_a.layout.owner(*in_a) if self.a_in_registers else in_a]
        b = buffers[2][(j, k) if self.trans_b else (k, j)]
        return c, c + a.astype(acc_dtype) * b.astype(acc_dtype)

    def implement(self, *buffers: Buffer) -> None:
        T.sblock_attr({NEEDS_BOXES: True})
        a_slabs = None if self.a_in_registers else Slabs(BOX_LINES, self.trans_a)
        instruction = Wgmma(self.tile, a_slabs, Slabs(BOX_LINES, not self.trans_b))
        operands = [
            buffer if p.scope == "warp" else self._as_slabs(buffer, p)
            for buffer, p in zip(buffers, instruction.parameters(), strict=True)
        ]
        fence_registers()
        instruction.implement(*operands)
        commit_and_await(pending=0)

    @property
    def _load_a(self) -> Load:
        return WarpgroupLoad(self.tile, "A", self.scope, self.trans_a)

    def _as_slabs(self, tile: Buffer, slabs: Parameter) -> Buffer:
        first = tirx.address_of(tile[0, 0])
        view = T.decl_buffer(slabs.shape, slabs.dtype, data=first, scope=self.scope)
        return named(f"{slabs.name}_slabs", view)


class WarpgroupLoad(Load):
    """A's fragment: each warp loads its sixteen rows as it would for mma.sync."""

    def implement(self, *buffers: Buffer) -> None:
        T.sblock_attr({NEEDS_BOXES: False})
        (fragment, memory), one = buffers, self.tile.instruction
        plan = Load(MmaTile(one), "A", self.scope, self.transposed)._ldmatrix()
        assert plan
        with each_lane(_LANES) as lane:
            rows = Window(memory, (lane // WARP_LANES * one.m, 0)[:: -1 if self.transposed else 1])
            self._load_matrices(plan, self._words(fragment, lane), rows, lane)


class WarpgroupStore(Store):
    """memory = fragment, one element at a time, which suits any layout."""

    def implement(self, *buffers: Buffer) -> None:
        T.sblock_attr({NEEDS_BOXES: False})
        super().implement(*buffers)


class RoundedStore(Store):
    """Shared memory = fragment, rounded to the 16-bit type of the inputs, by stmatrix."""

    def name_parts(self) -> Sequence[str]:
        m, n, _ = self.tile.shape
        return "stmatrix", f"m{m}n{n}", self.tile.storage("A"), self.scope

    def parameters(self) -> Sequence[Parameter]:
        memory = _tile_parameter("tile", self.layout.shape, self.tile.storage("A"), self.scope)
        return memory, self._fragment()

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        element, value = super().assignment(buffers, indices)
        return element, value.astype(self.tile.storage("A"))

    def implement(self, *buffers: Buffer) -> None:
        T.sblock_attr({NEEDS_BOXES: False})
        (memory, fragment), dtype = buffers, self.tile.storage("A")
        with each_lane(_LANES) as lane, unrolled("part", self.layout.elements // 8) as part:
            values = scratch("values", 8, dtype)
            for i in range(8):
                store(values[i], fragment[lane, 8 * part + i].astype(dtype))
            words = alias("words", values[0], 4)
            # Lane l of a warp names row l % 8 of matrix l // 8; the four make up a 16 x 16 square.
            row = weigh_bits(lane, [1, 2, 4, 8, 0, 16, 32])
            first = memory[row, 16 * part + weigh_bits(lane, [0, 0, 0, 0, 8])]
            store_matrices(first, words)


@dataclass(frozen=True)
class BoxCopy(GuardedIntrinsic):
    """TMA copies `lines` rows of 128 bytes, from global memory if it `loads`, and else to it."""

    lines: int
    dtype: str
    scope: str
    loads: bool

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns that one copy moves."""
        return self.lines, SWIZZLE_BYTES // item_bytes(self.dtype)

    def name_parts(self) -> Sequence[str]:
        verb = "tma_load" if self.loads else "tma_store"
        return verb, "{}x{}".format(*self.shape), self.dtype, self.scope

    def parameters(self) -> Sequence[Parameter]:
        box = _tile_parameter("box", self.shape, self.dtype, self.scope)
        tile = _tile_parameter("tile", self.shape, self.dtype, "global")
        return (box, tile) if self.loads else (tile, box)

    def loops(self) -> tuple[str, tuple[int, ...]]:
        return "SS", self.shape

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        return buffers[0][tuple(indices)], buffers[1][tuple(indices)]

    def implement(self, *buffers: Buffer) -> None:
        T.sblock_attr({NEEDS_BOXES: True})
        box, tile = buffers if self.loads else buffers[::-1]
        with each_lane(_LANES) as lane, T.attr(0, BOX_COPY, int(self.loads)), when(lane == 0):
            tensor = TensorMap.encode(
                "map", tile[0, 0], self.shape[::-1], [tile.strides[0]], self.shape
            )
            if self.loads:
                load_box(box, tensor, (0, 0), 0, 1)
            else:
                store_box(box, tensor, (0, 0))


def load_box(
    box: Buffer, tensor: TensorMap, corner: tuple[Expr, ...], group: Expr, groups: int
) -> None:
    """By one thread of a warpgroup. The others learn of it at the block's next barrier."""
    barriers = named("arrived", T.alloc_buffer((groups,), "uint64", scope="shared"))
    barrier, size = tirx.address_of(barriers[group]), int(box.shape[0]) * SWIZZLE_BYTES
    init_barrier(barrier, 1)
    T.evaluate(fence_async_proxy())
    expect_bytes(barrier, size)
    tensor.load(box[0, 0], corner, barrier, 1)
    T.evaluate(T.cuda.mbarrier_wait(barrier, 0))
    T.evaluate(T.ptx["mbarrier.inval.shared.b64"](barrier))


def store_box(box: Buffer, tensor: TensorMap, corner: tuple[Expr, ...]) -> None:
    """By one thread of a warpgroup."""
    tensor.store(box[0, 0], corner)
    T.evaluate(T.ptx["cp.async.bulk.wait_group"](0))
