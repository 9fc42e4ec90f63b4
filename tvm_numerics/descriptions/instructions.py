"""The matrix instructions of any chip."""

from collections.abc import Sequence

from .chips import Chip
from .cuda_chips import CudaChip
from .mfma import mfma_instructions_for
from .mma import MatrixInstruction, instructions_for


def matrix_instructions(chip: Chip, in_dtype: str, acc_dtype: str) -> Sequence[MatrixInstruction]:
    """Those for these types, the longest along K last."""
    if isinstance(chip, CudaChip):
        return instructions_for(chip.sm, in_dtype, acc_dtype)
    types = in_dtype, acc_dtype
    return [x for x in mfma_instructions_for(chip.name) if (x.in_dtype, x.acc_dtype) == types]
