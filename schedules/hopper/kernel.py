"""The wgmma kernel. Its last warpgroup only loads; the others only multiply and write.

Where a warpgroup has the whole sum of a 16-bit output, blocks are persistent: each works through
many tiles, and loads for the next while it stores the last. Otherwise a block does one tile.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cuda_chips import WARP_LANES
from ...expressions.script import Buffer, Expr, named, when
from ...intrinsics.fragments import each_lane
from ...intrinsics.hopper_ptx import await_products
from ..cuda.copies import copy_panel
from ..cuda.epilogue import Epilogue
from ..cuda.panels import Cursor, Panel
from ..cuda.plan import Place
from ..cuda.synchronization import await_previous_kernel, sync_block, sync_cluster
from .async_store import AsyncStore
from .operands import BoxedPanel
from .parts import PRODUCER_REGISTERS, WgmmaParts
from .products import Products, Stage
from .residuals import ResidualLoads
from .ring import EMPTY, FULL, Ring, initialize
from .shortcut import Shortcut
from .squares import SQUARE_SWIZZLE


class WgmmaKernel(WgmmaParts):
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
                self._set_registers("dec", PRODUCER_REGISTERS)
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
