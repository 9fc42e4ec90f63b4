"""NVIDIA chips with mma.sync and cp.async, by SM number."""

import re
from dataclasses import dataclass, replace

from .chips import Chip

WARP_LANES = 32


@dataclass(frozen=True, kw_only=True)
class CudaChip(Chip):
    """Its features follow from its number."""

    sm: int
    warp_lanes: int = WARP_LANES


def _chip(sm: int, shared_kib_per_block: int, multiprocessors: int) -> CudaChip:
    return CudaChip(
        sm=sm,
        name=f"sm_{sm}",
        shared_kib_per_block=shared_kib_per_block,
        multiprocessors=multiprocessors,
        registers=65536,
        most_warps=16,
        reserved_shared_bytes=1024,
        has_async_copies=True,
        has_ldmatrix=True,
        has_fp8_cvt=sm >= 89,
        has_pair_cvt=True,
        has_cvt_rs=sm in (100, 103),
        has_fast_float64=sm in (80, 90),
        has_clusters=sm >= 90,
        has_wgmma=sm == 90,  # later chips have other instructions
        has_dependent_launch=sm >= 90,
    )


CUDA_CHIPS = {
    chip.sm: chip
    for chip in (
        _chip(80, 163, 108),
        _chip(86, 99, 84),
        _chip(87, 163, 16),
        _chip(88, 99, 84),
        _chip(89, 99, 128),
        _chip(90, 227, 132),
        _chip(100, 227, 148),
        _chip(103, 227, 148),
        _chip(110, 227, 20),
        _chip(120, 99, 170),
        _chip(121, 99, 48),
    )
}


def sm_number(arch: str) -> int:
    """90 for "sm_90" and for "sm_90a"; 0 for what is no architecture."""
    parts = re.fullmatch(r"sm_(\d+)[af]?", arch)
    return int(parts[1]) if parts else 0


def find_cuda_chip(arch: str) -> CudaChip | None:
    """The chip that an architecture names, if it is in the table."""
    chip = CUDA_CHIPS.get(sm_number(arch))
    return chip if chip is None or arch.endswith("a") else replace(chip, has_cvt_rs=False)
