"""Quantising and dequantising whole tensors, as plain tensor expressions for any target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import te, tirx

from ..descriptions.formats import FORMATS, MxFormat
from ..descriptions.repacking import REPACKED, SLOTS, WORD_DTYPE
from .mx_decode import decode, decode_scalar
from .mx_scales import scale_code
from .narrow_floats import encode, magnitude_bits
from .repacked import repacked_at
from .script import Expr, dtype_of

# A function attribute: the words from which `Conversion.of` rebuilds the function.
_CONVERSION = "numerics.conversion"


def element_at(fmt: MxFormat, codes: Any, scales: Any, indices: Any, dtype: str) -> Expr:
    """Element x scale, from tensors or buffers whose blocks run along the last axis."""
    if fmt is REPACKED:
        return repacked_at(codes, scales, indices, dtype)
    *outer, k = indices
    byte, scale = codes[(*outer, k // fmt.codes_per_byte)], scales[(*outer, k // fmt.block_size)]
    return decode(fmt, byte, k, scale, dtype)


def decoded(fmt: MxFormat, codes: Any, scales: Any, dtype: str, name: str) -> Any:
    """The tensor of every `element_at`."""
    shape = values_shape(fmt, codes)
    return te.compute(shape, lambda *at: element_at(fmt, codes, scales, at, dtype), name)


def values_shape(fmt: MxFormat, codes: Any) -> tuple[Expr, ...]:
    """The shape of the tensor that has these codes."""
    return *codes.shape[:-1], codes.shape[-1] * (SLOTS if fmt is REPACKED else fmt.codes_per_byte)


def placeholders(fmt: MxFormat, *shape: Expr) -> list[Any]:
    """A quantised tensor's codes, its scales, and its tensor scale if it has one."""
    *rows, k = shape
    if fmt is REPACKED:
        return [
            te.placeholder((*rows, k // SLOTS), WORD_DTYPE, "codes"),
            te.placeholder((*rows[:-1], k // fmt.block_size, *rows[-1:]), "uint8", "scales"),
        ]
    return [
        te.placeholder((*rows, k // fmt.codes_per_byte), "uint8", "codes"),
        te.placeholder((*rows, k // fmt.block_size), "uint8", "scales"),
        *[te.placeholder((1,), "float32", "tensor_scale")] * fmt.has_tensor_scale,
    ]


@dataclass(frozen=True, eq=False)
class Conversion:
    """Quantises a matrix of `dtype` under `scale_rule`, or without a rule dequantises to one."""

    fmt: MxFormat
    rows: Expr
    k: Expr
    dtype: str
    scale_rule: str = ""

    @staticmethod
    def of(func: Any) -> Conversion | None:
        """The conversion that made `func`, unless something else did or it is edited or empty."""
        if _CONVERSION not in func.attrs:
            return None
        name, _, scale_rule = str(func.attrs[_CONVERSION]).partition(" ")
        values = func.params[0 if scale_rule else -1]
        rows, k = values.shape
        conversion = Conversion(FORMATS[name], rows, k, str(values.dtype), scale_rule)
        if any(isinstance(x, tirx.IntImm) and int(x) == 0 for x in values.shape):
            return None
        given, made = ([*f.params, f.body] for f in (func, conversion.func()))
        return conversion if tvm_ffi.structural_equal(given, made, map_free_vars=True) else None

    @property
    def round_up(self) -> bool:
        """Whether scales are chosen so that nothing is clipped."""
        return self.scale_rule == "round_up"

    def func(self) -> Any:
        """The PrimFunc. Its inputs come first."""
        tensors = self._quantize() if self.scale_rule else self._dequantize()
        words = f"{self.fmt.name} {self.scale_rule}".strip()
        return te.create_prim_func(tensors).with_attr(_CONVERSION, words)

    def _dequantize(self) -> list[Any]:
        codes, scales, *tensor_scale = inputs = placeholders(self.fmt, self.rows, self.k)
        if not tensor_scale:
            return [*inputs, decoded(self.fmt, codes, scales, self.dtype, "out")]
        exact = decoded(self.fmt, codes, scales, "float32", "exact")
        out = te.compute(
            exact.shape, lambda i, j: (exact[i, j] * tensor_scale[0][0]).astype(self.dtype), "out"
        )
        return [*inputs, out]

    def _quantize(self) -> list[Any]:
        fmt, x = self.fmt, te.placeholder((self.rows, self.k), self.dtype, "x")
        code_space, scale_space, *tensor_scale = placeholders(fmt, self.rows, self.k)
        factor = tensor_scale[0][0] if tensor_scale else None

        def value(i: Expr, k: Expr) -> Expr:
            return x[i, k].astype("float32")

        r = te.reduce_axis((0, tirx.const(fmt.block_size, dtype_of(self.k))), "r")
        largest = te.compute(
            scale_space.shape,
            lambda i, j: te.max(magnitude_bits(value(i, j * fmt.block_size + r)), r),
            "largest",
        )
        scales = te.compute(
            scale_space.shape,
            lambda i, j: scale_code(fmt, self.round_up, largest[i, j], factor).astype("uint8"),
            "scales",
        )

        def divisor(i: Expr, j: Expr) -> Expr:
            product = decode_scalar(fmt.scale, scales[i, j]) * factor
            return tirx.Select(scales[i, j].astype("int32") < 1, tirx.infinity("float32"), product)

        divisors = te.compute(scales.shape, divisor, "divisors") if tensor_scale else None

        def code(i: Expr, j: Expr, k: Expr) -> Expr:
            if divisors is not None:
                return encode(fmt.element, value(i, k) / divisors[i, j])
            return encode(fmt.element, value(i, k), scales[i, j].astype("int32") - fmt.scale.bias)

        def byte(i: Expr, j: Expr) -> Expr:
            block = j // fmt.block_bytes
            packed = sum(
                code(i, block, j * fmt.codes_per_byte + position) << position * fmt.bits
                for position in range(fmt.codes_per_byte)
            )
            is_number = scales[i, block].astype("int32") < fmt.scale.first_nan
            return tirx.Select(is_number, packed, 0).astype("uint8")

        return [x, *tensor_scale, te.compute(code_space.shape, byte, "codes"), scales]
