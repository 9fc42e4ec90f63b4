"""The float32 algorithms. Special values are told by their bits, which no fast mode rewrites.

Each polynomial is a minimax fit of its function's relative error, rounded term by term.
"""

import math

from tvm import tirx

from ..mx_decode import EXPONENT_BIAS, INFINITY_BITS, MANTISSA_BITS
from ..narrow_floats import rounded_to_bfloat16
from ..script import Expr
from .machine import Machine, bits_of

ONE_BITS = bits_of(1.0)
_ERF_SPLIT = 0.75
# erf(x) / x in x^2 below the split, and log2(erfc(x)) above it, where it falls for ever.
_ERF_NEAR = (1.1283791, -0.3761198, 0.11274054, -0.026367791, 0.004164776)
_ERF_FAR = (-0.0014766421, -1.6207448, -0.9320027, -0.13633208, 0.024173593, -0.0020344888)
# 2^x for |x| <= 1 / 2
_EXP2 = (1.0, 0.6931472, 0.24022648, 0.05550358, 0.009618504, 0.0013391892, 0.00015328881)
# (expm1(x) - x) / x^2 for |x| <= ln(2) / 2
_EXPM1 = (0.49999997, 0.16666542, 0.04166743, 0.0083668735, 0.0013871859)
# (log1p(x) - x) / x^2 for 1 + x within a factor of sqrt(2) of 1
_LOG1P = (
    *(-0.4999999, 0.33333948, -0.25001782, 0.19962135),
    *(-0.16570063, 0.14917144, -0.1431008, 0.08739753),
)
# (atan(x) - x) / x^3 in x^2, for x up to 1
_ATAN = (
    *(-0.33333153, 0.19993769, -0.14211024, 0.10665893),
    *(-0.075519934, 0.043209426, -0.01636652, 0.0029203598),
)
_LN2_HEAD = 0.693359375  # so short that its product with an exponent is exact
_EXP_UNDERFLOW, _EXP_OVERFLOW = -104.0, 89.0  # past these, exp is 0 and infinity
_ROUNDER = 1.5 * 2**MANTISSA_BITS  # a sum with it has a last place of 1
_TINY_DIVISOR, _LIFT = 2.0**-102, 48  # only below it can a remainder be subnormal
_NEGLIGIBLE_BITS = bits_of(2.0**-25)  # below it, x^2 / 2 is lost beside x


def nearest_integer(m: Machine, a: Expr, b: Expr) -> Expr:
    """The int32 nearest to a b, which must be less than 2^22 in size."""
    return m.let(m.bits(m.fma(a, b, _ROUNDER)) - bits_of(_ROUNDER))


def exponent_near(m: Machine, bits: Expr) -> Expr:
    """The power of two that leaves a positive float within a factor of sqrt(2) of 1."""
    return m.let(bits - bits_of(math.sqrt(0.5)) >> MANTISSA_BITS)


def small_exp2(m: Machine, x: Expr) -> Expr:
    """2^x for |x| <= 1 / 2, within 1 ulp."""
    return m.polynomial(x, _EXP2)


def erf(m: Machine, x: Expr) -> Expr:
    size = m.let(tirx.abs(x))
    near = m.times(x, m.polynomial(m.let(x * x), _ERF_NEAR))
    power = m.polynomial(size, _ERF_FAR)
    tail = m.exp2(power)
    if tail is None:
        power = m.bounded(power, -32.0, 0.0)
        whole = nearest_integer(m, power, 1.0)
        tail = m.scaled(small_exp2(m, m.let(power - m.cast(whole, "float32"))), whole)
    return m.select(size >= _ERF_SPLIT, m.with_sign(1.0 - tail, x), near)


def exp(m: Machine, x: Expr) -> Expr:
    # Masked scores skip the arithmetic, since a CPU can be slow to underflow.
    is_zero = x < _EXP_UNDERFLOW
    whole, part = _split_exp(m, m.bounded(m.select(is_zero, 0.0, x), _EXP_UNDERFLOW, _EXP_OVERFLOW))
    half = m.let(whole >> 1)  # 2^whole itself may be no float32
    result = m.select(is_zero, 0.0, m.scaled(m.scaled(m.let(part + 1.0), half), whole - half))
    return m.select(m.magnitude(x) > INFINITY_BITS, x, result)


def sigmoid(m: Machine, x: Expr) -> Expr:
    small = exp(m, m.let(-tirx.abs(x)))
    return m.divide(m.select(m.bits(x) < 0, small, 1.0), m.let(small + 1.0))


def tanh(m: Machine, x: Expr) -> Expr:
    grown = expm1(m, m.let(m.bounded(tirx.abs(x), 0.0, 10.0) * 2.0))  # the result is 1 above
    result = m.with_sign(m.divide(grown, m.let(grown + 2.0)), x)
    return m.select(_is_own_value(m, x, INFINITY_BITS), x, result)


def _split_exp(m: Machine, x: Expr) -> tuple[Expr, Expr]:
    """`whole` and `part`, where exp(x) = 2^whole (1 + part)."""
    whole = nearest_integer(m, x, 1 / math.log(2))
    count = m.let(m.cast(whole, "float32"))
    rest = m.fma(count, _LN2_HEAD - math.log(2), m.fma(count, -_LN2_HEAD, x))
    return whole, m.fma(m.let(rest * rest), m.polynomial(rest, _EXPM1), rest)


def expm1(m: Machine, x: Expr) -> Expr:
    whole, part = _split_exp(m, m.bounded(x, -20.0, _EXP_OVERFLOW))  # the result is -1 below
    # Half the result first, as 2^128 is no float32.
    half = m.let(m.from_bits(whole + (EXPONENT_BIAS - 1) << MANTISSA_BITS))
    result = m.fma(half, part, m.let(half - 0.5)) * 2.0
    return m.select(_is_own_value(m, x, INFINITY_BITS), x, result)


def log1p(m: Machine, x: Expr) -> Expr:
    exponent = exponent_near(m, m.bits(m.let(x + 1.0)))
    field = m.let(exponent * (1 << MANTISSA_BITS))
    # (1 + x) / 2^exponent - 1, without the rounding of 1 + x. 2^-128 is no normal float32.
    offset = m.fma(m.from_bits(bits_of(4.0) - field), 0.25, -1.0)
    rest = m.let(m.from_bits(m.bits(x) - field) + offset)
    part = m.fma(m.let(rest * rest), m.polynomial(rest, _LOG1P), rest)
    result = m.fma(m.cast(exponent, "float32"), math.log(2), part)
    result = m.select(_is_own_value(m, x, INFINITY_BITS - 1), x, result)
    is_outside = m.cast(m.bits(x), "uint32") >= m.constant(bits_of(-1.0) % 2**32, "uint32")
    edge = m.select(m.equal(m.bits(x), bits_of(-1.0)), -math.inf, math.nan)
    return m.select(is_outside, edge, result)


def _is_own_value(m: Machine, x: Expr, largest_bits: int) -> Expr:
    """Whether |x| is negligible, or has bits past `largest_bits`."""
    distance = m.cast(m.magnitude(x) - _NEGLIGIBLE_BITS, "uint32")
    return distance > m.constant(largest_bits - _NEGLIGIBLE_BITS, "uint32")


def recip(m: Machine, x: Expr) -> Expr:
    return m.reciprocal(x)


def to_degrees(m: Machine, x: Expr) -> Expr:
    return m.times(x, 180 / math.pi)


def to_radians(m: Machine, x: Expr) -> Expr:
    return m.times(x, math.pi / 180)


def hypot(m: Machine, x: Expr, y: Expr) -> Expr:
    squares, exponent, is_infinite = _scaled_squares(m, x, y)
    return m.select(is_infinite, math.inf, m.scaled(m.sqrt(squares), exponent))


def rhypot(m: Machine, x: Expr, y: Expr) -> Expr:
    squares, exponent, is_infinite = _scaled_squares(m, x, y)
    return m.select(is_infinite, 0.0, m.scaled(m.rsqrt(squares), -exponent))


def _scaled_squares(m: Machine, x: Expr, y: Expr) -> tuple[Expr, Expr, Expr]:
    """(x^2 + y^2) / 4^exponent, the exponent that keeps it in range, and if one is infinite."""
    sizes = m.magnitude(x), m.magnitude(y)
    exponent = m.bounded((tirx.max(*sizes) >> MANTISSA_BITS) - EXPONENT_BIAS, -126, 126)
    a, b = (m.scaled(value, -exponent) for value in (x, y))
    is_infinite = tirx.Or(*(m.equal(size, INFINITY_BITS) for size in sizes))
    return m.fma(a, a, b * b), exponent, is_infinite


def atan2(m: Machine, y: Expr, x: Expr) -> Expr:
    if m.has_libm:
        return m.external("atan2f", y, x)
    rise, run = m.magnitude(m.flushed(y)), m.magnitude(m.flushed(x))
    least, most = m.let(tirx.min(rise, run)), m.let(tirx.max(rise, run))
    ratio = m.divide(m.from_bits(least), m.from_bits(most))
    ratio = m.select(m.equal(least, most), m.select(most > 0, 1.0, 0.0), ratio)
    square = m.let(ratio * ratio)
    angle = m.multiply(ratio, m.polynomial(square, (1.0, *_ATAN)))
    angle = m.select(rise > run, m.fma(angle, -1.0, math.pi / 2), angle)
    angle = m.select(m.bits(x) < 0, m.fma(angle, -1.0, math.pi), angle)
    return m.select(most > INFINITY_BITS, math.nan, m.with_sign(angle, y))


def fmod(m: Machine, x: Expr, y: Expr) -> Expr:
    rest, _, lift = _lifted_remainder(m, x, y)
    return m.scaled(rest, -lift)


def mod_floor(m: Machine, x: Expr, y: Expr) -> Expr:
    rest, divisor, lift = _lifted_remainder(m, x, y)
    moved = m.select((m.bits(rest) ^ m.bits(y)) < 0, m.add(rest, divisor), rest)
    return m.select(m.magnitude(rest) > 0, m.scaled(moved, -lift), m.from_bits(m.sign(y)))


def _lifted_remainder(m: Machine, x: Expr, y: Expr) -> tuple[Expr, Expr, Expr]:
    """fmod(x, y) and y, both times 2^lift, and that lift.

    A GPU's fmod flushes, so a tiny divisor is lifted, and what it leaves is reduced again.
    """
    if m.has_libm:
        return m.remainder(x, y), y, m.constant(0, "int32")
    lift = m.select(m.magnitude(y) < bits_of(_TINY_DIVISOR), m.constant(_LIFT, "int32"), 0)
    divisor = m.scaled(m.flushed(y), lift)
    limit = m.select(m.magnitude(y) > INFINITY_BITS, 0, m.magnitude(divisor))

    def reduced(value: Expr) -> Expr:
        return m.select(m.magnitude(value) < limit, value, m.remainder(value, divisor))

    return reduced(m.scaled(reduced(m.flushed(x)), lift)), divisor, lift


def nearest_bfloat16(m: Machine, x: Expr) -> Expr:
    return rounded_to_bfloat16(x)


def minimum(m: Machine, a: Expr, b: Expr) -> Expr:
    return m.extreme("min", a, b)


def maximum(m: Machine, a: Expr, b: Expr) -> Expr:
    return m.extreme("max", a, b)
