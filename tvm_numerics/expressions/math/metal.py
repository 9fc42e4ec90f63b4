"""Metal, which TVM compiles in fast mode: the functions that must be right are `precise::`."""

from typing import Any

from tvm import tirx

from ..mx_decode import INFINITY_BITS, MANTISSA_BITS, NAN_BITS
from ..narrow_floats import MAGNITUDE_MASK
from ..script import Expr, dtype_of
from .machine import SIGN_BIT, SMALLEST_NORMAL_BITS, Ladder, WarpMachine, bits_of

_WARP_FUNCTIONS = {
    "reduce": "simd_",
    "inclusive_scan": "simd_prefix_inclusive_",
    "exclusive_scan": "simd_prefix_exclusive_",
}
_STEPS = 149  # the smallest subnormal is 2^-149
_TINY_BITS = bits_of(2.0**-118)


def _rounded(value: Expr) -> Expr:
    return tirx.round(value).astype("int32")


class Metal(WarpMachine):
    """Arithmetic flushes float32 subnormals."""

    def constant(self, value: Any, element: str = "float32") -> Expr:
        """TVM prints seven digits of a float, and the lowest int32 in a form that is a long."""
        if element == "int32" and isinstance(value, int) and value == SIGN_BIT:
            return self.let(tirx.const(value, element))
        is_float = element == "float32" and isinstance(value, int | float)
        if is_float and bits_of(float(f"{value:e}")) != bits_of(value):
            return self.from_bits(self.let(tirx.const(bits_of(value), "int32")))
        return super().constant(value, element)

    def _fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "fma", a, b, c)

    def scaled(self, x: Expr, exponent: Expr) -> Expr:
        return self.external("ldexp", x, exponent)

    def flushed(self, x: Expr) -> Expr:
        is_tiny = self.magnitude(x) < SMALLEST_NORMAL_BITS
        return self.select(is_tiny, self.from_bits(self.sign(x)), x)

    def times(self, x: Expr, factor: Expr) -> Expr:
        """A tiny float is counted in steps of the smallest subnormal, as its bits nearly do."""
        size, shift = self.magnitude(x), _STEPS << MANTISSA_BITS
        is_subnormal = size < SMALLEST_NORMAL_BITS
        lifted = self.from_bits(tirx.min(size, _TINY_BITS) + shift)
        steps = self.multiply(self.select(is_subnormal, size.astype("float32"), lifted), factor)
        bits = self.select(steps < SMALLEST_NORMAL_BITS, _rounded(steps), self.bits(steps) - shift)
        tiny = self.with_sign(self.from_bits(bits), x)
        return self.select(size < _TINY_BITS, tiny, self.multiply(x, factor))

    def reciprocal(self, x: Expr) -> Expr:
        size = self.magnitude(x)
        is_tiny, is_huge = size < SMALLEST_NORMAL_BITS, size > bits_of(2.0**126)
        lowered = self.scaled(
            self.from_bits(size), self.select(is_huge, self.constant(-64, "int32"), 0)
        )
        inverse = self.reciprocal_of_normal(self.select(is_tiny, size.astype("float32"), lowered))
        steps = self.scaled(
            inverse, self.select(is_tiny, self.constant(_STEPS, "int32"), _STEPS - 64)
        )
        tiny = self.from_bits(_rounded(steps))
        result = self.select(is_tiny, steps, self.select(is_huge, tiny, inverse))
        return self.select(size > INFINITY_BITS, x, self.with_sign(result, x))

    def divide(self, a: Expr, b: Expr) -> Expr:
        return self.external("precise::divide", a, b)

    def sqrt(self, x: Expr) -> Expr:
        return self.external("precise::sqrt", x)

    def rsqrt(self, x: Expr) -> Expr:
        return self.external("precise::rsqrt", x)

    def remainder(self, a: Expr, b: Expr) -> Expr:
        return self.external("precise::fmod", a, b)

    def extreme(self, name: str, a: Expr, b: Expr) -> Expr:
        """In integers, since Metal's own drop NaN."""

        def ordered(bits: Expr) -> Expr:
            return bits ^ bits >> 31 & MAGNITUDE_MASK

        keys = (ordered(self.let(self.bits(x))) for x in (a, b))
        best = ordered(self.let(getattr(tirx, name)(*keys)))
        has_nan = tirx.max(self.magnitude(a), self.magnitude(b)) > INFINITY_BITS
        return self.let(self.from_bits(self.select(has_nan, NAN_BITS, best)))

    def high_product(self, a: Expr, b: Expr) -> Expr:
        return self.external("mulhi", a, b)

    def zeros(self, x: Expr, leading: bool) -> Expr:
        return self.external("clz" if leading else "ctz", x).astype("int32")

    def across_warp(
        self, kind: str, operation: str, value: Expr, lanes: Expr, ladder: Ladder
    ) -> Expr:
        """Metal exchanges no 64-bit values, has no scans of min or max, and drops NaN in those."""
        is_arithmetic = operation in ("sum", "product")
        is_integer_reduction = kind == "reduce" and "int" in dtype_of(value)
        if value.ty.dtype.bits == 32 and (is_arithmetic or is_integer_reduction):
            return self._collective(_WARP_FUNCTIONS[kind] + operation, value)
        return ladder(self)

    def lane(self) -> Expr:
        return self._collective("simd_prefix_exclusive_sum", tirx.const(1, "int32"))

    def present_lanes(self) -> Expr:
        return self._collective("simd_sum", tirx.const(1, "int32"))

    def shuffle(self, word: Expr, lanes: Expr, source: Expr, upward: bool = False) -> Expr:
        name = "simd_shuffle_up" if upward else "simd_shuffle"
        return self._collective(name, word, source.astype("uint16"))

    def _collective(self, name: str, *arguments: Expr) -> Expr:
        return self.let(tirx.call_extern(dtype_of(arguments[0]), name, *arguments))
