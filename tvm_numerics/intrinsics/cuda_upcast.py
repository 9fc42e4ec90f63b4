"""The MX upcast on CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from ..descriptions.dtypes import ELEMENT_TYPES
from ..descriptions.formats import E2M1, E4M3, SCALE_BIAS
from ..expressions import cuda_decode
from ..expressions.cuda_decode import ptx
from ..expressions.script import Expr
from .upcast import RegisterUpcast

MODEST_SCALES = 128  # every block of mxfp4 whose values stay below 8 has a smaller scale byte


@dataclass(frozen=True)
class CudaUpcast(RegisterUpcast):
    """`has_fp8_cvt` allows what sm_89 brought.

    With `modest`, the caller promises an E8M0 scale byte below MODEST_SCALES, which spares E2M1
    codes a multiply. With `fast_math`, E8M0's NaN is read as infinity, and nothing else changes.
    """

    has_fp8_cvt: bool = False
    modest: bool = False
    fast_math: bool = False

    def name_parts(self) -> Sequence[str]:
        converts = self.has_fp8_cvt and E4M3 in (self.fmt.element, self.fmt.scale)
        options = "cvt" * converts, "modest" * self.modest, "fast" * self.fast_math
        return "upcast_cuda", *self._variant(), *options

    def scale_value(self, scale: Expr) -> Expr:
        return cuda_decode.split_bfloat16(self._scale_pair(scale))[1]

    def add_scaled(self, total: Expr, part: Expr, factor: Expr) -> None:
        """In PTX, because TVM's compiler flags would flush the smallest scale to zero."""
        T.evaluate(T.ptx.fma.rn.f32(total, part, factor, total))

    def _scale_pair(self, scale: Expr) -> Expr:
        return cuda_decode.scale_to_bfloat16(
            self.fmt.scale, scale, self.has_fp8_cvt, self.fast_math
        )

    def _registers(self, words: list[Expr], scale: Expr = None) -> list[Expr]:
        element = self.fmt.element
        if self.scaled and element is E2M1:
            pairs = [pair for word in words for pair in cuda_decode.e2m1_to_tiny_bfloat16(word)]
            # Packed multiplies keep subnormals and pass NaN on, so each of these is exact.
            if self.modest:
                factors = [
                    cuda_decode.bfloat16_power_of_two(scale.astype("int32") + 126 - SCALE_BIAS)
                ]
            else:  # their product would overflow
                factors = [cuda_decode.bfloat16_power_of_two(126), self._scale_pair(scale)]
            for factor in factors:
                pairs = [cuda_decode.multiply_bfloat16(pair, factor) for pair in pairs]
            if self.dtype == "bfloat16":
                return pairs
            exact = [value for pair in pairs for value in cuda_decode.split_bfloat16(pair)]
        else:
            pairs = [
                p for word in words for p in cuda_decode.to_float16(element, word, self.has_fp8_cvt)
            ]
            if not self.scaled:
                return pairs
            factor = self.scale_value(scale)
            bare = [value for pair in pairs for value in cuda_decode.split_float16(pair)]
            exact = [ptx("mul.rn.f32", value, factor, dtype="float32") for value in bare]
        if self.dtype == "float32":
            return exact
        mnemonic = f"cvt.rn.{ELEMENT_TYPES[self.dtype].ptx}x2.f32"
        return [
            ptx(mnemonic, upper, lower)
            for lower, upper in zip(exact[::2], exact[1::2], strict=True)
        ]
