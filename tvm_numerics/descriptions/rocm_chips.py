"""AMD's CDNA chips, by LLVM's name."""

from dataclasses import dataclass

from .chips import Chip

WAVEFRONT_LANES = 64
MOST_THREADS = 256  # in a block: what TVM promises LLVM when it has no GPU to ask


@dataclass(frozen=True, kw_only=True)
class RocmChip(Chip):
    """Shared memory is the LDS, a multiprocessor is a compute unit, and a warp is a wavefront."""

    shared_kib_per_block: int = 64
    registers: int = 4 * 512 * WAVEFRONT_LANES  # on each of four SIMDs, 512 for every lane
    warp_lanes: int = WAVEFRONT_LANES
    most_warps: int = MOST_THREADS // WAVEFRONT_LANES

    has_scaled_cvt: bool = False  # from the OCP's 4-bit and 8-bit floats, times a power of two
    mfma_flushes_subnormals: bool = False


ROCM_CHIPS = {
    chip.name: chip
    for chip in (
        RocmChip(name="gfx90a", multiprocessors=104, mfma_flushes_subnormals=True),
        RocmChip(name="gfx942", multiprocessors=304),
        RocmChip(name="gfx950", multiprocessors=256, shared_kib_per_block=160, has_scaled_cvt=True),
    )
}
