"""The lookup for custom schedules: every intrinsic that one tensorized matmul needs."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from ..descriptions.arguments import require_one_of
from ..descriptions.formats import FORMATS, find_format
from ..targets import as_target
from . import cuda, llvm, metal, rocm
from .group import GroupRequest, IntrinGroup

_FAMILIES = {"cuda": cuda, "llvm": llvm, "metal": metal, "rocm": rocm}
# Of the load and the store. A warpgroup can store to global memory, but not load from it.
_SCOPES = (*((scope, scope) for scope in ("shared", "shared.dyn", "global")), ("shared", "global"))


def get_intrin_group(
    target: Any,
    in_dtype: str,
    acc_dtype: str,
    load_scope: str = "shared",
    store_scope: str = "global",
    trans_a: bool = False,
    trans_b: bool = False,
    weight: str | None = None,
    *,
    shape: str | None = None,
    fast_math: bool = False,
) -> IntrinGroup:
    """The intrinsics "init", "load_a", "load_b", "compute" and "store" for a target.

    A is stored M x K and B is stored K x N, unless transposed. With `weight`, "upcast" decodes one
    block of that MX format from global memory into `load_scope`. `shape` picks the tile; on CUDA
    the default is two of the largest instruction side by side, "m16n16k16" for 16-bit inputs.
    On sm_90, a shape such as "m64n128k16" gives wgmma and TMA, which have roles of their own.
    ROCm has "32x32x8" and, by default, "16x16x16".
    `fast_math` lets the upcast skip the NaN scale where that saves time: on CUDA and ROCm.
    """
    target = as_target(target)
    available = available_shapes(target)
    require_one_of("(in_dtype, acc_dtype)", (in_dtype, acc_dtype), available)
    shapes = available[in_dtype, acc_dtype]
    shape = shapes[-1] if shape is None else shape
    require_one_of("shape", shape, shapes)
    fmt = None if weight is None else find_format("weight", weight)
    request = GroupRequest(
        in_dtype,
        acc_dtype,
        load_scope,
        store_scope,
        bool(trans_a),
        bool(trans_b),
        fmt,
        shape,
        bool(fast_math),
    )
    return _FAMILIES[target.kind.name].group(target, request)


def available_shapes(target: Any) -> dict[tuple[str, str], list[str]]:
    """For each (in_dtype, acc_dtype) that a target has, its tile shapes, the default last."""
    require_one_of("target kind", str(target.kind.name), _FAMILIES)
    return _FAMILIES[target.kind.name].shapes(target)


def every_group(target: Any) -> Iterator[IntrinGroup]:
    """Groups that between them hold every intrinsic of a target. Nothing is registered yet."""
    for types, shapes in available_shapes(target).items():
        for shape, scopes, flips, weight in product(
            shapes, _SCOPES, product((False, True), (False, True)), (None, *FORMATS)
        ):
            try:
                yield get_intrin_group(target, *types, *scopes, *flips, weight, shape=shape)
            except ValueError:
                continue  # the target lacks this scope or order, or has no upcast to this type
