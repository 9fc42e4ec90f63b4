"""What measured times add to a kernel's modelled cycles.

Under dependent launch, a kernel's time turns on how its blocks share multiprocessors with the
next one's, which no formula of ours follows to within a tenth. So a few small networks scale
the cycles. benchmarks/fit_corrections.py writes them, for each chip and rule.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import exp, log2
from pathlib import Path

import numpy as np

from ...descriptions.repacking import REPACKED
from ...expressions.script import item_bytes
from ..grouped import GroupedMatmul
from ..problem import Matmul
from ..tiles import ceil_div
from .kernel import Kernel

CORRECTIONS = Path(__file__).with_name("corrections.json")
_SCALE_VECTOR = 512  # a K of whole multiples has its MX scales in aligned 16-byte vectors


@dataclass(frozen=True)
class Correction:
    """Networks from a kernel's traits to the log of a factor, which is near 1 on average.

    Each errs in its own way where few kernels were timed, so their mean counts.
    """

    weights: Sequence[str]  # the formats and types that it serves
    shortest: int  # the least N or K that was timed
    ranges: Mapping[str, Sequence[float]]  # of each trait; values beyond are clipped
    layers: Sequence[tuple[np.ndarray, np.ndarray]]  # matrices and biases, stacked by network

    def covers(self, matmul: Matmul) -> bool:
        """Whether a matmul, with MX weights as its `a`, is like those that were timed."""
        a, b, k = matmul.a, matmul.b, matmul.k.size or 0
        if isinstance(matmul, GroupedMatmul) or matmul.batch.size != 1:
            return False
        if not (a.rows.size and item_bytes(b.dtype) == 2):
            return False
        weights = a.quantized.fmt.name if a.quantized else a.dtype
        return weights in self.weights and min(a.rows.size, k) >= self.shortest

    def factor(self, kernel: Kernel) -> float:
        """What the kernel's modelled cycles must be multiplied by."""
        traits = traits_of(kernel)
        values = np.array([[min(max(traits[n], a), b) for n, (a, b) in self.ranges.items()]])
        for matrix, bias in self.layers[:-1]:
            values = np.tanh(values @ matrix + bias)
        matrix, bias = self.layers[-1]
        return exp((values @ matrix + bias).mean())


@cache
def shipped_corrections() -> Mapping[tuple[str, str], Correction]:
    """By the names of the chip and the rule."""
    return {
        (one["chip"], one["rule"]): Correction(
            one["weights"],
            one["shortest"],
            one["ranges"],
            [(np.array(matrix), np.array(bias)) for matrix, bias in one["layers"]],
        )
        for one in json.loads(CORRECTIONS.read_text())
    }


def traits_of(kernel: Kernel) -> dict[str, float]:
    """What a network sees of a kernel."""
    plan, tiling, matmul = kernel.plan, kernel.plan.tiling, kernel.plan.matmul
    a, b = (next(panel for panel in kernel.panels if panel.role == role) for role in "AB")
    (busiest, k_tiles), resident, ahead = kernel.load, kernel.resident_blocks, tiling.stages - 1
    average, together = kernel.blocks / plan.chip.multiprocessors, min(busiest, resident)
    waves, fmt = ceil_div(busiest, resident), matmul.a.quantized and matmul.a.quantized.fmt
    rows_a, rows_b, k = map(kernel.likely_count, (matmul.a.rows, matmul.b.rows, matmul.k))
    sizes = {
        "cycles": kernel.cycles(),
        "weights": k * (rows_a if fmt else max(rows_a, rows_b)),
        "warps_a": tiling.warps_a,
        "warps_k": tiling.warps_k,
        "tiles_a": tiling.tiles_a,
        "steps": tiling.steps,
        "split_k": tiling.split_k,
        "block_b": plan.block_b,
        "stages_ahead": ahead,
        "k_tiles": k_tiles,
        "bytes_a": a.bytes,
        "bytes_b": b.used_bytes,
        "line_bytes": a.bytes / a.shape[0],
        "average_blocks": average,
        "most_blocks": busiest,
        "resident_blocks": resident,
        "waves": waves,
        "running_warps": together * plan.warps,
        "bytes_in_flight": together * min(ahead, k_tiles) * a.bytes,
    }
    others = {
        "is_dense": not fmt,
        "is_repacked": fmt is REPACKED,
        "is_nvfp4": bool(fmt and fmt.name == "nvfp4"),
        "is_flipped": not fmt and rows_a < rows_b,
        "is_split": tiling.split_k > 1,
        "is_persistent": kernel.is_persistent,
        "has_scale_vectors": k % _SCALE_VECTOR == 0,
        "early": tiling.early,
        "prefetch_kib": tiling.prefetch_kib,
        "holds": tiling.holds > 0,
        "multicast": tiling.multicast,
        "block_fill": average / busiest,
        "wave_fill": average / resident / waves,
        "k_fill": k / (k_tiles * plan.block_k * tiling.split_k),
        "shared_fill": kernel.shared_bytes * resident / plan.chip.shared_bytes,
        "loaded_at_once": min(ahead / k_tiles, 1),
        "is_loaded_at_once": k_tiles <= ahead,
        # Room for the next kernel's blocks, beside this one's.
        "room": min(max(resident / average - 1, 0), 1),
        "spare_block": min(max(resident - busiest, -1), 1),
        "fits_exactly": resident == busiest,
        "fits_twice": resident >= 2 * busiest,
        "fits_over_twice": resident > 2 * busiest,
    }
    logs = {f"log_{name}": log2(size) for name, size in sizes.items()}
    return logs | {name: float(value) for name, value in others.items()}
