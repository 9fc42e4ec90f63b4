"""Loops that never run.

TVM's schedules divide by their extents, and it never runs the init of an empty reduction.
"""

from typing import Any

from tvm import s_tir, tirx

from ..expressions.script import is_zero, nodes_in, variables_in
from ..passes.accesses import changed_block, with_root


def without_empty_loops(func: Any) -> Any:
    """`func` without the nests that have no points, and with only the init of an empty sum."""
    is_plain = isinstance(func.body, s_tir.SBlockRealize)
    if not is_plain or not any(is_zero(loop.extent) for loop in nodes_in(func.body, tirx.For)):
        return func
    root = func.body.block
    nests = [kept for nest in tirx.stmt_list(root.body) if (kept := _what_runs(nest)) is not None]
    written = {store.buffer for store in nodes_in(nests, tirx.BufferStore)}
    if written <= set(root.alloc_buffers) and not nodes_in(nests, tirx.Evaluate):
        return func.with_body(tirx.Evaluate(0))
    used = variables_in(nests)
    temporaries = [buffer for buffer in root.alloc_buffers if buffer in used]
    return with_root(func, body=tirx.stmt_seq(*nests), alloc_buffers=temporaries)


def with_init_apart(nest: Any) -> list[Any]:
    """`nest`, as two if it is a sum whose length may turn out to be 0."""
    loops, inner = loops_around(nest)
    if not _has_init(inner) or all(
        isinstance(x.extent, tirx.IntImm) for x in _reducing(loops, inner)
    ):
        return [nest]
    block = changed_block(inner.block, init=None)
    rest = s_tir.SBlockRealize(inner.iter_values, inner.predicate, block)
    return [_init_of(loops, inner), _inside(loops, rest)]


def loops_around(nest: Any) -> tuple[list[Any], Any]:
    """A nest's loops, outermost first, and what they hold."""
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    return loops, nest


def _what_runs(nest: Any) -> Any:
    loops, inner = loops_around(nest)
    if not any(is_zero(loop.extent) for loop in loops):
        return nest
    return _what_runs(_init_of(loops, inner)) if _has_init(inner) else None


def _has_init(inner: Any) -> bool:
    return isinstance(inner, s_tir.SBlockRealize) and inner.block.init is not None


def _spatial(realize: Any) -> tuple[list[Any], list[Any]]:
    """The block's iterators that are not summed over, and their values."""
    pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    kept = [pair for pair in pairs if pair[0].iter_type != tirx.IterVar.CommReduce]
    return [iterator for iterator, _ in kept], [value for _, value in kept]


def _reducing(loops: list[Any], realize: Any) -> list[Any]:
    spatial = variables_in(_spatial(realize)[1])
    return [loop for loop in loops if loop.loop_var not in spatial]


def _init_of(loops: list[Any], realize: Any) -> Any:
    (iterators, values), block, reducing = (
        _spatial(realize),
        realize.block,
        _reducing(loops, realize),
    )
    block = changed_block(block, iter_vars=iterators, reads=[], body=block.init, init=None)
    kept = [loop for loop in loops if loop not in reducing]
    return _inside(kept, s_tir.SBlockRealize(values, realize.predicate, block))


def _inside(loops: list[Any], body: Any) -> Any:
    for loop in reversed(loops):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
    return body
