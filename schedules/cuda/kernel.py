"""What every matmul kernel on matrix instructions has: resources, a launch, a shared pool."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import cached_property
from math import ceil, prod
from typing import Any, ClassVar, Protocol

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.script import Buffer, Expr, named, unrolled, when, with_emitted_body
from ...intrinsics.intrinsic import tensorize_placed
from ...intrinsics.mma import Fill
from ...passes.lowering import SELF_CONTAINED
from ...passes.swizzle import SWIZZLES
from ..problem import Axis
from ..tiles import ceil_div, rows_in_use
from .copies import prefetch_panel
from .groups import Group, find_group
from .operands import SHARED, allocate_fragments, fragment_at, registers_of
from .panels import Panel
from .plan import Place, Plan, locate
from .synchronization import DEPENDENT_LAUNCH

_MOST_REGISTERS = 255
_POOL_ALIGNMENT = 1024  # the period of the widest swizzle
_ASSUMED_DYNAMIC_EXTENT = 1024
_CUDA_DEVICE, _MULTIPROCESSOR_COUNT = 2, 7  # in DLPack's device types and TVM's DeviceAttrKind


class Writer(Protocol):
    """An epilogue, which passes results through a staging buffer in shared memory."""

    dtype: str
    bytes: int

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the staging buffer."""

    def emit(self, staging: Buffer, sums: Buffer, place: Place) -> None:
        """Write the accumulators to the outputs."""


class Kernel(ABC):
    """Knows a plan's resources and cost, and emits its TIR."""

    tile_alignment: ClassVar[int]
    panels: Sequence[Panel]
    epilogue: Writer

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._group: Group | None = None
        self._assumed_extent = _ASSUMED_DYNAMIC_EXTENT

    def with_rows(self, count: int) -> Kernel:
        """The same kernel, modelled for a dynamic extent of `count`."""
        other = copy(self)
        other._assumed_extent = count
        for name in ("blocks", "load"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def shared_bytes(self) -> int:
        """The block's shared memory."""
        return self._tile_bytes

    @property
    @abstractmethod
    def registers(self) -> int:
        """An estimate of the registers of a thread that multiplies."""

    @property
    @abstractmethod
    def is_persistent(self) -> bool:
        """Whether a block takes tile after tile."""

    @abstractmethod
    def cycles(self) -> float:
        """A rough model of the run time, on CUDA fitted on an H100. It only ranks candidates."""

    @abstractmethod
    def _swizzles(self) -> dict[str, list[int]]:
        """The swizzle of each shared buffer that has one."""

    @abstractmethod
    def _emit(self, launch: ExitStack) -> None:
        """Emit the host's part, call `_launch`, and emit the device's part."""

    @property
    def block_registers(self) -> int:
        """The registers of a whole block."""
        return self.plan.threads * self.registers

    @cached_property
    def resident_blocks(self) -> int:
        """How many blocks fit on one multiprocessor."""
        chip = self.plan.chip
        available, needed = (
            size + chip.reserved_shared_bytes for size in (chip.shared_bytes, self.shared_bytes)
        )
        return min(available // needed, chip.registers // self.block_registers)

    @cached_property
    def blocks(self) -> int:
        """How many tiles there are, or are likely to be, each block of a cluster counting."""
        plan, matmul = self.plan, self.plan.matmul
        along_a = self.likely_count(matmul.a.rows, plan.block_a * plan.tiling.multicast)
        if rows := plan.grouped_rows:
            along_b = ceil(rows.likely_tiles(rows_in_use(rows, plan.block_b), self._assumed_extent))
        else:
            along_b = self.likely_count(matmul.batch) * self.likely_count(
                matmul.b.rows, plan.block_b
            )
        return along_a * along_b * plan.cluster

    @cached_property
    def load(self) -> tuple[int, int]:
        """The blocks that the busiest multiprocessor runs, and the K tiles of each."""
        k_tiles = self.likely_count(
            self.plan.matmul.k, self.plan.block_k * self.plan.tiling.split_k
        )
        return ceil_div(self.blocks, self._usable_multiprocessors), k_tiles

    def likely_count(self, axis: Axis, tile: int = 1) -> int:
        """How many tiles cover an axis, or are assumed to."""
        return int(ceil_div(self._assumed_extent if axis.bound is None else axis.bound, tile))

    @property
    def _usable_multiprocessors(self) -> int:
        return self.plan.chip.multiprocessors

    @property
    def may_pile_up(self) -> bool:
        """Whether, after a different kernel, long blocks may share a multiprocessor needlessly."""
        return False

    def fault(self) -> str | None:
        """Why the kernel cannot run, or None if it can."""
        if self.shared_bytes > self.plan.chip.shared_bytes:
            return f"{self.shared_bytes} bytes of shared memory are more than the chip has"
        if self.registers > _MOST_REGISTERS or not self.resident_blocks:
            return f"about {self.registers} registers a thread are more than the chip has"
        return None

    def build(self) -> Any:
        """The tensorized PrimFunc, with the signature of the function that it replaces."""

        def emit() -> None:
            with when(*(count > 0 for count in self.plan.grid)), ExitStack() as launch:
                self._emit(launch)

        func = with_emitted_body(self.plan.matmul.func, emit)
        attributes: dict[str, Any] = {SWIZZLES: self._swizzles(), SELF_CONTAINED: True}
        attributes |= DEPENDENT_LAUNCH if self.plan.chip.has_dependent_launch else {}
        return tensorize_placed(func.with_attr(attributes))

    def _launch(self, launch: ExitStack, warps: int) -> Expr:
        """Enter the device, and return the warp's number."""
        size, self._clusters = self.plan.cluster, prod(self.plan.grid)
        resident = min(self.resident_blocks, 2)
        if self.is_persistent:
            query = T.call_packed("runtime.GetDeviceAttr", _CUDA_DEVICE, 0, _MULTIPROCESSOR_COUNT)
            room = named("multiprocessors", T.Bind(query)) * resident // size
            self._clusters = tirx.max(tirx.min(room, self._clusters), 1)

        def bind(name: str, extent: Expr, thread: str) -> Expr:
            return named(name, launch.enter_context(T.thread_binding(0, extent, thread)))

        self._first_job = bind("block", self._clusters * size, "blockIdx.x") // size
        self._rank = bind("rank", size, "clusterCtaIdx.x") if size > 1 else 0
        warp = bind("warp", warps, "threadIdx.y")
        launch.enter_context(T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", resident))
        pool = T.alloc_buffer((self.shared_bytes,), "uint8", scope=SHARED, align=_POOL_ALIGNMENT)
        self._pool = named("pool", pool)
        return warp

    @property
    def _jobs(self) -> Expr:
        """How many tiles the running block takes."""
        if not self.is_persistent:
            return 1
        remaining = prod(self.plan.grid) - self._first_job
        return tirx.truncdiv(remaining + self._clusters - 1, self._clusters)

    @contextmanager
    def _each_job(self) -> Iterator[Expr]:
        """Run the body for each of those tiles."""
        with T.serial(self._jobs, unroll=False) if self.is_persistent else nullcontext(0) as number:
            yield number

    def _place(self, number: Expr, warp: Expr) -> Place:
        """Where a warp works during the block's n-th job."""
        return locate(
            self.plan, self._first_job + number * self._clusters, warp, self._rank, self._group
        )

    def _enter_group(self, scope: ExitStack) -> None:
        """In a grouped matmul, find the block's rows, and do what follows only if it has some."""
        plan = self.plan
        if rows := plan.grouped_rows:
            height, tile = rows_in_use(rows, plan.block_b), self._first_job // plan.grid[1]
            self._group = find_group(rows, height, tile, plan.tile.lanes, plan.chip)
            scope.enter_context(when(self._group.end > 0))

    def _prefetch(self, panels: Sequence[Panel], warp: Expr) -> None:
        """Ask the L2 for the start of A, while the previous kernel runs.

        That kernel may yet change a grouped matmul's counts, which only wastes the prefetch.
        """
        plan = self.plan
        k_tiles = ceil_div(plan.tiling.prefetch_kib * 1024, panels[0].bytes)
        if not (k_tiles and isinstance(plan.k_tiles, int)):
            return
        with ExitStack() as guess:
            if plan.grouped_rows:  # later blocks start after the wait, and would search in vain
                at_once = plan.chip.multiprocessors * self.resident_blocks // plan.cluster
                guess.enter_context(when(self._first_job < at_once))
            self._enter_group(guess)
            place = self._place(0, warp)
            for panel in panels:
                prefetch_panel(panel, place, place.rank * plan.k_tiles, min(k_tiles, plan.k_tiles))

    def _carve(self, name: str, offset: int, shape: tuple[int, ...], dtype: str) -> Buffer:
        """A buffer at a byte offset in the pool."""
        data = tirx.address_of(self._pool[offset])
        return named(name, T.decl_buffer(shape, dtype, data=data, scope=SHARED, layout=None))

    def _ring_bytes(self, panel: Panel) -> int:
        size = self.plan.tiling.stages * panel.bytes
        return int(ceil_div(size, self.tile_alignment) * self.tile_alignment)

    @cached_property
    def _pipeline_bytes(self) -> int:
        return sum(map(self._ring_bytes, self.panels))

    @cached_property
    def _staging_offset(self) -> int:
        """A block that is done with its pipeline stages its results in the same memory."""
        return self._pipeline_bytes if self.is_persistent else 0

    @cached_property
    def _tile_bytes(self) -> int:
        return max(self._pipeline_bytes, self._staging_offset + self.epilogue.bytes)

    def _carve_tiles(self, shapes: Mapping[Panel, tuple[int, ...]]) -> dict[Panel, Buffer]:
        """Each panel's stages, in its own shape unless another is given."""
        tiles, offset = {}, 0
        for panel in self.panels:
            shape = (self.plan.tiling.stages, *shapes.get(panel, panel.shape))
            tiles[panel] = self._carve(panel.source.name + "_tile", offset, shape, panel.dtype)
            offset += self._ring_bytes(panel)
        return tiles

    def _carve_staging(self) -> Buffer:
        return self._carve(
            "staging", self._staging_offset, self.epilogue.shape, self.epilogue.dtype
        )

    @property
    def _sum_registers(self) -> int:
        tile, tiling = self.plan.tile, self.plan.tiling
        return tiling.tiles_a * tiling.tiles_b * registers_of(tile.layout("C"), tile.storage("C"))

    def _cleared_sums(self) -> Buffer:
        """The warp's accumulators."""
        tile, counts = self.plan.tile, (self.plan.tiling.tiles_a, self.plan.tiling.tiles_b)
        sums = allocate_fragments("sums", counts, tile.layout("C"), tile.storage("C"))
        with unrolled("i", counts[0]) as i, unrolled("j", counts[1]) as j:
            Fill(tile).place(fragment_at(sums, i, j))
        return sums
