"""The back end for ROCm targets."""

from collections.abc import Sequence
from typing import Any

from ...descriptions.rocm_chips import ROCM_CHIPS, WAVEFRONT_LANES
from ...llvm_worker import host_object
from ..backend import Geometry, Kernel, Translation
from ..errors import EmulationError
from .instructions import define_instructions
from .retargeting import Module

_MAX_GRID_THREADS = 2**32 - 1  # along one axis, as a dispatch packet counts them


class RocmBackend:
    """Emulates CDNA chips, from the optimised LLVM IR that becomes their machine code."""

    lanes = WAVEFRONT_LANES

    def __init__(self, target: Any) -> None:
        mcpu = str(target.attrs["mcpu"])
        if mcpu not in ROCM_CHIPS:
            raise ValueError(f"mcpu={mcpu!r} is not emulated; accepted: {', '.join(ROCM_CHIPS)}")
        self._chip = ROCM_CHIPS[mcpu]

    def translate(self, source: str, kernels: Sequence[Kernel]) -> Translation:
        """The kernels as machine code for the host, and C++ for what they call."""
        module = Module(source)
        pieces = [
            '#include "rocm/amdgcn.h"',
            *define_instructions(module.instructions, self._chip),
            *module.launcher(kernels),
        ]
        code = host_object(module.for_host())
        return Translation("\n".join(pieces), "rocm", flush_subnormals=False, machine_code=code)

    def check_launch(self, geometry: Geometry) -> None:
        """Compiling has checked the block's threads and shared memory, which leaves the grid."""
        for blocks, threads in zip(geometry.grid, geometry.block, strict=True):
            if blocks * threads > _MAX_GRID_THREADS:
                raise EmulationError(
                    f"the launch has {blocks * threads} threads along one axis, "
                    f"but {self._chip.name} allows {_MAX_GRID_THREADS}"
                )
