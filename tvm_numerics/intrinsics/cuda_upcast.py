"""The MX upcast on CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, floor, log2

import numpy as np
from tvm.script.ir_builder import tirx as T

from ..descriptions.dtypes import ELEMENT_TYPES, FLOAT16_BIAS
from ..descriptions.formats import E2M1, E4M3, E8M0, SCALE_BIAS, Kind, MxFormat
from ..expressions import cuda_decode
from ..expressions.cuda_decode import ptx
from ..expressions.script import Expr, Window, u32
from .intrinsic import Parameter
from .upcast import RegisterUpcast

MODEST_SCALES = 128  # every block of mxfp4 whose values stay below 8 has a smaller scale byte
_FLOAT16_MAX = 65504


def modest_scales(fmt: MxFormat, dtype: str) -> range | None:
    """The scale bytes that one multiply applies exactly, where others take more than that."""
    element = fmt.element
    if fmt.scale is not E8M0:
        return None
    if dtype == "float16":
        largest = np.abs(element.values[np.isfinite(element.values)]).max()
        lowest = max(1 - FLOAT16_BIAS, log2(2**-24 / element.magnitudes[1]))
        highest = log2(_FLOAT16_MAX / largest)
        return range(SCALE_BIAS + ceil(lowest), SCALE_BIAS + floor(highest) + 1)
    takes_two = element.kind is Kind.FLOAT and element.first_nan is None
    return range(MODEST_SCALES) if takes_two else None


@dataclass(frozen=True)
class CudaUpcast(RegisterUpcast):
    """`has_fp8_cvt` allows what sm_89 brought.

    With `modest`, the caller promises one of the `modest_scales`.
    With `fast_math`, E8M0's NaN is read as infinity, and nothing else changes.
    The elements come in equal parts from so many `blocks`, each with a scale of its own.
    """

    has_fp8_cvt: bool = False
    modest: bool = False
    fast_math: bool = False
    blocks: int = 1

    def name_parts(self) -> Sequence[str]:
        converts = self.has_fp8_cvt and E4M3 in (self.fmt.element, self.fmt.scale)
        options = "cvt" * converts, "modest" * self.modest, "fast" * self.fast_math
        return "upcast_cuda", *self._variant(), *options, f"in{self.blocks}" * (self.blocks > 1)

    def parameters(self) -> Sequence[Parameter]:
        listed = super().parameters()
        return [replace(p, shape=(self.blocks,)) if p.name == "scale" else p for p in listed]

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        if self.blocks > 1:
            values, scales, codes = buffers
            *outer, first = scales.origin
            own = first + indices[0] // (self.count // self.blocks)
            buffers = values, Window(scales.buffer, (*outer, own)), codes
        return super().assignment(buffers, indices)

    def scale_value(self, scale: Expr) -> Expr:
        return cuda_decode.split_bfloat16(self._scale_pair(scale))[1]

    def add_scaled(self, total: Expr, part: Expr, factor: Expr) -> None:
        """In PTX, because TVM's compiler flags would flush the smallest scale to zero."""
        T.evaluate(T.ptx.fma.rn.f32(total, part, factor, total))

    def _scale_pair(self, scale: Expr) -> Expr:
        return cuda_decode.scale_to_bfloat16(
            self.fmt.scale, scale, self.has_fp8_cvt, self.fast_math
        )

    def _registers(self, words: list[Expr], *scales: Expr) -> list[Expr]:
        element, has_cvt = self.fmt.element, self.has_fp8_cvt
        fits_float16 = self.dtype == "float16" and (self.modest or self.fmt.scale is not E8M0)
        # bfloat16 holds every scaled E2M1, and others would be rounded twice on the way.
        is_direct = element is E2M1 or (self.dtype == "bfloat16" and element.first_nan is None)
        if self.scaled and is_direct and not fits_float16:
            decoded = [cuda_decode.to_bfloat16(element, word) for word in words]
            pairs, lacking = [pair for some, _ in decoded for pair in some], decoded[0][1]
            # Packed multiplies keep subnormals and pass NaN on, so only the last can round.
            for factors in zip(*(self._factors(x, lacking) for x in scales), strict=True):
                pairs = [cuda_decode.multiply_bfloat16(*both) for both in _beside(pairs, factors)]
            if self.dtype == "bfloat16":
                return pairs
            exact = [value for pair in pairs for value in cuda_decode.split_bfloat16(pair)]
        else:
            pairs = [p for word in words for p in cuda_decode.to_float16(element, word, has_cvt)]
            if not self.scaled:
                return pairs
            if fits_float16:
                halves = list(map(self._float16_pair, scales))
                return [ptx("mul.rn.f16x2", *both) for both in _beside(pairs, halves)]
            bare = [value for pair in pairs for value in cuda_decode.split_float16(pair)]
            scaled = _beside(bare, list(map(self.scale_value, scales)))
            exact = [ptx("mul.rn.f32", *both, dtype="float32") for both in scaled]
        if self.dtype == "float32":
            return exact
        mnemonic = f"cvt.rn.{ELEMENT_TYPES[self.dtype].ptx}x2.f32"
        return [
            ptx(mnemonic, upper, lower)
            for lower, upper in zip(exact[::2], exact[1::2], strict=True)
        ]

    def _float16_pair(self, scale: Expr) -> Expr:
        if self.modest:
            return (scale - u32(SCALE_BIAS - FLOAT16_BIAS)) * cuda_decode.twice(1 << 10)
        doubled = scale.astype("uint32") * u32(0x101)
        return cuda_decode.to_float16(self.fmt.scale, doubled, self.has_fp8_cvt)[0]

    def _factors(self, scale: Expr, exponent: int) -> list[Expr]:
        """The scale times 2^exponent. As one factor, a large scale would overflow."""
        power_of_two = cuda_decode.bfloat16_power_of_two
        if self.modest:
            return [power_of_two(scale.astype("int32") + exponent - SCALE_BIAS)]
        return [power_of_two(exponent)] * (exponent != 0) + [self._scale_pair(scale)]


def _beside(values: Sequence[Expr], factors: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
    """Each value with its block's factor."""
    return [(value, factors[n * len(factors) // len(values)]) for n, value in enumerate(values)]
