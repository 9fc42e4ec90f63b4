"""The rules of each kind of target, in order of preference."""

from . import cpu, metal
from .cuda.byte_products import ByteProducts
from .cuda.rules import FewRows, ManyRows
from .hopper.rule import Warpgroups
from .rule import Rule

RULES: dict[str, tuple[type[Rule], ...]] = {
    "cuda": (FewRows, ByteProducts, Warpgroups, ManyRows),
    "llvm": cpu.RULES,
    "metal": metal.RULES,
    "rocm": (FewRows, ManyRows),
}
