"""The CPU rules: two for a few rows, bound by decoding and memory, and one for many."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from ...expressions.llvm_vectors import vector_unit
from ...expressions.script import with_emitted_body
from ...intrinsics.intrinsic import tensorize_placed
from ...passes.accesses import widen_indices
from ...passes.narrow_floats import exact_narrow_floats
from ...targets import native_target
from ..grouped import GroupedMatmul
from ..problem import Declined, Matmul, Operand
from ..repacked_analysis import with_repacked_weights
from ..rule import Decisions, Rule
from .blocks import Blocking, ceil_div, cores_of
from .columns import ColumnBlocks
from .products import DotBlocks, OuterBlocks, lanes_for

_SUM_DTYPES = {
    **dict.fromkeys(("float16", "bfloat16", "float32"), "float32"),
    **{dtype: dtype for dtype in ("float64", "int32", "int64")},
}
_DOT_TILE_A = 4
_MOST_DOT_ROWS = 28  # with more, outer products won on AVX-512 for all their empty lanes
_COLUMN_CHUNK = 2048  # it only bounds the copy of the few rows
_WEIGHTS_WORTH_A_WARNING = 2**22


class CpuRule(Rule):
    """What the rules share: the vector unit, the limits and the kernel's frame."""

    takes_groups = True

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(with_repacked_weights(matmul), target)
        self.unit = vector_unit(target)
        wanted = str(matmul.result.ty.dtype)
        if wanted not in _SUM_DTYPES:
            raise Declined(f"no rule sums in {wanted}")
        self.is_grouped = isinstance(matmul, GroupedMatmul)
        # Experts and MX weights are `b` already, and stay so.
        self.can_swap = not (self.is_grouped or self.matmul.b.quantized)
        self.dtype = _SUM_DTYPES[wanted]
        self.lanes = lanes_for(self.unit, self.dtype)
        # Below this, outer products would leave too many lanes empty.
        self.few_rows = 2 * self.lanes + self.lanes // 2

    @property
    def device(self) -> str:
        return f"{self.target.attrs.get('mcpu', 'generic')} {self.unit.name}"

    def kernel(self, decisions: Decisions) -> Any:
        self._warn_if_generic()
        func = with_emitted_body(self.matmul.func, lambda: self._emit(decisions))
        kernel = tensorize_placed(func)
        return widen_indices(exact_narrow_floats(kernel, self.target))

    @abstractmethod
    def _emit(self, decisions: Decisions) -> None: ...

    def _warn_if_generic(self) -> None:
        """The code must run wherever the target says, so this machine's extensions go unused."""
        native, attrs = vector_unit(native_target()), self.target.attrs
        is_large = _length(self.matmul.b) * (self.matmul.k.size or 1) >= _WEIGHTS_WORTH_A_WARNING
        is_generic = self.unit.name == "portable" and "mcpu" not in attrs and "mattr" not in attrs
        if is_large and is_generic and native != self.unit:
            warnings.warn(
                f"the llvm target names no CPU, so this matmul cannot use {native.name}; "
                "tn.native_target() is several times faster on this machine",
                stacklevel=1,
            )

    def _with_weights_as_b(self) -> Matmul:
        """The matmul with b the operand to stream past a's rows, should those be few."""
        matmul = self.matmul
        swap = self.can_swap and _length(matmul.b) < _length(matmul.a)
        return matmul.swapped() if swap else matmul

    def _register_fault(self, sums: int) -> str | None:
        if sums > self.unit.registers - 2:
            return f"{sums} accumulators leave none of {self.unit.registers} registers to load into"
        return None


class FewRows(CpuRule):
    """Decoding: each weight is read once and meets the rows at once."""

    name = "cpu_few_rows"

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        self.few_rows = min(self.few_rows, _MOST_DOT_ROWS)
        oriented = self._with_weights_as_b()
        if oriented.runs_along_rows(oriented.b) or _rows_that_meet(oriented) > self.few_rows:
            raise Declined(f"no operand of up to {self.few_rows} rows meets one that runs along K")
        self.oriented, self.rows = oriented, int(_rows_that_meet(oriented))

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "tile_a": tuple(range(1, min(self.rows, 8) + 1)),
            "tile_b": (1, 2, 3, 4, 6, 8),
            "block_b": (64, 128, 256, 512, 1024, 2048),
            "block_k": (256, 512, 1024, 2048, 4096, 8192, 16384),
            "prefetch": (0, 1),
        }

    def default(self) -> Decisions:
        tile_a = ceil_div(self.rows, ceil_div(self.rows, _DOT_TILE_A))
        return {
            "tile_a": tile_a,
            "tile_b": 3 if tile_a == 1 else 2 * self.unit.registers // 16,
            "block_b": 512,
            "block_k": max(8192 >> (self.rows - 1).bit_length(), 1024),  # rows that fit the L1
            "prefetch": 1,
        }

    def fault(self, decisions: Decisions) -> str | None:
        return self._register_fault(decisions["tile_a"] * decisions["tile_b"])

    def _emit(self, decisions: Decisions) -> None:
        DotBlocks(
            self.oriented,
            self.dtype,
            cores_of(self.target),
            Blocking(
                self.few_rows if self.is_grouped else self.rows,
                decisions["block_b"],
                decisions["block_k"],
            ),
            decisions["tile_a"],
            decisions["tile_b"],
            self.unit,
            bool(decisions["prefetch"]),
        ).emit()


class Columns(CpuRule):
    """As FewRows, for weights whose rows are neighbours in memory."""

    name = "cpu_columns"

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        self.oriented = self._with_weights_as_b()
        self._width = (self.oriented.b.rows.size or 0) // self.lanes  # in vectors
        is_wide = self._width and self.oriented.runs_along_rows(self.oriented.b)
        if not is_wide or _rows_that_meet(self.oriented) > self.few_rows:
            raise Declined(f"no operand of up to {self.few_rows} rows meets one that runs across K")

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "vectors": tuple(count for count in (1, 2, 4) if count <= self._width),
            "lines": (2, 4, 8, 16),
            "block_b": (256, 512, 1024, 2048, 4096, 8192),
            "prefetch": (0, 1),
        }

    def default(self) -> Decisions:
        return {
            "vectors": min(self._width, 2),
            "lines": self.unit.registers // 4,
            "block_b": 8192,
            # With one row, the loads themselves run far enough ahead.
            "prefetch": int(_rows_that_meet(self.oriented) > 1),
        }

    def fault(self, decisions: Decisions) -> str | None:
        return self._register_fault(decisions["vectors"] * (decisions["lines"] + 1))

    def _emit(self, decisions: Decisions) -> None:
        ColumnBlocks(
            self.oriented,
            self.dtype,
            cores_of(self.target),
            Blocking(self.few_rows, decisions["block_b"], _COLUMN_CHUNK),
            1,
            decisions["vectors"] * self.lanes,
            self.unit,
            decisions["lines"],
            bool(decisions["prefetch"]),
        ).emit()


class ManyRows(CpuRule):
    """Cache-sized blocks, so that each weight that is decoded feeds many products."""

    name = "cpu_many_rows"

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        matmul = self.matmul

        def suits_vectors(operand: Operand) -> tuple[bool, bool, float]:
            fills_tile = _length(operand) >= 2 * self.lanes
            return fills_tile, matmul.runs_along_rows(operand), -(operand.rows.bound or 0)

        swap = self.can_swap and suits_vectors(matmul.b) > suits_vectors(matmul.a)
        self.oriented = matmul.swapped() if swap else matmul

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "vectors": (1, 2, 3, 4, 8),
            "tile_b": (2, 3, 4, 5, 6, 8, 12, 14),
            "block_a": (32, 64, 128, 256, 512),
            "block_b": (96, 192, 384, 768, 1536),
            "block_k": (64, 128, 256, 512, 1024),
        }

    def default(self) -> Decisions:
        # Without a fused multiply-add, products need registers of their own.
        most = 3 * self.unit.registers // 8 if self.unit.has_fma else 4
        rows = min(_length(self.oriented.b), most)
        tile_b = min(count for count in self.choices()["tile_b"] if count >= rows)
        vectors = 4 if 2 * tile_b <= most and _length(self.oriented.a) > 2 * self.lanes else 2
        return {
            "vectors": vectors,
            "tile_b": tile_b,
            "block_a": 128,
            "block_b": 768,
            "block_k": 256,
        }

    def fault(self, decisions: Decisions) -> str | None:
        return self._register_fault(decisions["vectors"] * decisions["tile_b"])

    def _emit(self, decisions: Decisions) -> None:
        OuterBlocks(
            self.oriented,
            self.dtype,
            cores_of(self.target),
            Blocking(decisions["block_a"], decisions["block_b"], decisions["block_k"]),
            decisions["vectors"] * self.lanes,
            decisions["tile_b"],
            self.unit,
        ).emit()


def _length(operand: Operand) -> float:
    """The most rows that an operand can have."""
    return float("inf") if operand.rows.bound is None else operand.rows.bound


def _rows_that_meet(matmul: Matmul) -> float:
    """The rows of `a` that one matrix of `b` is multiplied by; for an expert, on average."""
    rows = _length(matmul.a)
    is_shared = isinstance(matmul, GroupedMatmul) and matmul.a.rows.bound is not None
    return ceil_div(int(rows), matmul.batch.extent) if is_shared else rows
