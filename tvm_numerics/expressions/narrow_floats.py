"""Rounding of float32 to narrower types, in integer arithmetic that every target gets right."""

from tvm import tirx

from ..descriptions.formats import Encoding, Kind
from .mx_decode import EXPONENT_BIAS, INFINITY_BITS, MANTISSA_BITS, NAN_BITS
from .script import Expr, dtype_of

MAGNITUDE_MASK = 0x7FFFFFFF
_IMPLICIT_ONE = 1 << MANTISSA_BITS


def magnitude_bits(value: Expr) -> Expr:
    """A float32's bits without the sign, which order as magnitudes do; NaN comes last."""
    return tirx.reinterpret("int32", value) & MAGNITUDE_MASK


def rounded_to_bfloat16(value: Expr) -> Expr:
    """The bfloat16 nearest to a float32, as a float32. It may be a vector."""
    lanes = dtype_of(value).removeprefix("float32")
    bits = tirx.reinterpret(f"uint32{lanes}", value)
    sixteen, one, below_half, upper, nan, magnitude, infinity = (
        tirx.const(x, "uint32").astype(f"uint32{lanes}")
        for x in (16, 1, 0x7FFF, 0xFFFF0000, NAN_BITS, MAGNITUDE_MASK, INFINITY_BITS)
    )
    rounded = bits + (bits >> sixteen & one) + below_half & upper
    return tirx.reinterpret(dtype_of(value), tirx.Select(bits & magnitude > infinity, nan, rounded))


def normalized(magnitude: Expr) -> Expr:
    """A finite `magnitude_bits`, with subnormals normalised into exponent fields below 1."""
    widened = tirx.reinterpret("int32", magnitude.astype("float32"))
    lowered = widened - (EXPONENT_BIAS + MANTISSA_BITS - 1 << MANTISSA_BITS)
    return tirx.Select(magnitude < _IMPLICIT_ONE, lowered, magnitude)


def encode(
    encoding: Encoding, value: Expr, exponent: Expr | None = None, away: bool = False
) -> Expr:
    """The code nearest to `value` / 2^`exponent`, ties to even, as an int32. It saturates.

    NaN saturates too. With `away`, it rounds away from zero instead, and zero becomes code 1.
    """
    magnitude = magnitude_bits(value)
    field = encoding.bias - EXPONENT_BIAS
    if exponent is not None:  # which can lift a subnormal into the encoding's range
        magnitude, field = normalized(magnitude), field - exponent
    field = (magnitude >> MANTISSA_BITS) + field
    significand = magnitude & _IMPLICIT_ONE - 1 | _IMPLICIT_ONE
    # All but the last of the dropped bits go first; past 24, nothing is left to round.
    early = tirx.min(MANTISSA_BITS - encoding.mantissa_bits - tirx.min(field, 1), 24)
    if away:
        rounded = (significand - 1 >> early + 1) + 1
    else:
        rounded = (significand + (significand >> early + 1 & 1) - 1 >> early) + 1 >> 1
    code = (tirx.max(field - 1, 0) << encoding.mantissa_bits) + rounded
    negative = tirx.reinterpret("int32", value) < 0
    largest, sign = len(encoding.magnitudes) - 1, 1 << encoding.magnitude_bits
    if encoding.kind is Kind.INTEGER:
        return tirx.Select(negative, -tirx.min(code, sign) & 2 * sign - 1, tirx.min(code, largest))
    return tirx.min(code, largest) | tirx.Select(negative, sign, 0)


def widened_float16(value: Expr) -> Expr:
    """A float16 as a float32, for CPUs that would call a function for it. Needs subnormals."""
    bits = tirx.reinterpret("int16", value).astype("int32")
    moved = (bits & 0x7FFF) << MANTISSA_BITS - 10
    rebiased = tirx.reinterpret("float32", moved) * tirx.const(2.0**112, "float32")
    special = tirx.Select((bits & 0x7C00) < 0x7C00, 0, INFINITY_BITS)
    return tirx.reinterpret(
        "float32", tirx.reinterpret("int32", rebiased) | special | bits >> 15 << 31
    )
