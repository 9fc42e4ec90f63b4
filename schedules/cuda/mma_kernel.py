"""The kernel in which every warp both copies, here with cp.async, and multiplies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.script import Buffer, Expr, named, scratch, store, unrolled, when
from ..sources import Source
from ..tiles import ceil_div
from .copies import copy_panel
from .epilogue import Epilogue
from .kernel import Kernel, Writer
from .mx_operand import MxOperand
from .operands import DenseOperand
from .panels import NARROWEST_COPY, WIDEST_COPY, Cursor, Panel
from .plan import Place, Plan
from .synchronization import await_copies, await_previous_kernel, commit_copies, sync_block
from .warp_store import WarpStore

_FLOAT64_PRODUCTS = 128  # in a cycle
_SPARE_REGISTERS = 40  # addresses, counters and temporaries


@dataclass(frozen=True)
class _Costs:
    """A multiprocessor's rates, in units a cycle; then penalties, in cycles or as shares."""

    multiplied: float  # rows of A times bytes of B
    decoded: float  # weights
    copied: float  # bytes of A
    loaded: float  # bytes of B's fragments
    written: float  # sums
    row: float
    start: float
    stall: float
    split: float
    few_warps: float
    uneven: float
    single: float = 32  # elements that are loaded one by one


_MANY_ROWS = _Costs(6700, 40, 84, 250, 3, 0, 2700, 400, 2200, 2.3, 0.15)
_FEW_ROWS = _Costs(11200, 38, 62, 760, 6.2, 0.52, 2240, 116, 2000, 1.56, 0.06)


class MmaKernel(Kernel):
    tile_alignment = 128

    def __init__(self, plan: Plan, sources_a: Sequence[Source], source_b: Source) -> None:
        super().__init__(plan)
        loose = (0, NARROWEST_COPY) if plan.matmul.a.quantized else (WIDEST_COPY,)
        of_a = [Panel(s, plan, "A", plan.threads, n) for s, n in zip(sources_a, loose, strict=True)]
        self.a = MxOperand(of_a) if plan.matmul.a.quantized else DenseOperand(of_a)
        self.b = DenseOperand([Panel(source_b, plan, "B", plan.threads, WIDEST_COPY)])
        self.panels = [*self.a.panels, *self.b.panels]
        self.epilogue = self._chosen_epilogue()

    def _chosen_epilogue(self) -> Writer:
        plan = self.plan
        # A block that fills a multiprocessor would leave it idle while the next one starts.
        is_alone = 2 * self.block_registers > plan.chip.registers and self.load[0] > 1
        takes_many_tiles = is_alone and not plan.issue_bound and WarpStore.suits(plan)
        return WarpStore(plan) if takes_many_tiles else Epilogue(plan)

    @property
    def is_persistent(self) -> bool:
        return isinstance(self.epilogue, WarpStore)

    @cached_property
    def registers(self) -> int:
        return self._sum_registers + self.a.registers + self.b.registers + _SPARE_REGISTERS

    def fault(self) -> str | None:
        if self.plan.warps > self.plan.chip.most_warps:
            return f"{self.plan.warps} warps are more than {self.plan.chip.most_warps}"
        if self.plan.tiling.early and self.plan.tiling.prefetch_kib:
            return "early loads take the place of the prefetch"
        swizzled = (x.panels[0] for x in (self.a, self.b) if not x.panels[0].is_skewed)
        if any(panel.shape[1].bit_count() != 1 for panel in swizzled):
            return "a transposed tile's width must be a power of two"
        return super().fault()

    @property
    def _decoded_weights(self) -> int:
        """For each K tile. Warps that lie side by side along B decode the same ones."""
        plan = self.plan
        return plan.block_a * plan.block_k * plan.tiling.warps_b * isinstance(self.a, MxOperand)

    def cycles(self) -> float:
        plan, tiling, (blocks, k_tiles) = self.plan, self.plan.tiling, self.load
        if self.resident_blocks == 1:  # what finds no multiprocessor waits for a second wave
            blocks = ceil_div(self.blocks, plan.reached_multiprocessors)
        together, b = min(blocks, self.resident_blocks), self.b.panels[0]
        cost = _FEW_ROWS if plan.issue_bound else _MANY_ROWS
        is_wide = plan.tile.instruction.in_dtype == "float64"
        multiplied = _FLOAT64_PRODUCTS * b.element_bytes if is_wide else cost.multiplied
        per_k_tile = (
            plan.block_a * b.bytes / multiplied
            + self._decoded_weights / cost.decoded
            + self.a.panels[0].bytes / cost.copied
            + b.bytes * tiling.warps_a / cost.loaded
            + self.a.single_loads * tiling.warps_b / cost.single
            + self.b.single_loads * tiling.warps_a / cost.single
        ) * (1 + cost.few_warps / (together * plan.warps))
        a = self.a.panels[0]
        per_k_tile += a.shape[0] * cost.row  # short stretches of a line waste requests
        per_k_tile += sum(x.used_bytes / cost.copied for x in (a, b) if not x.source.fills_sectors)
        writing = plan.block_a * plan.block_b * tiling.warps_k / cost.written
        waiting = ceil_div(blocks, together) * (
            cost.start + cost.stall * k_tiles / (tiling.stages - 1)
        )
        crowding = 1.34 if tiling.split_k > 2 else 1  # large clusters leave multiprocessors idle
        total = blocks * (k_tiles * per_k_tile + writing) * crowding + waiting
        total += cost.split * (tiling.split_k > 1)
        # Room for only some of the next kernel's blocks makes them spread unevenly.
        room = min(max(self.resident_blocks / blocks - 1, 0), 1)
        loaded_early = tiling.early * room * min((tiling.stages - 1) / max(k_tiles, 1), 1)
        return float(total * (1 + cost.uneven * (0 < room < 1)) * (1 - 0.09 * loaded_early))

    def _swizzles(self) -> dict[str, list[int]]:
        return {x.panels[0].source.name + "_tile": x.swizzle() for x in (self.a, self.b)}

    def _emit(self, launch: ExitStack) -> None:
        plan = self.plan
        warp = self._launch(launch, plan.warps)
        tiles = self._carve_tiles({})
        self.a.allocate()
        self.b.allocate()
        early = {panel: tiles[panel] for panel in self.a.panels if plan.tiling.early}
        if early:  # these copies join the first group that is committed
            with unrolled("stage", plan.tiling.stages - 1) as stage:
                self._copy(early, self._place(0, warp), Cursor(stage, stage), parts=1)
        if plan.chip.has_dependent_launch:
            self._prefetch(self.a.panels, warp)
            await_previous_kernel()
        self._enter_group(launch)
        first = self._place(0, warp)
        self._fill_pipeline({panel: tiles[panel] for panel in tiles if panel not in early}, first)
        with self._each_job() as job:
            place = self._place(job, warp) if self.is_persistent else first
            sums = self._cleared_sums()
            self._run_pipeline(tiles, sums, place)
            if self.is_persistent:  # the next tile's copies fly while this one's results go out
                with when(job + 1 < self._jobs):
                    sync_block()
                    self._fill_pipeline(tiles, self._place(job + 1, warp))
            self.epilogue.emit(self._carve_staging(), sums, place)

    def _copy(self, tiles: dict[Panel, Buffer], place: Place, cursor: Cursor, parts: int) -> None:
        """Issue one part of the copies of the block's n-th K tile, if it has so many."""
        k_tiles = self.plan.k_tiles
        absolute = replace(cursor, k_tile=place.rank * k_tiles + cursor.k_tile)
        for panel, tile in tiles.items():
            copy_panel(panel, tile, place, absolute, cursor.k_tile < k_tiles, parts)

    def _fill_pipeline(self, tiles: dict[Panel, Buffer], place: Place) -> None:
        with unrolled("stage", self.plan.tiling.stages - 1) as stage:
            self._copy(tiles, place, Cursor(stage, stage), parts=1)
            commit_copies()

    def _await_tile(self, tiles: dict[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        """A barrier, after which the block's n-th K tile is in its slot."""
        await_copies(self.plan.tiling.stages - 2)

    def _copy_ahead(self, tiles: dict[Panel, Buffer], place: Place, cursor: Cursor) -> None:
        """Given the slack, copies go out a few at a time between the products."""
        plan, steps = self.plan, self.plan.tiling.steps
        parts = 1 if plan.tiling.stages == 2 else steps - 1 if plan.issue_bound else steps // 2
        self._copy(tiles, place, cursor, parts)
        with when(cursor.step == parts - 1):
            commit_copies()

    def _run_pipeline(self, tiles: dict[Panel, Buffer], sums: Buffer, place: Place) -> None:
        """Copies run `stages - 1` K tiles ahead of the products, and fragments one step ahead."""
        plan, stages, steps = self.plan, self.plan.tiling.stages, self.plan.tiling.steps
        first = place.rank * plan.k_tiles

        def fetch(cursor: Cursor) -> None:
            self.a.fetch(tiles, place, cursor)
            self.b.fetch(tiles, place, cursor)

        self._await_tile(tiles, place, Cursor(0, 0))
        fetch(Cursor(0, first))

        def multiply(number: Expr, slot: Expr, previous: Expr, following: Expr) -> None:
            with unrolled("step", steps) as step:
                with when(step < steps - 1):
                    fetch(Cursor(slot, first + number, step + 1))
                with when(step == steps - 1):
                    # Past this barrier nobody reads the slot, so the next copy may overwrite it.
                    self._await_tile(tiles, place, Cursor(following, number + 1))
                    fetch(Cursor(following, first + number + 1))
                self._copy_ahead(tiles, place, Cursor(previous, number + stages - 1, step))
                self.a.multiply(sums, self.b, step)

        if plan.issue_bound and all(panel.is_asynchronous for panel in self.panels):
            # A copy of the loop's body for each slot makes every shared address a constant offset.
            with (
                T.serial(ceil_div(plan.k_tiles, stages), unroll=False) as lap,
                unrolled("slot", stages) as slot,
            ):
                number = named("lap", lap) * stages + slot
                with when(number < plan.k_tiles):
                    multiply(number, slot, (slot + stages - 1) % stages, (slot + 1) % stages)
            return
        # Counting slots is cheaper than a remainder by a number that is no power of two.
        slots = scratch("slots", 3, "int32")
        store(slots[1], stages - 1)
        store(slots[2], 0)
        with T.serial(plan.k_tiles, unroll=False) as number:
            store(slots[0], slots[1])
            store(slots[1], slots[2])
            store(slots[2], tirx.Select(slots[1] == stages - 1, 0, slots[1] + 1))
            multiply(named("k_tile", number), slots[1], slots[0], slots[2])
