"""Evaluates an output's values into registers, two at a time where they round stochastically."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...expressions.script import (
    Buffer,
    Expr,
    Window,
    alias,
    dtype_of,
    loads_in,
    scratch,
    store,
    substitute,
    u32,
    unrolled,
    variables_in,
    when,
    with_loads_replaced,
)
from ...expressions.stochastic import Rounding
from ...intrinsics.rounding import TAME_NAN, PairRounding
from ..problem import evaluate_at
from ..tiles import clamped
from .plan import Place, Plan

_PROBES = 4  # chains of products that run side by side


def rounded_result(
    plan: Plan,
    place: Place,
    a: Expr,
    b: Expr,
    total: Expr,
    loaded: Sequence[tuple[Expr, Expr]] = (),
) -> Expr:
    """The value of the only output at rows `a` and `b` of the block, given their sum.

    `loaded` pairs some of the value's loads with their results. The caller drops results that lie
    past an edge; the other loads stay inside here.
    """
    matmul, value = plan.matmul, with_loads_replaced(plan.matmul.outputs[0].value, loaded)
    given = matmul.batch.at(place.batch) | {matmul.result: total.astype(matmul.result.ty.dtype)}
    inside = dict(given)
    for axis, row, tile in (
        (matmul.a.rows, place.first_a + a, plan.block_a * plan.tiling.multicast),
        (matmul.b.rows, place.first_b + b, plan.block_b),
    ):
        given |= axis.at(row)
        inside |= axis.at(clamped(row, axis, tile))
    rounding = Rounding.of(value)
    if rounding is None or any(variables_in(load.indices) for load in loads_in(rounding.bits)):
        return evaluate_at(value, inside)
    # Clamped rows would hide which neighbours share a Philox call.
    exact, bits = evaluate_at(rounding.value, inside), evaluate_at(rounding.bits, given)
    return replace(rounding, value=exact, bits=bits).expression


def evaluate_each(count: int, value_at: Callable[[Expr], Expr]) -> Buffer:
    """The first `count` values, one at a time."""
    values = scratch("values", count, dtype_of(value_at(0)))
    with unrolled("i", count) as i:
        store(values[i], value_at(i))
    return values


def evaluate_run(
    count: int, value_at: Callable[[Expr], Expr], has_cvt_rs: bool, is_tame: bool = False
) -> Buffer:
    """The first `count` values. `is_tame` promises that `tame_nans` has seen them."""
    first = value_at(0)
    if (rounding := Rounding.of(first)) is None or count % 2:
        return evaluate_each(count, value_at)
    values = scratch("values", count, dtype_of(first))
    exact = scratch("exact", count, "float32")
    with unrolled("i", count) as i:
        store(exact[i], rounding_in(value_at(i)).value)
    noise = _drawn_noise(count, value_at)
    with unrolled("pair", count // 2) as pair:
        PairRounding(rounding.dtype, rounding.saturate, has_cvt_rs, is_tame).place(
            Window(values, (2 * pair,)),
            Window(exact, (2 * pair,)),
            Window(noise, (2 * pair,)),
        )
    return values


def tame_nans(sums: Sequence[Expr]) -> None:
    """Make each NaN among float32 registers TAME_NAN. One instruction looks at two of them."""
    probes = scratch("probes", _PROBES, "float32")
    for n, (one, other) in enumerate(zip(sums[::2], sums[1::2], strict=True)):
        probe = probes[n % _PROBES]
        store(probe, one * other + probe if n >= _PROBES else one * other)
    with when(tirx.isnan(reduce(add, (probes[n] for n in range(_PROBES))))):
        tame = tirx.reinterpret("float32", u32(TAME_NAN))
        for one in sums:
            store(one, tirx.Select(tirx.isnan(one), tame, one))


def _drawn_noise(count: int, value_at: Callable[[Expr], Expr]) -> Buffer:
    """The random bits of values that round stochastically."""
    noise = scratch("noise", count, "uint16")
    words = alias("noise_words", noise[0], count // 2)
    bits = _sharing_lets(rounding_in(value_at(i)).bits for i in range(count))
    for pair, (lower, upper) in enumerate(zip(bits[::2], bits[1::2], strict=True)):
        store(words[pair], lower & u32(0xFFFF) | upper << u32(16))
    return noise


def _sharing_lets(values: Iterable[Expr]) -> list[Expr]:
    """Work out each different value of their outer Lets once: neighbours share a Philox call."""
    simplify, bodies = tvm.sym.Analyzer().simplify, []
    variables: dict[Any, Expr] = {}
    for value in values:
        renamed: dict[Any, Expr] = {}
        while isinstance(value, tirx.Let):
            bound = simplify(substitute(value.value, renamed))
            if (key := tvm_ffi.StructuralKey(bound)) not in variables:
                variables[key] = scratch(value.var.name, 1, dtype_of(bound))[0]
                store(variables[key], bound)
            renamed[value.var], value = variables[key], value.body
        bodies.append(substitute(value, renamed))
    return bodies


def rounding_in(value: Expr) -> Rounding:
    """The rounding that a value is known to be."""
    rounding = Rounding.of(value)
    assert rounding is not None
    return rounding
