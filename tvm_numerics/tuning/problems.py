"""Finds the problems to tune in a function or a model."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx

from ..schedules.problem import Declined
from ..schedules.selection import rules_for
from .space import Space


def spaces_in(func: Any, target: Any) -> list[Space]:
    """One space for each different problem."""
    if not isinstance(func, tirx.PrimFunc | tvm.IRModule):
        raise TypeError(f"func must be a PrimFunc or an IRModule, not {type(func).__name__}")
    mod = tvm.IRModule({"main": func}) if isinstance(func, tirx.PrimFunc) else func
    spaces: dict[str, Space] = {}
    reasons = []
    for name, function in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
        try:
            if not isinstance(function, tirx.PrimFunc):
                raise Declined("it is not a PrimFunc")
            space = Space(rules_for(function, target))
            spaces.setdefault(space.problem, space)
        except Declined as declined:
            reasons.append(f"{name.name_hint}: {declined}")
    if not spaces:
        raise ValueError(f"func has no matmul to tune for this target ({'; '.join(reasons)})")
    return list(spaces.values())
