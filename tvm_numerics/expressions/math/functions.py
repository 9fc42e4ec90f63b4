"""The functions that users call. 16-bit floats are computed in float32 and rounded once."""

from typing import Any

from tvm import tirx

from ...descriptions.arguments import require_one_of
from ...descriptions.rocm_chips import WAVEFRONT_LANES
from ..script import Expr, dtype_of
from .machine import element_type, lane_count, vector_type
from .operands import FLOATS, INTEGERS, broadcast, common_type, converted, number_of
from .operators import call
from .warps import OPERATIONS

_SHORT_POWERS = {-1: "recip", 2: "square", 3: "cube"}
_WORD_OF_BYTES = {"int8": "int32", "uint8": "uint32"}
_WORDS = ("int32", "uint32")


def erf(x: Expr) -> Expr:
    """The error function."""
    return of_floats("erf", x)


def log1p(x: Expr) -> Expr:
    """log(1 + x), also for a tiny x."""
    return of_floats("log1p", x)


def expm1(x: Expr) -> Expr:
    """exp(x) - 1, also for a tiny x."""
    return of_floats("expm1", x)


def recip(x: Expr) -> Expr:
    """1 / x."""
    return of_floats("recip", x)


def to_degrees(radians: Expr) -> Expr:
    """An angle in degrees."""
    return of_floats("to_degrees", radians)


def to_radians(degrees: Expr) -> Expr:
    """An angle in radians."""
    return of_floats("to_radians", degrees)


def hypot(x: Expr, y: Expr) -> Expr:
    """sqrt(x^2 + y^2), without overflow or underflow on the way."""
    return of_floats("hypot", x, y)


def rhypot(x: Expr, y: Expr) -> Expr:
    """1 / hypot(x, y)."""
    return of_floats("rhypot", x, y)


def atan2(y: Expr, x: Expr) -> Expr:
    """The angle of the point (x, y), from -pi to pi."""
    return of_floats("atan2", y, x)


def fmod(x: Expr, y: Expr) -> Expr:
    """The exact remainder of x / y that has the sign of x."""
    return of_floats("fmod", x, y)


def mod_floor(x: Expr, y: Expr) -> Expr:
    """The remainder of x / y that has the sign of y, as Python's %. For integers, x % 0 is 0."""
    if common_type("mod_floor", FLOATS + INTEGERS, x, y) in FLOATS:
        return of_floats("mod_floor", x, y)
    operands = _operands("mod_floor", INTEGERS, x, y)
    return call("integer_mod_floor", dtype_of(operands[0]), *operands)


def powf(x: Expr, y: Expr) -> Expr:
    """x^y. A negative x needs a whole y, and gives NaN otherwise."""
    element = common_type("powf", FLOATS, x, y)
    if number_of(y) in _SHORT_POWERS:
        return _widened(_SHORT_POWERS[number_of(y)], element, converted("powf", "float32", x))
    return of_floats("powf", x, y)


def powi(x: Expr, n: Expr) -> Expr:
    """x^n for an integer n. An integer power wraps, and a negative n truncates it toward zero."""
    element = common_type("powi", FLOATS + INTEGERS, x)
    is_long = isinstance(n, int) and not -(2**31) <= n < 2**31
    n = converted("powi", "int64" if is_long else common_type("powi's n", INTEGERS, n), n)
    if element in INTEGERS:
        x, n = broadcast("powi", converted("powi", element, x), n)
        return call("integer_powi", dtype_of(x), x, n)
    x = converted("powi", "float32", x)
    if number_of(n) in _SHORT_POWERS:
        return _widened(_SHORT_POWERS[number_of(n)], element, x)
    return _widened("powi", element, x, n)


def minimum(a: Expr, b: Expr) -> Expr:
    """The lesser; NaN if either is NaN. -0 is less than 0."""
    return _extreme("min", a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    """The greater; NaN if either is NaN. 0 is greater than -0."""
    return _extreme("max", a, b)


def clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    """min(max(x, low), high), as numpy's clip."""
    x, low, high = _operands("clamp", FLOATS + INTEGERS, x, low, high)
    return minimum(maximum(x, low), high)


def mulhi(a: Expr, b: Expr) -> Expr:
    """The upper half of the full product of two integers."""
    operands = _operands("mulhi", INTEGERS, a, b)
    return call("mulhi", dtype_of(operands[0]), *operands)


def leading_zeros(x: Expr) -> Expr:
    """The zero bits above the highest one, as an int32; for 0, all of them."""
    return _count_bits("leading_zeros", x)


def trailing_zeros(x: Expr) -> Expr:
    """The zero bits below the lowest one, as an int32; for 0, all of them."""
    return _count_bits("trailing_zeros", x)


def find_first_set(x: Expr) -> Expr:
    """The place of the lowest one bit, counted from 1, as an int32; for 0, it is 0."""
    return _count_bits("find_first_set", x)


def dp4a(a: Expr, b: Expr, total: Expr = 0) -> Expr:
    """`total`, an int32 or uint32 that wraps, plus the dot product of four bytes with four bytes.

    `a` and `b` are each an int8x4 or uint8x4, or an int32 or uint32 that holds one.
    """

    def word(value: Any) -> Expr:
        element = common_type("dp4a", (*_WORDS, *_WORD_OF_BYTES), value)
        value = converted("dp4a", element, value)
        if element in _WORDS:
            return value
        if lane_count(value) % 4:
            raise TypeError(f"dp4a takes bytes in fours, not {dtype_of(value)}")
        return tirx.reinterpret(vector_type(_WORD_OF_BYTES[element], lane_count(value) // 4), value)

    operands = broadcast("dp4a", word(a), word(b), *_operands("dp4a's total", _WORDS, total))
    return call("dp4a", dtype_of(operands[2]), *operands)


def warp_reduce(value: Expr, op: str = "sum", lanes: Expr = None) -> Expr:
    """In every lane, the "sum", "product", "min" or "max" of `value` over a warp or SIMD-group.

    Every thread that the block has in the warp must make the call, or else exactly its first
    `lanes` threads. On a CPU, a warp is one thread.
    """
    return _across_warp("warp_reduce", value, op, lanes)


def warp_inclusive_scan(value: Expr, op: str = "sum", lanes: Expr = None) -> Expr:
    """As `warp_reduce`, over the lanes up to this one."""
    return _across_warp("warp_inclusive_scan", value, op, lanes)


def warp_exclusive_scan(value: Expr, op: str = "sum", lanes: Expr = None) -> Expr:
    """As `warp_reduce`, over the lanes before this one. The first gets the identity of `op`."""
    return _across_warp("warp_exclusive_scan", value, op, lanes)


def _operands(function: str, accepted: tuple[str, ...], *values: Any) -> list[Expr]:
    element = common_type(function, accepted, *values)
    return broadcast(function, *(converted(function, element, value) for value in values))


def of_floats(name: str, *values: Any) -> Expr:
    """An operator on floats of any type, computed in float32."""
    element = common_type(name, FLOATS, *values)
    return _widened(name, element, *(converted(name, "float32", value) for value in values))


def _widened(name: str, element: str, *operands: Expr) -> Expr:
    """An operator on float32, with its result rounded to `element`."""
    first, *others = broadcast(name, *operands)
    return converted(name, element, call(name, dtype_of(first), first, *others))


def _extreme(name: str, a: Any, b: Any) -> Expr:
    a, b = _operands(name, FLOATS + INTEGERS, a, b)
    return call(name, dtype_of(a), a, b) if element_type(a) in FLOATS else getattr(tirx, name)(a, b)


def _count_bits(name: str, x: Any) -> Expr:
    (x,) = _operands(name, INTEGERS, x)
    return call(name, vector_type("int32", lane_count(x)), x)


def _across_warp(name: str, value: Any, op: str, lanes: Any) -> Expr:
    require_one_of("op", op, OPERATIONS)
    element = common_type(name, FLOATS + INTEGERS, value)
    value = converted(name, "float32" if element in FLOATS else element, value)
    counts = []
    if lanes is not None:
        common_type("lanes", INTEGERS, lanes)
        if number_of(lanes) not in (None, *range(1, WAVEFRONT_LANES + 1)):
            raise ValueError(f"lanes={lanes} must be from 1 to {WAVEFRONT_LANES}")
        counts = [converted(name, "int32", lanes)]
    return converted(name, element, call(f"{name}_{op}", dtype_of(value), value, *counts))
