"""Tensor-core intrinsics, MX formats and tuned matmul schedules for Apache TVM."""

from ._versions import check_versions

check_versions()  # before anything calls into TVM

# ruff: noqa: E402
import _tvm_numerics_autoload

from . import mx
from .emulator import EmulationError, emulate
from .expressions import math
from .expressions.experts import experts_of_rows
from .expressions.philox import philox, philox_numpy
from .expressions.stochastic import random_bits, stochastic_cast, stochastic_round
from .intrinsics.dp4a import get_dp4a_intrin
from .intrinsics.fragments import Fragment, fragment
from .intrinsics.group import IntrinGroup
from .intrinsics.lookup import get_intrin_group
from .intrinsics.rounding import get_rounding_intrin
from .schedules.selection import explain, schedule
from .targets import native_target
from .tuning import tune
from .workloads import RoundingMode, allow_tf32, constant_weights, grouped_matmul, matmul

_tvm_numerics_autoload.register()

__all__ = [
    "EmulationError",
    "Fragment",
    "IntrinGroup",
    "RoundingMode",
    "allow_tf32",
    "constant_weights",
    "emulate",
    "experts_of_rows",
    "explain",
    "fragment",
    "get_dp4a_intrin",
    "get_intrin_group",
    "get_rounding_intrin",
    "grouped_matmul",
    "math",
    "matmul",
    "mx",
    "native_target",
    "philox",
    "philox_numpy",
    "random_bits",
    "schedule",
    "stochastic_cast",
    "stochastic_round",
    "tune",
]
