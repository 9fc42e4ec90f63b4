"""What a wgmma kernel is made of, what that takes of a multiprocessor, and how long it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from ...descriptions.wgmma import SWIZZLE_BYTES, WARPGROUP_WARPS, WgmmaTile
from ...expressions.stochastic import Rounding
from ..cuda.epilogue import Epilogue
from ..cuda.kernel import Kernel
from ..cuda.mx_operand import MxOperand
from ..cuda.operands import SHARED, registers_of
from ..cuda.panels import NARROWEST_COPY, Panel
from ..cuda.plan import Plan
from ..cuda.synchronization import sync_some
from ..problem import Matmul
from ..sources import Source
from ..tiles import ceil_div
from .async_store import AsyncStore
from .coded_products import BlockScaledProducts, CodedProducts
from .operands import BoxedPanel, CodeGather
from .products import Products, PromotedProducts
from .residuals import Residual, ResidualLoads
from .squares import Squares
from .tensor_maps import Strided

_SPARE_REGISTERS = 32
PRODUCER_REGISTERS = 40  # when it gives the rest to the consumers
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


class WgmmaParts(Kernel):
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
            self.plan.chip.registers // self.tile.lanes - PRODUCER_REGISTERS
        ) // self.plan.warps
        return min(share, _MOST_LENT_REGISTERS) // 8 * 8 - self._loop_registers

    @property
    def block_registers(self) -> int:
        producer = PRODUCER_REGISTERS if self._lent_registers else self.registers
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
        return (at_launch * groups - PRODUCER_REGISTERS) // self.plan.warps // 8 * 8
