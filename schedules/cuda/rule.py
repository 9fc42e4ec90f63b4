"""What CUDA's and ROCm's rules share: the instruction, which factor is its A, and the default."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from heapq import nsmallest
from math import log2
from typing import Any

import tvm
from tvm import tirx

from ...descriptions.cuda_chips import CudaChip
from ...descriptions.dtypes import accumulator_dtype
from ...descriptions.instructions import matrix_instructions
from ...descriptions.mma import MatrixInstruction
from ...descriptions.repacking import REPACKED
from ...expressions.script import dtype_of, nodes_in
from ...intrinsics.upcast import UPCAST_DTYPES
from ...targets import chip_of
from ..grouped import GroupedMatmul
from ..grouped_rows import with_grouped_rows
from ..problem import ALLOW_TF32, Axis, Declined, Matmul
from ..repacked_analysis import repacked_sources, with_repacked_weights
from ..rule import Decisions, Rule
from ..sources import sources_of
from .correction import Correction, shipped_corrections
from .kernel import Kernel

_WORTH_A_TRIAL = 1.3  # times the default's modelled cycles
_FINALISTS = 64  # a correction has seen few of the kernels that the formula ranks lower


class CudaRule(Rule):
    """A family of kernels on a chip's matrix instructions."""

    takes_groups = True

    def __init__(self, matmul: Matmul, target: Any) -> None:
        matmul = with_repacked_weights(matmul)
        super().__init__(matmul, target)
        chip = chip_of(target)
        if chip is None:
            name = target.attrs.get("arch") or target.attrs["mcpu"]
            raise Declined(f"{name} is not a known chip with mma.sync and cp.async, or with MFMA")
        self.chip = chip
        if not chip.has_fp8_cvt and _mentions_float8(matmul):
            raise Declined(f"{chip.name} has no float8 instructions")
        self.instructions = self._instructions(matmul)
        self.instruction = self.instructions[-1]
        # Weights are decoded in registers as the instruction's A, and the shorter side is its N.
        if isinstance(matmul, GroupedMatmul):
            matmul = with_grouped_rows(matmul)
        elif matmul.b.quantized or _has_fewer_rows(matmul.a.rows, matmul.b.rows):
            matmul = matmul.swapped()
        self.oriented = matmul
        self.is_repacked = matmul.a.quantized is not None and matmul.a.quantized.fmt is REPACKED
        if self.is_repacked and not isinstance(chip, CudaChip):
            raise Declined("only CUDA has kernels for repacked weights")
        self.sources_a = (repacked_sources if self.is_repacked else sources_of)(
            "a", matmul.a, matmul
        )
        (self.source_b,) = sources_of("b", matmul.b, matmul)
        if isinstance(matmul, GroupedMatmul) and self.source_b.transposed:
            raise Declined("grouped rows must not be neighbours in memory")

    @property
    def device(self) -> str:
        return self.chip.name

    @property
    def widens(self) -> bool:
        """Whether float32 factors go to a float64 instruction."""
        return (self.oriented.b.dtype, self.instruction.in_dtype) == ("float32", "float64")

    @cached_property
    def problem(self) -> str:
        # Records of the same shapes in tf32 are for other kernels.
        problem = super().problem
        return problem.replace(" float32", " float32>float64") if self.widens else problem

    @abstractmethod
    def planned(self, decisions: Decisions) -> Kernel:
        """The kernel for some decisions, not yet built."""

    @abstractmethod
    def shortlist(self) -> Iterable[Decisions]:
        """The candidates for the default; not all need be valid."""

    def default(self) -> Decisions:
        return self._default[1]

    def fault(self, decisions: Decisions) -> str | None:
        return self.planned(decisions).fault()

    def kernel(self, decisions: Decisions) -> Any:
        return self.planned(decisions).build()

    def can_rival(self, preferred: CudaRule) -> bool:
        return self._default[0] <= preferred._default[0]

    def is_promising(self, decisions: Decisions) -> bool:
        return self.modelled_cycles(decisions) <= _WORTH_A_TRIAL * self._default[0]

    def modelled_cycles(self, decisions: Decisions) -> float:
        return self._corrected_cycles(self.planned(decisions))

    def features(self, decisions: Decisions) -> list[float]:
        kernel = self.planned(decisions)
        plan, (blocks, k_tiles) = kernel.plan, kernel.load
        sizes = plan.tile.lanes, plan.warps, plan.block_a, plan.block_b, plan.block_k, blocks
        return [
            self._corrected_cycles(kernel) / self._default[0],
            *(log2(size) for size in (*sizes, k_tiles + 1, kernel.resident_blocks)),
            kernel.resident_blocks / blocks,
            *vars(plan.tiling).values(),
        ]

    @cached_property
    def _candidates(self) -> list[tuple[Kernel, Decisions]]:
        kernels = ((self.planned(decisions), decisions) for decisions in self.shortlist())
        return [(kernel, decisions) for kernel, decisions in kernels if not kernel.fault()]

    @cached_property
    def _default(self) -> tuple[float, Decisions]:
        finalists = nsmallest(_FINALISTS, self._candidates, key=lambda pair: pair[0].cycles())
        kernel, decisions = min(finalists, key=lambda pair: self._corrected_cycles(pair[0]))
        # A correction knows only kernels that follow themselves, which spread evenly.
        if kernel.may_pile_up and not finalists[0][0].may_pile_up:
            kernel, decisions = finalists[0]
        return self._corrected_cycles(kernel), decisions

    @cached_property
    def correction(self) -> Correction | None:
        """The correction of this rule's cycles, if matmuls like this one were timed for it."""
        found = shipped_corrections().get((self.chip.name, self.name))
        sources = self.sources_a[0], self.source_b
        is_plain = all(source.fills_sectors and not source.transposed for source in sources)
        return found if found and is_plain and found.covers(self.oriented) else None

    def _corrected_cycles(self, kernel: Kernel) -> float:
        return kernel.cycles() * (self.correction.factor(kernel) if self.correction else 1)

    def _instructions(self, matmul: Matmul) -> Sequence[MatrixInstruction]:
        dtype = matmul.a.dtype
        if matmul.b.dtype != dtype and not (matmul.b.quantized and matmul.b.dtype != "float16"):
            raise Declined(f"no instruction multiplies {dtype} by {matmul.b.dtype}")
        in_dtype = "tf32" if dtype == "float32" else dtype
        acc_dtype, wanted = accumulator_dtype(in_dtype), str(matmul.result.ty.dtype)
        found = matrix_instructions(self.chip, in_dtype, acc_dtype)
        if found and in_dtype == "tf32" and not matmul.func.attrs.get(ALLOW_TF32):
            if self.chip.has_fast_float64:
                return matrix_instructions(self.chip, "float64", "float64")
            raise Declined("tensor cores would round float32 to tf32; tn.allow_tf32 permits that")
        if wanted.endswith("64") and wanted != acc_dtype:
            raise Declined(f"no instruction sums {in_dtype} in {wanted}")
        if not found or dtype == "int4" or (matmul.b.quantized and dtype not in UPCAST_DTYPES):
            raise Declined(f"no rule multiplies {dtype} on {self.chip.name}")
        return found


def _has_fewer_rows(one: Axis, other: Axis) -> bool:
    """Rows without a bound are taken for tokens beside static weights, and otherwise for many."""
    if one.bound is None:
        return other.size is not None
    return one.size is None if other.bound is None else one.bound < other.bound


def _mentions_float8(matmul: Matmul) -> bool:
    values = nodes_in(matmul.func.body, (tirx.Cast, tvm.ir.TensorLoad))
    return any(dtype_of(value).startswith("float8") for value in values)
