"""The wgmma rule. What it declines goes to the mma.sync rules."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import tvm

from ...descriptions.wgmma import WGMMA_DTYPES, WgmmaTile
from ...expressions.script import item_bytes
from ..cuda.kernel import Kernel
from ..cuda.panels import has_whole_words
from ..cuda.plan import Plan, Tiling
from ..cuda.rule import CudaRule
from ..grouped import GroupedMatmul
from ..problem import Declined, Matmul, target_of
from ..rule import Alternative, Decisions
from ..sources import Source, sources_of
from ..tiles import ceil_div
from .alternatives import alternatives_to
from .kernel import WgmmaKernel
from .parts import Tensors
from .residuals import residuals_in
from .squares import SIDE
from .tensor_maps import Strided

_FEWEST_FLIPPED = 129  # with fewer rows memory is the limit, and flipping only lost on an H100
_MOST_SUMS = 320  # columns, of all of a warpgroup's tiles
_FEWEST_ROWS = 17  # below this, mma.sync's narrower tiles keep more multiprocessors busy
# On an H100, wgmma gets through so many weights faster than mma.sync, beyond so many rows.
_MANY_WEIGHTS, _MMA_SYNC_ROWS = 2**25, 24


class Warpgroups(CudaRule):
    name = "warpgroups"

    def __init__(self, matmul: Matmul, target: Any) -> None:
        super().__init__(matmul, target)
        matmul, dtype = self.oriented, self.instruction.in_dtype
        # TVM compiles for the target in scope, and only without one for the device's own "a" form.
        scoped = tvm.target.Target.current(allow_none=True)
        if not self.chip.has_wgmma or (scoped and scoped.attrs.get("arch") == "sm_90"):
            raise Declined("wgmma needs sm_90a")
        has_few_rows = (matmul.b.rows.bound or _FEWEST_ROWS) < _FEWEST_ROWS
        if dtype not in (*WGMMA_DTYPES, "tf32") or has_few_rows:
            raise Declined(f"wgmma does not pay for so few rows, or lacks {dtype}")
        if matmul.a.quantized and (dtype == "tf32" or not has_whole_words(self.sources_a[1])):
            raise Declined("the wgmma rule decodes only to 16 bits, with scales in whole words")
        self._widths = tuple(range(32, 225 if "int" in dtype else 257, 16))
        self._orientations = [self._described(matmul)]
        is_tall = (matmul.b.rows.bound or _FEWEST_FLIPPED) >= _FEWEST_FLIPPED
        if is_tall and _can_flip(matmul):
            self._orientations.append(self._described(matmul.swapped()))

    @property
    def goes_first(self) -> bool:
        matmul = self.oriented
        is_16_bit = item_bytes(matmul.b.dtype) == 2
        weights = (matmul.a.rows.size or 0) * (matmul.k.size or 0) * is_16_bit
        is_grouped, rows = isinstance(self.matmul, GroupedMatmul), matmul.b.rows.bound or 0
        return weights >= _MANY_WEIGHTS and rows > _MMA_SYNC_ROWS and not is_grouped

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "warps_a": (1, 2, 3, 4),
            "warps_k": (1, 2, 4),
            "tiles_a": (1, 2),
            "width": self._widths,
            "steps": (2, 4, 8),
            "stages": (3, 4, 5, 6, 8),
            "split_k": (1, 2, 4, 8),
            "multicast": (1, 2),
            "prefetch_kib": (0, 16),
            "holds": (0, 2, 3),
            # Tiles come in steps of 64 along A and of 16 along B, so one way round may fit better.
            "flip": tuple(range(len(self._orientations))),
        }

    def shortlist(self) -> Iterable[Decisions]:
        rows_of_a = (2, 1, 1), (2, 1, 2), (3, 1, 1), (1, 1, 1), (1, 2, 1), (1, 2, 2), (1, 4, 1)
        pipelines = (8, 4), (8, 3), (4, 6), (4, 5), (4, 4), (4, 3), (2, 5), (2, 4)
        # With MX weights, shared loads gained next to nothing on an H100, and lost up to a quarter.
        clusters = (1, 1), *[(1, 2)] * (not self.oriented.a.quantized), (2, 1), (4, 1), (8, 1)
        names = list(self.choices())
        for flip, tensors in enumerate(self._orientations):
            for a, width, cluster in product(rows_of_a, self._snug_widths(flip), clusters):
                is_persistent = a[1] == cluster[0] == 1 and width >= SIDE and bool(tensors.output)
                holds = 2 * (is_persistent and not self.oriented.a.quantized)  # decoding hides less
                if a[2] * width <= _MOST_SUMS:
                    for pipeline in pipelines:
                        values = *a, width, *pipeline, *cluster, 16, holds, flip
                        yield dict(zip(names, values, strict=True))

    def planned(self, decisions: Decisions) -> Kernel:
        sizes, one = dict(decisions), self.instruction
        tensors = self._orientations[sizes.pop("flip")]
        tile = WgmmaTile(one, sizes.pop("width") // one.n, 2 if self.oriented.a.quantized else 1)
        tiling = Tiling(warps_b=1, tiles_b=1, **sizes)
        return WgmmaKernel(Plan(tensors.matmul, tile, self.chip, tiling), tensors)

    def alternatives(self, decisions: Decisions, above: int) -> Sequence[Alternative]:
        matmul = self.oriented
        is_static = all(axis.size for axis in (matmul.batch, matmul.a.rows, matmul.k))
        if isinstance(matmul, GroupedMatmul) or not is_static:
            return ()
        main = self.planned(decisions)
        return alternatives_to(main, self._candidates, self._corrected_cycles, above)

    def _snug_widths(self, flip: int) -> list[int]:
        """Powers of two, and each width that covers B in fewer tiles than the next narrower."""
        rows = self._orientations[flip].matmul.b.rows.bound or 0
        return [
            width
            for width in self._widths
            if width.bit_count() == 1 or ceil_div(rows, width) < ceil_div(rows, width - 16)
        ]

    def _described(self, matmul: Matmul) -> Tensors:
        sources_a, source_b = self.sources_a, self.source_b
        if matmul is not self.oriented:
            sources_a = sources_of("a", matmul.a, matmul)
            (source_b,) = sources_of("b", matmul.b, matmul)
        a, b = (self._addressable(source, matmul) for source in (sources_a[0], source_b))
        output = _output_of(matmul)
        residuals = residuals_in(matmul) if output else []
        return Tensors(matmul, sources_a, source_b, a, b, output, residuals)

    def _addressable(self, source: Source, matmul: Matmul) -> Strided:
        axes = (source.rows, source.columns)[:: 1 if source.transposed else -1]
        tensor = Strided.of(source.value, axes[0], axes[1], matmul)
        if tensor is None or (source.transposed and not WgmmaTile(self.instruction).can_transpose):
            raise Declined("TMA and wgmma cannot read an operand as it lies in memory")
        return tensor


def _can_flip(matmul: Matmul) -> bool:
    """Results that go out one by one took twice as long flipped."""
    along = (matmul.a if matmul.stores_along_a else matmul.b).rows
    is_in_vectors = matmul.vector_width(target_of(matmul.outputs[0]), along, 2) == 2
    return is_in_vectors and not matmul.a.quantized and not isinstance(matmul, GroupedMatmul)


def _output_of(matmul: Matmul) -> Strided | None:
    if isinstance(matmul, GroupedMatmul):  # TMA cannot stop at the end of a group
        return None
    if len(matmul.outputs) > 1 or item_bytes(matmul.outputs[0].buffer.dtype) != 2:
        return None
    return Strided.of_results(target_of(matmul.outputs[0]), matmul)
