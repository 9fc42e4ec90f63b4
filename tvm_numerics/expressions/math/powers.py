"""Powers of float32. An exponent multiplies the logarithm's error, so that has a second float."""

import math

import numpy as np
from tvm import tirx

from ..mx_decode import INFINITY_BITS, MANTISSA_BITS
from ..narrow_floats import normalized
from ..script import Expr
from .floats import ONE_BITS, exponent_near, nearest_integer, small_exp2
from .machine import Machine, element_type

# log2(x) = q (_SLOPE + q^2 _LOG2(q^2)), with q = (x - 1) / (x + 1)
_SLOPE = 2 / math.log(2)
_SLOPE_HEAD = float(np.float32(_SLOPE))
_LOG2 = (0.9617967, 0.5770789, 0.4119215, 0.3366236)
_HUGE_EXPONENT = 2.0**40  # with it, any base but 1 is out of range
_EXACT_INTEGERS = 2 ** (MANTISSA_BITS + 1)  # floats from there on are even


def powf(m: Machine, x: Expr, y: Expr) -> Expr:
    if m.has_libm:
        return m.external("powf", x, y)
    base, exponent = m.magnitude(x), m.magnitude(y)
    near = m.bounded(y, -_EXACT_INTEGERS, _EXACT_INTEGERS)
    whole = m.let(m.cast(near, "int32"))
    power = _positive_power(m, base, m.bounded(y, -_HUGE_EXPONENT, _HUGE_EXPONENT), m.bits(y))
    is_finite_negative = tirx.all(m.bits(x) < 0, base > 0, base < INFINITY_BITS)
    has_fraction = m.magnitude(near) > m.magnitude(m.cast(whole, "float32"))
    has_fraction = m.let(tirx.Or(has_fraction, exponent < ONE_BITS))  # `near` may be flushed
    result = m.select(has_fraction, power, _signed(m, power, x, whole))
    is_undefined = tirx.Or(
        tirx.max(base, exponent) > INFINITY_BITS, tirx.And(is_finite_negative, has_fraction)
    )
    is_one = tirx.Or(m.equal(exponent, 0), m.equal(m.bits(x), ONE_BITS))
    return m.select(is_one, 1.0, m.select(is_undefined, math.nan, result))


def powi(m: Machine, x: Expr, n: Expr) -> Expr:
    n = _as_int32(m, n)
    if m.has_libm:
        wide = m.external("pow", m.let(m.cast(x, "float64")), m.let(m.cast(n, "float64")))
        return m.cast(wide, "float32")
    base = m.magnitude(x)
    is_exact = tirx.And(n > -_EXACT_INTEGERS, n < _EXACT_INTEGERS)
    low = m.select(is_exact, 0, n & 0xFF)
    head, tail = (m.let(m.cast(part, "float32")) for part in (n - low, low))
    result = _signed(m, _positive_power(m, base, head, n, tail), x, n)
    return m.select(m.equal(n, 0), 1.0, m.select(base > INFINITY_BITS, x, result))


def square(m: Machine, x: Expr) -> Expr:
    return m.multiply(x, x)


def cube(m: Machine, x: Expr) -> Expr:
    return m.multiply(square(m, x), x)


def _as_int32(m: Machine, n: Expr) -> Expr:
    """Past an int32, only an exponent's sign and parity matter."""
    element = element_type(n)
    if element == "int32":
        return n
    near = m.bounded(n, 0 if element.startswith("u") else -(2**31), 2**31 - 1)
    return m.let(m.cast(near, "int32") & -2 | m.cast(n & m.constant(1, element), "int32"))


def _signed(m: Machine, power: Expr, base: Expr, whole: Expr) -> Expr:
    """Negative for a negative base and an odd exponent."""
    return m.select(m.equal(whole & 1, 0), power, m.with_sign(power, base))


def _positive_power(m: Machine, base: Expr, y: Expr, sign: Expr, y_tail: Expr = None) -> Expr:
    """The float with the bits `base`, to the power `y` + `y_tail`, which has the sign of `sign`."""
    head, tail = _log2(m, base)
    whole = nearest_integer(m, m.bounded(y * head, -160.0, 160.0), 1.0)
    rest = m.fma(y, tail, m.fma(y, head, m.cast(-whole, "float32")))
    if y_tail is not None:
        rest = m.fma(y_tail, head, rest)
    half = m.let(whole >> 1)
    power = m.scaled(m.scaled(small_exp2(m, m.bounded(rest, -1.0, 1.0)), half), whole - half)
    extreme = m.select((base - ONE_BITS ^ sign) < 0, 0.0, math.inf)
    return m.select(tirx.And(base > 0, base < INFINITY_BITS), power, extreme)


def _log2(m: Machine, bits: Expr) -> tuple[Expr, Expr]:
    """Two floats whose sum is within about 2^-31 of the logarithm, relatively."""
    bits = m.let(normalized(bits))
    exponent = exponent_near(m, bits)
    significand = m.let(m.from_bits(bits - exponent * (1 << MANTISSA_BITS)))
    excess, inverse = m.let(significand - 1.0), m.reciprocal_of_normal(m.let(significand + 1.0))
    q = m.let(excess * inverse)
    q_tail = m.fma(-q, excess, m.fma(q, -2.0, excess)) * inverse
    square = m.let(q * q)
    curve = m.polynomial(square, _LOG2)
    slope, slope_tail = _product_plus(m, square, curve, m.constant(_SLOPE_HEAD))
    slope_tail = m.fma(m.fma(q, q, -square), curve, slope_tail + m.constant(_SLOPE - _SLOPE_HEAD))
    head, tail = _product_plus(m, q, slope, m.let(m.cast(exponent, "float32")))
    derivative = m.fma(square, _SLOPE, _SLOPE)
    return head, m.fma(q_tail, derivative, m.fma(q, slope_tail, tail))


def _product_plus(m: Machine, a: Expr, b: Expr, c: Expr) -> tuple[Expr, Expr]:
    """a b + c and its rounding error, where `c` is zero or at least twice the product."""
    total = m.fma(a, b, c)
    return total, m.fma(a, b, c - total)
