"""NVIDIA chips with mma.sync and cp.async, by SM number."""

from dataclasses import dataclass

WARP_LANES = 32


@dataclass(frozen=True)
class CudaChip:
    """What the schedule rules need to know of an architecture.

    TVM's target tags report 48 KB of shared memory for every chip, so the limit comes from here.
    `multiprocessors` is that of a typical card; it steers defaults and never affects results.
    """

    sm: int
    shared_kib_per_block: int
    multiprocessors: int
    has_cvt_rs: bool = False  # stochastic rounding, for a target that names the chip's "a" form

    @property
    def shared_bytes(self) -> int:
        """The most dynamic shared memory that one block may use."""
        return self.shared_kib_per_block * 1024

    @property
    def has_fp8_cvt(self) -> bool:
        """Whether cvt converts from and to the 8-bit floats."""
        return self.sm >= 89

    @property
    def has_clusters(self) -> bool:
        """Whether blocks can be launched in clusters that read each other's shared memory."""
        return self.sm >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether warpgroups can multiply asynchronously; later chips have other instructions."""
        return self.sm == 90

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel may start while its predecessor in the stream still runs."""
        return self.sm >= 90


CUDA_CHIPS = {
    chip.sm: chip
    for chip in (
        CudaChip(80, 163, 108),
        CudaChip(86, 99, 84),
        CudaChip(87, 163, 16),
        CudaChip(89, 99, 128),
        CudaChip(90, 227, 132),
        CudaChip(100, 227, 148, has_cvt_rs=True),
        CudaChip(103, 227, 148, has_cvt_rs=True),
        CudaChip(110, 227, 20),
        CudaChip(120, 99, 170),
        CudaChip(121, 99, 48),
    )
}
