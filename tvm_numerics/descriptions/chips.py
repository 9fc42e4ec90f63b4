"""What the schedule rules need to know of a GPU, whoever makes it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Chip:
    """An architecture.

    TVM's target tags do not report its real shared memory, so the limit comes from here.
    `multiprocessors` is that of a typical card; it steers defaults and never affects results.
    """

    name: str
    shared_kib_per_block: int
    multiprocessors: int
    registers: int  # 32-bit ones, of a multiprocessor
    warp_lanes: int
    most_warps: int  # that a rule puts in one block
    reserved_shared_bytes: int = 0  # by the system, for each block

    has_async_copies: bool = False  # from global to shared memory, past the registers
    has_ldmatrix: bool = False
    has_fp8_cvt: bool = False  # from and to TVM's 8-bit floats
    has_pair_cvt: bool = False  # from two float32 to a pair of 16-bit floats, as in PTX
    has_cvt_rs: bool = False  # stochastic rounding, for a target that names the chip's "a" form
    has_fast_float64: bool = False  # its matrix instructions keep up with scalar float32
    has_clusters: bool = False  # of blocks that read each other's shared memory
    has_wgmma: bool = False
    has_dependent_launch: bool = False  # a kernel may start while its predecessor still runs

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may use."""
        return self.shared_kib_per_block * 1024
