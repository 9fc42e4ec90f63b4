"""The rules of each kind of target, in order of preference."""

from . import cpu, metal
from .cuda.rules import FewRows, ManyRows
from .hopper.rule import Warpgroups
from .rule import Rule

RULES: dict[str, tuple[type[Rule], ...]] = {
    "cuda": (FewRows, Warpgroups, ManyRows),
    "llvm": cpu.RULES,
    "metal": metal.RULES,
}
