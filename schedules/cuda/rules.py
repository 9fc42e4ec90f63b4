"""The two rules for mma.sync and MFMA: one for a few rows, bound by memory, and one for many."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from ...descriptions.mma import MatrixInstruction, MmaTile, WideningTile
from ...descriptions.repacking import InOrderTile
from ...expressions.script import loads_in
from ..grouped import GroupedMatmul
from ..problem import CONSTANT_WEIGHTS, Declined, Matmul
from ..rule import Decisions
from ..tiles import ceil_div
from .held_kernel import HeldCopyKernel
from .kernel import Kernel
from .mma_kernel import MmaKernel
from .plan import Plan, Tiling
from .rule import CudaRule

FEW_ROWS = 32
_PREFETCH_KIB = 16
_DEEP = 2048  # from this K on, small stages of MX weights always lost on an H100
_INSTRUCTION_N = "instruction_n"  # a decision only where the chip has a choice
_TILE_WIDTH = 16
_PACKED_DEPTH = 32  # one MX block, and whole vectors of 16-bit elements for every lane
# warps_a, warps_b, warps_k, tiles_a, tiles_b, steps, stages: the order of Tiling's fields.
Shape = tuple[int, int, int, int, int, int, int]

# The blocks that won most often with a few rows and MX weights on an H100, each as warps_a,
# warps_k, tiles_a and steps. With them go the stages of their rings; _ALL holds the whole of K.
_ALL = 0
_TIMED_BLOCKS = {
    (1, 4, 1, 2): (6, _ALL),
    (1, 4, 1, 4): (4,),
    (1, 4, 2, 2): (4, _ALL),
    (1, 4, 3, 2): (4, 8),
    (1, 8, 1, 2): (6, 8),
    (1, 8, 1, 4): (4, _ALL),
    (1, 8, 2, 2): (4, 6, _ALL),
    (1, 8, 2, 4): (4, _ALL),
    (1, 8, 3, 2): (4, 6, _ALL),
    (1, 8, 4, 2): (4, _ALL),
    (1, 8, 5, 2): (4,),
    (2, 2, 1, 8): (3,),
    (2, 2, 2, 4): (4, _ALL),
    (2, 4, 1, 2): (_ALL,),
    (2, 4, 2, 2): (4, _ALL),
    (2, 4, 3, 2): (4,),
    (2, 4, 7, 2): (4,),
    (2, 8, 2, 2): (6,),
    (3, 4, 1, 2): (8,),
}
_TIMED_SPLITS = {(1, 8, 1, 2): 6, (1, 8, 3, 2): 4}
# Several of these share a multiprocessor, so half a prefetch may do.
_SMALL_BLOCKS = (1, 8, 1, 2), (1, 4, 2, 2)


class MmaRule(CudaRule):
    """Kernels in which each warp has its own matrix instruction."""

    @property
    def splits(self) -> Sequence[int]:
        """Blocks can split K only where they can read each other's sums."""
        return (1, 2, 4, 8) if self.chip.has_clusters else (1,)

    def planned(self, decisions: Decisions) -> Kernel:
        sizes = dict(decisions)
        tile = self._tile(self._by_width[sizes.pop(_INSTRUCTION_N, self.instruction.n)])
        plan = Plan(self.oriented, tile, self.chip, Tiling(**sizes), isinstance(self, FewRows))
        kind = MmaKernel if self.chip.has_async_copies else HeldCopyKernel
        return kind(plan, self.sources_a, self.source_b)

    @cached_property
    def _by_width(self) -> Mapping[int, MatrixInstruction]:
        return {one.n: one for one in self.instructions}

    def _tile(self, one: MatrixInstruction) -> MmaTile:
        """One instruction wide if one or three cover the rows; packed unless ldmatrix loads it."""
        kind = InOrderTile if self.is_repacked else WideningTile if self.widens else MmaTile
        rows = self.oriented.b.rows.bound
        is_packed = self.oriented.a.quantized or not self.chip.has_ldmatrix
        # A transposed tile's width must be a power of two.
        counts = (1,) if self.source_b.transposed or isinstance(self, ManyRows) else (1, 3)
        n_repeats = 1 if rows and ceil_div(rows, one.n) in counts else ceil_div(_TILE_WIDTH, one.n)
        return kind(one, n_repeats, _PACKED_DEPTH // one.k if is_packed else 1)

    def _stages(self, *counts: int) -> Sequence[int]:
        """Only asynchronous copies can fill more than two."""
        return counts if self.chip.has_async_copies else (2,)

    def _with_each_split(self, shapes: Iterable[Shape]) -> Iterable[Decisions]:
        fitted = {one: None for shape in shapes for one in self._fitted(shape)}
        for shape, split in product(fitted, self.splits):
            yield self._decisions_of(Tiling(*shape, split_k=split))

    def _decisions_of(self, tiling: Tiling) -> Decisions:
        everything = vars(tiling) | {_INSTRUCTION_N: self.instruction.n}
        return {name: everything[name] for name in self.choices()}

    def _fitted(self, shape: Shape) -> Iterable[Shape]:
        """With no more warps than the chip takes. Longer stages stand in for more of them."""
        warps_a, warps_b, warps_k, tiles_a, tiles_b, steps, stages = shape
        choices, room = self.choices(), self.chip.most_warps // warps_a
        warps_b = min(warps_b, room)
        sizes = warps_a, warps_b, min(warps_k, room // warps_b), tiles_a, tiles_b
        if stages in choices["stages"]:
            return [(*sizes, steps, stages)]
        return [(*sizes, steps, max(choices["stages"])) for steps in choices["steps"]]


class FewRows(MmaRule):
    """Decoding: one block takes every row, and its warps split K to keep many loads in flight."""

    name = "few_rows"
    fits_tiles_to_rows = True

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        rows = self.oriented.b.rows.bound
        if rows is None or rows > FEW_ROWS:
            raise Declined(f"both operands may have more than {FEW_ROWS} rows")
        self._rows = rows
        self._tiles_b = ceil_div(rows, self._tile(self.instruction).shape[1])

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "warps_a": (1, 2, 3, 4, 8),
            "warps_b": (1,),
            "warps_k": (1, 2, 4, 8, 16),
            "tiles_a": (1, 2, 3, 4, 5, 7),
            "tiles_b": (self._tiles_b,),
            "steps": (2, 4, 8),
            "stages": self._stages(2, 3, 4, 5, 6, 8),
            "split_k": self.splits,
            "prefetch_kib": (0, 8, 16, 32) if self.chip.has_dependent_launch else (0,),
            "early": (0, 1) if self._can_load_early else (0,),
        }

    @cached_property
    def _can_load_early(self) -> bool:
        if not self.chip.has_dependent_launch or isinstance(self.matmul, GroupedMatmul):
            return False
        func = self.matmul.func
        constant = {func.params[int(number)] for number in func.attrs.get(CONSTANT_WEIGHTS, ())}
        return {load.source for load in loads_in(self.oriented.a.value)} <= constant

    def shortlist(self) -> Iterable[Decisions]:
        if self.correction:
            return self._timed_candidates()
        shapes = [(a, 1, k, tiles, self._tiles_b, s, n) for a, k, tiles, s, n in self._blocks()]
        early = max(self.choices()["early"]) * (self._rows <= 4)
        ahead = {
            "early": early,
            "prefetch_kib": _PREFETCH_KIB * (self.chip.has_dependent_launch and not early),
        }
        return ({**decisions, **ahead} for decisions in self._with_each_split(shapes))

    def _timed_candidates(self) -> Iterable[Decisions]:
        """Those that a correction can tell apart. No ring is longer than K needs."""
        rings = [(block, n, 1) for block, lengths in _TIMED_BLOCKS.items() for n in lengths]
        rings += [(block, n, split) for block, n in _TIMED_SPLITS.items() for split in (2, 4)]
        counts = self.choices()["stages"]
        found: list[Tiling] = []
        for block, stages, split in rings:
            warps_a, warps_k, tiles_a, steps = block
            shape = warps_a, 1, warps_k, tiles_a, self._tiles_b, steps
            k_tiles = ceil_div(self.matmul.k.size, warps_k * steps * _PACKED_DEPTH * split)
            enough = [n for n in counts if n > k_tiles or n == stages]
            aheads = [{"prefetch_kib": _PREFETCH_KIB}, *[{"early": 1}] * self._can_load_early]
            if block in _SMALL_BLOCKS and split == 1:
                aheads.append({"prefetch_kib": _PREFETCH_KIB // 2})
            found += [Tiling(*shape, n, split, **ahead) for n in enough[:1] for ahead in aheads]
        return map(self._decisions_of, dict.fromkeys(found))

    def _blocks(self) -> list[tuple[int, int, int, int, int]]:
        """warps_a, warps_k, tiles_a, steps and stages."""
        is_coded = self.oriented.a.quantized is not None
        is_deep = is_coded and (self.matmul.k.size or _DEEP) >= _DEEP
        is_grouped = isinstance(self.matmul, GroupedMatmul)
        if is_grouped and is_deep:
            # The model cannot tell that these read fastest. The last fits every chip.
            return [(1, 4, 2, 2, 4), (1, 4, 3, 2, 4), (1, 4, 4, 2, 4), (1, 4, 2, 2, 2)]
        # Rows of A, and the stages that keep enough of so many rows in flight.
        heights = (1, 1, 6), (1, 1, 8), (1, 2, 4), (1, 3, 4), (2, 2, 4), (1, 5, 4)
        blocks = [
            (warps_a, warps_k, tiles_a, 2, stages)
            for (warps_a, tiles_a, stages), warps_k in product(heights, (8, 4, 1))
            if not is_deep or warps_k * tiles_a >= 8
        ]
        if is_grouped:  # blocks are short, and small stages fill soon
            return [*blocks, (1, 2, 2, 2, 5), (4, 1, 1, 4, 5), (2, 2, 1, 4, 4)]
        # Longer stages: for many blocks, and to hold all of a small layer's weights early.
        blocks += [(2, 2, 2, 4, 3), (2, 2, 1, 8, 3), (1, 8, 2, 4, 5), (1, 8, 3, 4, 4)]
        if is_coded and self._rows > 16 and not self.is_repacked:  # more warps hide that decode
            blocks += [(2, 8, 1, 2, 6), (3, 4, 1, 2, 8)]
        return blocks


class ManyRows(MmaRule):
    """Large tiles, so that each fragment loaded feeds many instructions."""

    name = "many_rows"

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "warps_a": (1, 2, 4, 8),
            "warps_b": (1, 2, 4),
            "warps_k": (1, 2, 4, 8),
            "tiles_a": (1, 2, 4),
            "tiles_b": (1, 2, 4),
            "steps": (2, 4, 8),
            "stages": self._stages(2, 3, 4, 6),
            "split_k": self.splits,
            **({_INSTRUCTION_N: tuple(sorted(self._by_width))} if len(self._by_width) > 1 else {}),
        }

    def shortlist(self) -> Iterable[Decisions]:
        warps = (4, 2, 1), (2, 2, 1), (4, 1, 2), (2, 2, 2), (2, 1, 4), (1, 1, 4)
        tiles = (4, 4), (2, 4), (2, 2), (2, 1)
        pipelines = (4, 4), (4, 3), (2, 4), (2, 3)
        shapes = [(*w, *t, *p) for w, t, p in product(warps, tiles, pipelines)]
        shapes.remove((4, 2, 1, 4, 4, 4, 4))  # a hundredth slower than with three stages
        if self.instruction.in_dtype == "float64":  # its products are slow enough for small tiles
            shapes += [(4, 1, 1, 1, 1, 4, 3), (1, 2, 2, 2, 1, 2, 3)]
        return self._with_each_split(shapes)
