"""A 32-bit word of codes, decoded into registers of two 16-bit floats on AMD's GPUs.

LLVM keeps subnormals for these targets, so plain float arithmetic is exact here.
"""

import ml_dtypes  # noqa: F401  (gives numpy the name bfloat16)
import numpy as np
from tvm import tirx

from ..descriptions.dtypes import ELEMENT_TYPES, FLOAT16_BIAS
from ..descriptions.formats import E2M1, E4M3, E5M2, SCALE_NAN, Encoding, Kind
from .cuda_decode import split_bfloat16, twice
from .llvm_vectors import bound, converted, picked
from .mx_decode import MANTISSA_BITS, NAN_BITS, decode_scalar
from .narrow_floats import rounded_to_bfloat16
from .script import Expr, u32

# The names of gfx950's conversions. Earlier chips' fp8 and bf8 are other encodings.
SCALED_CVT_SOURCES = {E2M1: "fp4", E4M3: "fp8", E5M2: "bf8"}
# Selectors that interleave the lower, and the upper, two bytes of each register.
_INTERLEAVE = 0x05010400, 0x07030602


def permute(low: Expr, high: Expr, selector: Expr) -> Expr:
    """v_perm_b32: each byte of `selector` picks one of the eight bytes."""
    selector = u32(selector) if isinstance(selector, int) else selector
    picks = tirx.call_llvm_pure_intrin("uint32", "llvm.amdgcn.perm", high, low, selector)
    return bound("picked", picks)


def look_up_nibbles(element: Encoding, word: Expr, dtype: str) -> list[Expr]:
    """Eight 4-bit elements as four pairs. The magnitudes index a table in two registers."""
    by_byte = np.array(element.magnitudes).astype(dtype).view(np.uint8).reshape(-1, 2).T.copy()
    lower_table, upper_table = ([u32(int(x)) for x in row] for row in by_byte.view("<u4"))
    pairs = []
    for half in _INTERLEAVE:
        codes = permute(word, word >> u32(4), half)  # one at the bottom of each byte
        magnitudes, signs = codes & u32(0x07070707), codes << u32(4) & u32(0x80808080)
        upper = permute(upper_table[0], upper_table[1], magnitudes) | signs
        lower = u32(0)
        if by_byte[0].any():
            lower = permute(lower_table[0], lower_table[1], magnitudes)
        pairs += [permute(lower, upper, quarter) for quarter in _INTERLEAVE]
    return pairs


def bytes_to_float32(element: Encoding, word: Expr) -> list[Expr]:
    """The bare elements of a word of one-byte codes, as two vectors of two."""
    if element.kind is Kind.INTEGER:
        codes, unit = tirx.reinterpret("int8x4", word), element.magnitudes[1]
        pairs = [converted("float32", picked([codes], (i, i + 1))) for i in (0, 2)]
    else:
        spread, unit = (
            (permute(u32(0), word, x) for x in _INTERLEAVE),
            2.0 ** (FLOAT16_BIAS - element.bias),
        )
        pairs = [widen(_as_float16_fields(element, pair), "float16") for pair in spread]
    return [multiply(pair, tirx.const(unit, "float32")) for pair in pairs]


def _as_float16_fields(element: Encoding, spread: Expr) -> Expr:
    """Move the fields of the codes in each half's upper byte to where a float16 has them."""
    if element is E5M2:
        return spread
    magnitude = spread & twice((1 << element.magnitude_bits) - 1 << 8)
    sign = spread << u32(8 - element.bits) & twice(0x8000)
    placed = magnitude >> u32(element.mantissa_bits - 2) | sign
    if element.first_nan is not None:  # from there up, a carry into bit 15 becomes 0x7E00
        carry = magnitude + twice(0x80 - element.first_nan << 8) & twice(0x8000)
        placed |= carry - (carry >> u32(6))
    return placed


def convert_scaled(element: Encoding, word: Expr, scale: Expr, dtype: str) -> list[Expr]:
    """gfx950's pairs of elements times an E8M0 byte, which goes in a float32's exponent field."""
    name = f"llvm.amdgcn.cvt.scalef32.pk.{ELEMENT_TYPES[dtype].ptx}.{SCALED_CVT_SOURCES[element]}"
    factor = tirx.reinterpret("float32", scale.astype("uint32") << u32(MANTISSA_BITS))
    count = 16 // element.bits
    parts = (tirx.const(i, "int32" if count > 2 else "bool") for i in range(count))
    # TVM has no LLVM type for bfloat16, and does not compare this one with the intrinsic's own.
    results = (tirx.call_llvm_pure_intrin("uint16x2", name, word, factor, i) for i in parts)
    return [tirx.reinterpret("uint32", result) for result in results]


def nan_mask(scale: Expr) -> Expr:
    """The bits that make both halves of a register NaN if an E8M0 byte is, and otherwise none."""
    return tirx.Select(scale.astype("int32") < SCALE_NAN, u32(0), twice(0x7FFF))


def scale_to_float32(encoding: Encoding, scale: Expr, skip_nan: bool) -> Expr:
    """A scale byte's value."""
    if encoding.kind is not Kind.POWER_OF_TWO:
        return decode_scalar(encoding, scale)
    # As an exponent field, 0 is zero and 255 is infinity; they must become 2^-127 and NaN.
    byte = scale.astype("int32")
    bits = tirx.max(byte << MANTISSA_BITS, 1 << MANTISSA_BITS - 1)
    return tirx.reinterpret(
        "float32", bits if skip_nan else tirx.Select(byte < SCALE_NAN, bits, NAN_BITS)
    )


def widen(pair: Expr, dtype: str) -> Expr:
    """The halves of a register as a vector of float32."""
    if dtype == "bfloat16":
        return picked(split_bfloat16(pair), range(2))
    return converted("float32", tirx.reinterpret("float16x2", pair))


def multiply(values: Expr, factor: Expr) -> Expr:
    """v_pk_mul_f32. LLVM would fuse a scalar product with its rounding and a +0, and lose -0."""
    return values * tirx.Broadcast(factor, 2)


def narrow(values: Expr, dtype: str, is_exact: bool) -> Expr:
    """A vector of two float32, rounded into a register. `is_exact`: bfloat16 holds them."""
    if dtype == "float16":
        return tirx.reinterpret("uint32", converted(dtype, values))
    both = bound("values", values)
    halves = [picked([both], [i]) for i in range(2)]
    if not is_exact:
        halves = [rounded_to_bfloat16(half) for half in halves]
    lower, upper = (tirx.reinterpret("uint32", half) for half in halves)
    return permute(lower, upper, 0x07060302)
