"""The plainest GPU schedule: a kernel for each loop nest, and a thread for each point.

It rewrites the loops itself, because schedule primitives refuse a function that overwrites what an
earlier block has read.
"""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from ..expressions.script import Expr, substitute, variables_in
from ..passes.accesses import with_root
from .cpu.loops import points_may_interfere
from .empty_loops import loops_around, with_init_apart
from .problem import Axis

_THREADS = 128


def bind_loops(func: Any) -> Any:
    """`func` scheduled. A nest whose points are not plainly independent gets one thread."""
    root = func.body.block
    nests = [part for nest in tirx.stmt_list(root.body) for part in with_init_apart(nest)]
    body = tirx.stmt_seq(*map(_kernel, nests))
    return with_root(func, body=body).with_attr("tirx.is_scheduled", True)


def _kernel(nest: Any) -> Any:
    loops, inner = loops_around(nest)
    spread = _independent(loops, inner)
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    point = block * _THREADS + thread
    points = Axis(
        tuple(x.loop_var for x in spread), tuple(x.extent.astype("int64") for x in spread)
    )
    # TVM sizes temporaries by their indices' bounds. It finds none for a dynamic floormod, and it
    # divides on the host even if there are no points.
    nonzero = Axis(points.iterators, tuple(tirx.max(extent, 1) for extent in points.extents))
    offsets = {
        iterator: tvm_ffi.structural_map(offset, (tirx.FloorMod, lambda x: tirx.truncmod(x.a, x.b)))
        for iterator, offset in nonzero.at(point).items()
    }
    for loop in reversed(loops):
        if loop not in spread:
            inner = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, inner)
    inner = substitute(inner, {loop.loop_var: loop.min + offsets[loop.loop_var] for loop in spread})
    inner = _bound(
        thread, _THREADS, "threadIdx.x", tirx.IfThenElse(point < points.extent, inner, None)
    )
    return _bound(block, points.extent // _THREADS + 1, "blockIdx.x", inner)


def _independent(loops: list[Any], inner: Any) -> list[Any]:
    """The loops that feed only the spatial iterators of the nest's one block."""
    if not isinstance(inner, s_tir.SBlockRealize) or points_may_interfere(inner.block):
        return []
    if variables_in([[x.min, x.extent] for x in loops]) & {x.loop_var for x in loops}:
        return []
    spatial: set[Any] = set()
    ordered: set[Any] = set()
    for iterator, value in zip(inner.block.iter_vars, inner.iter_values, strict=True):
        is_spatial = iterator.iter_type == tirx.IterVar.DataPar
        (spatial if is_spatial else ordered).update(variables_in(value))
    return [loop for loop in loops if loop.loop_var in spatial - ordered]


def _bound(index: Any, extent: Expr, thread: str, body: Any) -> Any:
    binding = tirx.IterVar(None, tirx.Var(thread, "int64"), tirx.IterVar.ThreadIndex, thread)
    zero = tirx.const(0, "int64")
    return tirx.For(index, zero, zero + extent, tirx.ForKind.THREAD_BINDING, body, binding)
