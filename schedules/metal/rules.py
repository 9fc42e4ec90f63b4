"""The two Metal rules: one for a few rows, bound by memory, and one for many."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import inf
from typing import Any

from tvm import tirx

from ...descriptions.simdgroup import (
    MATRIX_SIZE,
    SIMDGROUP_INSTRUCTIONS,
    SIMDGROUP_LANES,
    THREADGROUP_BYTES,
    THREADGROUP_THREADS,
    SimdgroupInstruction,
    has_bfloat,
)
from ...expressions.script import dtype_of, with_emitted_body
from ...intrinsics.intrinsic import tensorize_placed
from ...passes.lowering import SELF_CONTAINED
from ...passes.metal_lowering import with_simdgroup_width
from ..grouped import GroupedMatmul
from ..grouped_rows import with_grouped_rows
from ..problem import Axis, Declined, Matmul
from ..rule import Decisions, Rule
from .dot_products import DotProductKernel, Sharing
from .inputs import Input
from .kernel import Kernel
from .tiled import TiledKernel, Tiling

FEW_ROWS = 8  # MLX leaves its matrix-vector kernels at 6 to 33 rows, by chip and shape
# Cautious guesses: Apple publishes neither how many values a thread nor a threadgroup can keep.
_MOST_REGISTERS = 96
_REGISTERS = 256 * _MOST_REGISTERS
_DTYPES = tuple(dict.fromkeys(in_dtype for in_dtype, _ in SIMDGROUP_INSTRUCTIONS))


class MetalRule(Rule):
    """What the rules share: the types, the limits and the function around the kernel."""

    device = "metal"
    takes_groups = True

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        if (lanes := with_simdgroup_width(target).attrs["thread_warp_size"]) != SIMDGROUP_LANES:
            raise Declined(f"thread_warp_size={lanes} is not an Apple GPU's {SIMDGROUP_LANES}")
        for dtype in (matmul.a.dtype, matmul.b.dtype, dtype_of(matmul.result)):
            if dtype not in _DTYPES:
                raise Declined(f"Metal's rules take {', '.join(_DTYPES)}, not {dtype}")
        if isinstance(matmul, GroupedMatmul):
            self.oriented = with_grouped_rows(matmul).swapped()
        else:
            self.oriented = matmul.swapped() if self._swaps() else matmul
        self.a = Input.of("a", self.oriented.a, self.oriented)
        self.b = Input.of("b", self.oriented.b, self.oriented)
        if isinstance(matmul, GroupedMatmul) and self.a.values.transposed:
            raise Declined("grouped rows must not be neighbours in memory")

    @abstractmethod
    def build(self, decisions: Decisions) -> Kernel:
        """The kernel's resources and emitter."""

    @abstractmethod
    def _swaps(self) -> bool:
        """Whether the kernel wants the factors the other way round."""

    def fault(self, decisions: Decisions) -> str | None:
        kernel, limits = self.build(decisions), self.target.attrs
        most_threads = min(int(limits["max_threads_per_block"]), THREADGROUP_THREADS)
        most_bytes = min(int(limits["max_shared_memory_per_block"]), THREADGROUP_BYTES)
        if kernel.threads > most_threads:
            return f"{kernel.threads} threads are more than {most_threads}"
        if kernel.threadgroup_bytes > most_bytes:
            return f"{kernel.threadgroup_bytes} bytes of threadgroup memory are over {most_bytes}"
        # Metal lowers a kernel's limit on threads as its use of registers grows.
        if kernel.registers > _MOST_REGISTERS or kernel.registers * kernel.threads > _REGISTERS:
            return f"{kernel.registers} values in each of {kernel.threads} threads are too many"
        return None

    def is_promising(self, decisions: Decisions) -> bool:
        """Not if half of a tile would do, unless that is the default's size."""
        kernel, default = self.build(decisions), self.build(self.default())
        return _is_needed(kernel.block_a, default.block_a, self.oriented.a.rows) and _is_needed(
            kernel.block_b, default.block_b, self.oriented.b.rows
        )

    def features(self, decisions: Decisions) -> list[float]:
        kernel = self.build(decisions)
        sizes = (kernel.block_a, kernel.block_b, kernel.threads, kernel.threadgroup_bytes)
        return [*map(float, (*sizes, kernel.registers)), *super().features(decisions)]

    def kernel(self, decisions: Decisions) -> Any:
        func = with_emitted_body(self.matmul.func, lambda: self.build(decisions).emit())
        return tensorize_placed(func.with_attr(SELF_CONTAINED, True))

    def _fitted(self, decisions: dict[str, int], halved: Sequence[str]) -> Decisions:
        """`decisions`, with those in `halved` made smaller in turn until the target takes them."""
        choices = self.choices()
        while fault := self.fault(decisions):
            name = next((name for name in halved if decisions[name] // 2 in choices[name]), None)
            if name is None:
                raise Declined(f"no kernel fits the target: {fault}")
            decisions[name] //= 2
        return decisions


class FewRows(MetalRule):
    """Decoding: weights go straight to registers, where each meets several rows."""

    name = "few_rows"

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        if (self.oriented.a.rows.bound or FEW_ROWS + 1) > FEW_ROWS:
            raise Declined(f"both operands may have more than {FEW_ROWS} rows")
        if self.b.values.transposed:
            raise Declined("neighbouring lanes would read the larger operand a row apart")

    def choices(self) -> Mapping[str, Sequence[int]]:
        longest = min(x.codes.fmt.block_size if x.codes else 32 for x in (self.a, self.b))
        return {
            "groups": (1, 2, 4, 8),
            "rows_a": (1, 2, 3, 4, 8),
            "rows_b": (1, 2, 4, 8),
            "run": tuple(run for run in (8, 16, 32) if run <= longest),
        }

    def default(self) -> Decisions:
        """MLX's matrix-vector kernel for MX weights: two SIMD-groups of four rows."""
        rows_a = min(self.oriented.a.rows.bound or FEW_ROWS, 4)
        decisions = {"groups": 2, "rows_a": rows_a, "rows_b": 4, "run": 16 if self.b.codes else 8}
        return self._fitted(decisions, ["groups"])

    def fault(self, decisions: Decisions) -> str | None:
        if decisions["rows_a"] * decisions["rows_b"] > SIMDGROUP_LANES:
            return "a SIMD-group has more sums than lanes to write them"
        return super().fault(decisions)

    def build(self, decisions: Decisions) -> Kernel:
        return DotProductKernel(self.oriented, self.a, self.b, Sharing(**decisions))

    def _swaps(self) -> bool:
        a, b = (x.rows.bound or inf for x in (self.matmul.a, self.matmul.b))
        return b < a and not (self.matmul.b.quantized and a <= FEW_ROWS)


class ManyRows(MetalRule):
    """Tiles in threadgroup memory, so that each matrix loaded feeds several products."""

    name = "many_rows"

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        self.default()  # declines a target that is too small for any tile

    @cached_property
    def instruction(self) -> SimdgroupInstruction:
        """On float32, unless a narrower type that the target has holds both operands exactly."""
        dtype = self.matmul.a.dtype
        if dtype != self.matmul.b.dtype or (
            dtype == "bfloat16" and not has_bfloat(self.target.keys)
        ):
            dtype = "float32"
        return SIMDGROUP_INSTRUCTIONS[dtype, "float32"]

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "groups_a": (1, 2, 4),
            "groups_b": (1, 2, 4),
            "matrices_a": (1, 2, 4, 8),
            "matrices_b": (1, 2, 4, 8),
            "block_k": (8, 16, 32, 64),
            "padding_bytes": (0, 16),
        }

    def default(self) -> Decisions:
        """MLX's tiles on 2 x 2 SIMD-groups. The second, 64 x 32 x 32, is llama.cpp's as well."""
        if self.matmul.b.quantized:
            tile = (4, 4, 32)
        elif not (self.a.values.transposed or self.b.values.transposed):
            tile = (8, 4, 32)
        else:
            tile = (8, 8, 16)
        decisions = {"block_k": tile[2], "padding_bytes": 16}
        for side, count, rows in (
            ("a", tile[0], self.oriented.a.rows),
            ("b", tile[1], self.oriented.b.rows),
        ):
            while count > 1 and not _is_needed(count * MATRIX_SIZE, 0, rows):
                count //= 2
            decisions[f"groups_{side}"] = min(count, 2)
            decisions[f"matrices_{side}"] = max(count // 2, 1)
        return self._fitted(
            decisions, ["groups_a", "groups_b", "block_k", "matrices_a", "matrices_b"]
        )

    def build(self, decisions: Decisions) -> Kernel:
        return TiledKernel(self.oriented, self.a, self.b, self.instruction, Tiling(**decisions))

    def _swaps(self) -> bool:
        output = self.matmul.outputs[0]
        target = tirx.BufferLoad(output.buffer, output.indices)
        return self.matmul.is_contiguous(target, self.matmul.a.rows)


def _is_needed(block: int, granted: int, rows: Axis) -> bool:
    """Whether a block is within what is granted anyway, or the rows fill over half of it."""
    return block <= granted or rows.bound is None or block < 2 * rows.bound
