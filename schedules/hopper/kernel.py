"""The wgmma kernel. Its last warpgroup only loads; the others only multiply and write.

Where a warpgroup has the whole sum of a 16-bit output, blocks are persistent: each works through
many tiles, and loads for the next while it stores the last. Otherwise a block does one tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cuda_chips import WARP_LANES
from ...descriptions.wgmma import SWIZZLE_BYTES, WARPGROUP_WARPS, WgmmaTile
from ...expressions.script import Buffer, Expr, named, when
from ...expressions.stochastic import Rounding
from ...intrinsics.fragments import each_lane
from ...intrinsics.hopper_ptx import await_products
from ..cuda.copies import copy_panel
from ..cuda.epilogue import Epilogue
from ..cuda.kernel import Kernel
from ..cuda.mx_operand import MxOperand
from ..cuda.operands import SHARED, registers_of
from ..cuda.panels import NARROWEST_COPY, Cursor, Panel
from ..cuda.plan import Place, Plan
from ..cuda.synchronization import await_previous_kernel, sync_block, sync_cluster, sync_some
from ..problem import Matmul
from ..sources import Source
from ..tiles import ceil_div
from .async_store import AsyncStore
from .coded_products import BlockScaledProducts, CodedProducts
from .operands import BoxedPanel, CodeGather
from .products import Products, PromotedProducts, Stage
from .residuals import Residual, ResidualLoads
from .ring import EMPTY, FULL, Ring, initialize
from .shortcut import Shortcut
from .squares import SQUARE_SWIZZLE, Squares
from .tensor_maps import Strided

_SPARE_REGISTERS = 32
_PRODUCER_REGISTERS = 40  # when it gives the rest to the consumers
_MOST_LENT_REGISTERS = 232
_MOST_WARPGROUPS = 4
_FEWEST_SHARED_STAGES = 4  # with three, MX kernels took a fifth longer on an H100
_LONGEST_BOX = 256


@dataclass(frozen=True, eq=False)
class Tensors:
    """A matmul's inputs, and how TMA addresses them and, if it can, the output."""

    matmul: Matmul
    sources_a: Sequence[Source]
    source_b: Source
    a: Strided
    b: Strided
    output: Strided | None
    residuals: Sequence[Residual]


class WgmmaKernel(Kernel):
    tile_alignment = 1024  # the period of TMA's swizzle

    def __init__(self, plan: Plan, tensors: Tensors) -> None:
        super().__init__(plan)
        assert isinstance(plan.tile, WgmmaTile)
        self.tile, tiling = plan.tile, plan.tiling
        of_a = [
            Panel(s, plan, "A", self.tile.lanes, NARROWEST_COPY * n)
            for n, s in enumerate(tensors.sources_a)
        ]
        of_b = Panel(tensors.source_b, plan, "B", self.tile.lanes)
        self.a, self.b = (
            BoxedPanel(of_a[0], tensors.a),
            BoxedPanel(of_b, tensors.b, tiling.multicast),
        )
        self.panels = [of_b, *of_a]
        # Rows of scales are too short and seldom aligned for TMA, so they come by cp.async.
        self.scales = of_a[1:]
        self.weights = None
        if quantized := plan.matmul.a.quantized:
            gather = CodeGather(self.tile, "A", SHARED, codes_per_byte=quantized.fmt.codes_per_byte)
            self.weights = MxOperand(of_a, gather)
            coded = CodedProducts if self.weights.upcast.scaled else BlockScaledProducts
            self.products: Products = coded(self.tile, self.a, self.b, self.weights)
        else:
            kind = PromotedProducts if self.tile.sums_coarsely else Products
            self.products = kind(self.tile, self.a, self.b)
        self._slabbed = [self.b] if self.weights else [self.a, self.b]  # what wgmma reads itself
        self.epilogue = Epilogue(plan, sync=partial(sync_some, 1, plan.threads))
        self._residuals = None
        if tensors.output and AsyncStore.suits(plan):
            self.epilogue = AsyncStore(plan, tensors.output, self._free_registers)
            loads = ResidualLoads(Squares(plan), tensors.residuals, of_b.bytes)
            self._residuals = loads if loads.residuals else None

    @property
    def is_persistent(self) -> bool:
        return isinstance(self.epilogue, AsyncStore)

    @cached_property
    def shared_bytes(self) -> int:
        return self._tile_bytes + len(self._arrivals) * 8 * self.plan.tiling.stages

    @cached_property
    def registers(self) -> int:
        kept = self.epilogue.registers if isinstance(self.epilogue, AsyncStore) else 0
        return self._loop_registers + kept

    @property
    def _arrivals(self) -> list[int]:
        """At each kind of barrier: from the producer, from warps, and from threads."""
        plan, blocks = self.plan, self.plan.tiling.multicast
        by_warps = [plan.warps * WARPGROUP_WARPS * blocks] * (blocks > 1 or not self.scales)
        return [
            1 + len(self.scales) * self.tile.lanes,
            *by_warps,
            *[plan.threads] * len(self.scales),
        ]

    @property
    def _loop_registers(self) -> int:
        return self._sum_registers + self.products.registers + _SPARE_REGISTERS

    @property
    def _free_registers(self) -> int:
        """What is left to a consumer if its block has a multiprocessor to itself."""
        share = (
            self.plan.chip.registers // self.tile.lanes - _PRODUCER_REGISTERS
        ) // self.plan.warps
        return min(share, _MOST_LENT_REGISTERS) // 8 * 8 - self._loop_registers

    @property
    def block_registers(self) -> int:
        producer = _PRODUCER_REGISTERS if self._lent_registers else self.registers
        return self.plan.threads * self.registers + self.tile.lanes * producer

    @property
    def may_pile_up(self) -> bool:
        return self.resident_blocks > self.load[0]

    def fault(self) -> str | None:
        plan = self.plan
        if plan.warps > _MOST_WARPGROUPS:
            return f"{plan.warps} warpgroups are more than {_MOST_WARPGROUPS}"
        if (
            registers_of(self.tile.layout("C"), "float32") + _SPARE_REGISTERS
            > self._launch_registers
        ):
            return "one instruction's sums must fit the registers that a thread starts with"
        if plan.tiling.holds and not self.is_persistent:
            return "only persistent blocks hold results back"
        if plan.tiling.multicast > 1 and not self.is_persistent:
            return "only persistent blocks share their loads"
        if plan.tiling.multicast > 1 and self.scales and plan.tiling.stages < _FEWEST_SHARED_STAGES:
            return "so short a ring cannot hide the wait for both shared loads and scales"
        if max(self.a.shape[1], self.b.shape[1]) > _LONGEST_BOX:
            return f"a TMA box has at most {_LONGEST_BOX} lines"
        if any(x.panel.shape[1] * x.panel.element_bytes % SWIZZLE_BYTES for x in self._slabbed):
            return "wgmma's operands must be whole boxes of 128-byte lines"
        if self.weights and self.a.shape[0] > 1:
            return "a stage's codes must fit in one box"
        return super().fault()

    def cycles(self) -> float:
        plan, tiling, (blocks, k_tiles) = self.plan, self.plan.tiling, self.load
        a, b = self.a.panel, self.b.panel
        decoding = plan.block_a * plan.block_k * self.products.decoding_slots / 760
        multiplying = plan.block_a * b.bytes / 4096
        of_a, of_b = (x.bytes * (1 if x.source.fills_sectors else 1.5) for x in (a, b))
        loading = (of_a + of_b / tiling.multicast) / 75
        reads_of_a = 1 if self.weights else 2
        sharing = (reads_of_a * a.bytes + b.bytes * (1 + plan.block_a / self.tile.shape[0])) / 130
        per_k_tile = max(multiplying, decoding, loading, sharing) + 60 / (tiling.stages - 2)
        # Decoding competes with wgmma for registers, and overlaps best with another warpgroup's.
        together = 1 if self.is_persistent else min(blocks, self.resident_blocks)
        per_k_tile += 0.8 * min(multiplying, decoding) + loading / 13
        per_k_tile += decoding * (0.3 if plan.warps * together > 1 else 0.9)
        per_k_tile += sum(120 if panel.is_skewed else 35 for panel in self.scales)
        results_a_cycle = 5.5 if not self.is_persistent else 24 if tiling.holds else 19
        writing = plan.block_a * plan.block_b * tiling.warps_k / results_a_cycle
        if Rounding.of(plan.matmul.outputs[0].value):  # along A, half of a call's bits go unused
            writing += plan.block_a * plan.block_b / (12 if plan.matmul.stores_along_a else 22)
        waves = 1 if self.is_persistent else ceil_div(blocks, self.resident_blocks)
        # Busy multiprocessors share the L2, and the power that sets their clock.
        crowding = 1 + 0.3 * self.blocks / (blocks * plan.chip.multiprocessors)
        starting = 7500 * waves + 2000 * min(tiling.split_k - 1, 2) + 800 * (tiling.multicast > 1)
        total = blocks * (k_tiles * per_k_tile + writing) * crowding + starting
        return float(0.62 * total)  # the fit leaves the scale open; this matches mma.sync's model

    @property
    def _usable_multiprocessors(self) -> int:
        return self.plan.reached_multiprocessors

    @property
    def _launch_registers(self) -> int:
        return self.plan.chip.registers // (self.plan.threads + self.tile.lanes) // 8 * 8

    @property
    def _lent_registers(self) -> int:
        """What each consumer may use after the producer gives up registers; 0 if none need to."""
        groups, at_launch = self.plan.warps + 1, self._launch_registers
        if self.registers <= at_launch:
            return 0
        return (at_launch * groups - _PRODUCER_REGISTERS) // self.plan.warps // 8 * 8

    def _swizzles(self) -> dict[str, list[int]]:
        """Only for what threads address themselves; wgmma undoes TMA's swizzle on its own."""
        swizzles = (
            {self.a.panel.source.name + "_tile": self.weights.swizzle()} if self.weights else {}
        )
        if self.is_persistent:
            swizzles["staging"] = SQUARE_SWIZZLE
        if self._residuals:
            swizzles["residual_tile"] = SQUARE_SWIZZLE
        return swizzles

    def _emit(self, launch: ExitStack) -> None:
        plan = self.plan
        mapped: list[BoxedPanel | AsyncStore | ResidualLoads] = [self.a, self.b]
        if isinstance(self.epilogue, AsyncStore):
            mapped += [self.epilogue, *filter(None, [self._residuals])]
        for tensor in mapped:
            tensor.encode()
        group = self._launch(launch, plan.warps + 1)
        tiles = self._carve_tiles({boxed.panel: boxed.shape for boxed in self._slabbed})
        shape = len(self._arrivals), plan.tiling.stages
        barriers = self._carve("barriers", self._tile_bytes, shape, "uint64")

        with each_lane(self.tile.lanes) as lane, when(group == plan.warps, lane == 0):
            for tensor_map in (one for tensor in mapped for one in tensor.maps):
                tensor_map.prefetch()
            initialize(barriers, self._arrivals)
        with when(group == 0):
            self._prefetch(self.panels[1:], 0)
        sync_cluster() if plan.tiling.multicast > 1 else sync_block()
        await_previous_kernel()
        self._enter_group(launch)

        # The shuffle tells the compiler that a warp agrees on this, as wgmma's descriptors need.
        everyone = tirx.const(0xFFFFFFFF, "uint32")
        group = named(
            "group", T.Bind(T.tvm_warp_shuffle(everyone, group, 0, WARP_LANES, WARP_LANES))
        )
        with T.If(group == plan.warps):
            with T.Then():
                self._set_registers("dec", _PRODUCER_REGISTERS)
                self._produce(tiles, barriers)
                if isinstance(self.epilogue, Epilogue):
                    self.epilogue.stand_by()
            with T.Else():
                self._set_registers("inc", self._lent_registers)
                self._consume(tiles, barriers, group % plan.warps)

    def _set_registers(self, direction: str, count: int) -> None:
        if self._lent_registers:
            T.evaluate(T.ptx[f"setmaxnreg.{direction}.sync.aligned.u32"](count))

    def _produce(self, tiles: dict[Panel, Buffer], barriers: Buffer) -> None:
        plan, ring = self.plan, Ring(barriers, EMPTY)
        with each_lane(self.tile.lanes) as lane, when(bool(self.scales) or lane == 0):
            with self._each_job() as job:
                place = self._place(job, 0)
                with T.serial(plan.k_tiles, unroll=False) as number:
                    cursor = Cursor(ring.slot, place.rank * plan.k_tiles + named("k_tile", number))
                    ring.wait()
                    with when(lane == 0):
                        ring.expect(self.a.bytes_at(place) + self.b.bytes_at(place))
                        for boxed in (self.a, self.b):
                            boxed.load(tiles[boxed.panel], place, cursor, ring.full, self._rank)
                    for panel in self.scales:
                        copy_panel(panel, tiles[panel], place, cursor)
                        ring.expect_own_copies(panel.is_asynchronous)
                    ring.advance()
                if self._residuals:
                    self._produce_residuals(self._residuals, ring, place, lane)
            # Its own copies, and the other blocks' releases, must find this block still there.
            if self.scales or plan.tiling.multicast > 1:
                with T.serial(plan.tiling.stages, unroll=False):
                    ring.wait()
                    ring.advance()

    def _produce_residuals(
        self, loads: ResidualLoads, ring: Ring, place: Place, lane: Expr
    ) -> None:
        view = self._carve_residuals(loads)
        for squares in loads.slots():
            ring.wait()
            with when(lane == 0):
                loads.load(view, ring, place, squares)
            for panel in self.scales:  # the barrier counts on these arrivals in every phase
                ring.expect_own_copies(panel.is_asynchronous)
            ring.advance()

    def _carve_residuals(self, loads: ResidualLoads) -> Buffer:
        """The ring of B, which comes first in the pool."""
        return self._carve("residual_tile", 0, loads.shape, "uint16")

    def _consume(self, tiles: dict[Panel, Buffer], barriers: Buffer, group: Expr) -> None:
        plan, ring, staging = self.plan, Ring(barriers, FULL), self._carve_staging()
        overlapping = self.epilogue if isinstance(self.epilogue, AsyncStore) else None

        def release_previous(exists: Expr) -> None:
            with each_lane(self.tile.lanes) as lane, when(exists):
                ring.release_previous(lane % WARP_LANES, plan.tiling.multicast, bool(self.scales))

        def awaited(number: Expr) -> Stage:
            ring.wait()
            cursor = Cursor(ring.slot, place.rank * plan.k_tiles + number)
            return Stage(tiles, sums, place, cursor, partial(release_previous, number > 0))

        def multiply(products: Products, stage: Stage, number: Expr) -> None:
            products.multiply(stage)
            if overlapping:
                overlapping.write_held(staging, group, number, job > 0)
            ring.advance()
            # ptxas 13.0 may move reads of the sums above a wait that follows the loop.
            with when(number == plan.k_tiles - 1):
                await_products(0)

        if overlapping:
            overlapping.allocate()
            if loads := self._residuals:
                view, release = self._carve_residuals(loads), partial(release_previous, True)
                overlapping.read_residuals = loads.reader(view, ring, release)
        with self._each_job() as job:
            place, sums = self._place(job, group), self._cleared_sums()
            shortcut = Shortcut.before(self.products)
            done = shortcut.run(place, sums, awaited, multiply) if shortcut else 0
            with T.serial(plan.k_tiles - done, unroll=False) as number:
                number = named("k_tile", number) + done
                multiply(self.products, awaited(number), number)
            await_products(0)  # without this one, it would serialise the loop's instructions
            release_previous(True)
            self.epilogue.emit(staging, sums, place)
        if overlapping:
            overlapping.finish(staging, group, self._jobs > 0)
