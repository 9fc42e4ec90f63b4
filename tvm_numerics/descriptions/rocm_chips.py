"""AMD's CDNA chips, by LLVM's name."""

from dataclasses import dataclass

WAVEFRONT_LANES = 64


@dataclass(frozen=True)
class RocmChip:
    """What intrinsics and schedule rules need to know of an architecture.

    Shared memory is the LDS. `multiprocessors` counts the compute units of a typical device; it
    steers defaults and never affects results.
    """

    name: str
    shared_kib_per_block: int
    multiprocessors: int
    has_scaled_cvt: bool = False  # from the OCP's 4-bit and 8-bit floats, times a power of two
    mfma_flushes_subnormals: bool = False

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may use."""
        return self.shared_kib_per_block * 1024


ROCM_CHIPS = {
    chip.name: chip
    for chip in (
        RocmChip("gfx90a", 64, 104, mfma_flushes_subnormals=True),
        RocmChip("gfx942", 64, 304),
        RocmChip("gfx950", 160, 256, has_scaled_cvt=True),
    )
}
