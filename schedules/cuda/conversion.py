"""Quantising and dequantising at the speed of a copy.

Blocks never straddle rows, so a matrix is one flat run of elements. Neighbouring lanes take
neighbouring pieces of it, and each issues all its loads before it uses the first.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cuda_chips import WARP_LANES
from ...expressions import cuda_encode
from ...expressions.mx_conversion import Conversion
from ...expressions.mx_scales import scale_code
from ...expressions.script import (
    Buffer,
    Expr,
    Window,
    alias,
    named,
    scratch,
    store,
    when,
    with_emitted_body,
)
from ...intrinsics.cuda_upcast import CudaUpcast
from ...intrinsics.intrinsic import tensorize_placed
from ...intrinsics.transfers import copy_words
from ...passes.lowering import SELF_CONTAINED
from ..tiles import ceil_div

_THREADS = 128
_VECTOR_BYTES = 16
_FEWEST_DECODED = 8  # the upcast works on whole words of codes


def conversion_kernel(func: Any, conversion: Conversion) -> Any:
    """The kernel that replaces `func`, which computes `conversion`."""
    kind = _Quantize if conversion.scale_rule else _Dequantize
    kernel = with_emitted_body(func, lambda: kind(conversion, list(func.params)).emit())
    return tensorize_placed(kernel.with_attr({SELF_CONTAINED: True, "tirx.is_scheduled": True}))


@dataclass(frozen=True, eq=False)
class _Stream(ABC):
    """Each thread converts `rounds` pieces of `piece` elements."""

    conversion: Conversion
    params: Sequence[Buffer]

    @property
    @abstractmethod
    def piece(self) -> int: ...

    @property
    @abstractmethod
    def rounds(self) -> int: ...

    @abstractmethod
    def load(self, index: Expr) -> tuple[Buffer, ...]:
        """Fetch a piece's inputs into registers."""

    @abstractmethod
    def convert(
        self, index: Expr, exists: Expr, tensor_scale: Expr | None, *loaded: Buffer
    ) -> None:
        """Write a piece's outputs if it `exists`. Every lane takes part either way."""

    def emit(self) -> None:
        count = self.conversion.rows * (self.conversion.k // self.piece)
        count = int(count) if isinstance(count, tirx.IntImm) else count
        per_block = _THREADS * self.rounds
        is_even = isinstance(count, int) and count % per_block == 0
        with (
            when(count > 0),
            T.thread_binding(0, ceil_div(count, per_block), "blockIdx.x") as block,
            T.thread_binding(0, _THREADS, "threadIdx.x") as thread,
        ):
            first = named("block", block).astype("int64") * per_block + named("thread", thread)
            indices = [first + number * _THREADS for number in range(self.rounds)]
            loaded = [self.load(i if is_even else tirx.min(i, count - 1)) for i in indices]
            tensor_scale = self._load_tensor_scale()
            for index, inputs in zip(indices, loaded, strict=True):
                self.convert(index, is_even or index < count, tensor_scale, *inputs)

    def _load_tensor_scale(self) -> Expr | None:
        if not self.conversion.fmt.has_tensor_scale:
            return None
        register = scratch("tensor_scale", 1, "float32")[0]
        store(register, self.params[1 if self.conversion.scale_rule else 2][0])
        return register

    @property
    def value_bytes(self) -> int:
        return int(tvm.DataType(self.conversion.dtype).bits // 8)

    @property
    def code_bytes(self) -> int:
        """Of one piece."""
        return self.piece // self.conversion.fmt.codes_per_byte

    @property
    def pieces_per_block(self) -> int:
        return self.conversion.fmt.block_size // self.piece


class _Dequantize(_Stream):
    """A piece is one vector of output."""

    @property
    def piece(self) -> int:
        return _VECTOR_BYTES // self.value_bytes

    @property
    def rounds(self) -> int:
        return 4

    def load(self, index: Expr) -> tuple[Buffer, ...]:
        codes, scales = self.params[:2]
        held = scratch("codes", _FEWEST_DECODED // self.conversion.fmt.codes_per_byte, "uint8")
        source, words = _flat(codes, index * self.code_bytes), int(held.shape[0]) // 4
        if self.piece == _FEWEST_DECODED:
            copy_words(held[0], source, words)
        else:  # the compiler drops the decoding of the rest
            bits = alias("bits", source, 1, f"uint{8 * self.code_bytes}")[0].astype("uint32")
            for word in range(words):
                store(alias("word", held[4 * word], 1)[0], bits)
        scale = scratch("scale", 1, "uint8")
        store(scale[0], _flat(scales, index // self.pieces_per_block))
        return held, scale

    def convert(
        self, index: Expr, exists: Expr, tensor_scale: Expr | None, *loaded: Buffer
    ) -> None:
        (codes, scale), fmt, dtype = loaded, self.conversion.fmt, self.conversion.dtype
        exact_dtype = "float32" if fmt.has_tensor_scale else dtype
        values = scratch("values", _FEWEST_DECODED, exact_dtype)
        CudaUpcast(fmt, exact_dtype, _FEWEST_DECODED, "local", "local").place(
            *(Window(buffer, (0,)) for buffer in (values, scale, codes))
        )
        if fmt.has_tensor_scale:
            exact = [values[i] for i in range(self.piece)]
            values = cuda_encode.scaled_and_narrowed(exact, tensor_scale, dtype)
        with when(exists):
            copy_words(_flat(self.params[-1], index * self.piece), values[0], _VECTOR_BYTES // 4)


class _Quantize(_Stream):
    """A piece is 16 elements, so that its codes are one store. Lanes share a longer block."""

    @property
    def piece(self) -> int:
        return 16

    @property
    def rounds(self) -> int:
        return 4 // self.value_bytes

    def load(self, index: Expr) -> tuple[Buffer, ...]:
        count = self.piece * self.value_bytes // 4
        words = scratch("words", count, "uint32")
        copy_words(words[0], _flat(self.params[0], index * self.piece), count)
        return (words,)

    def convert(
        self, index: Expr, exists: Expr, tensor_scale: Expr | None, *loaded: Buffer
    ) -> None:
        (words,), conversion, fmt = loaded, self.conversion, self.conversion.fmt
        *_, codes, scales = self.params
        values = cuda_encode.Values.unpack(words, conversion.dtype)
        largest, scale = scratch("largest", 1, "int32")[0], scratch("scale", 1, "int32")[0]
        store(largest, values.largest_magnitude())
        for bit in range(self.pieces_per_block.bit_length() - 1):
            every_lane = tirx.const(0xFFFFFFFF, "uint32")
            other = T.tvm_warp_shuffle_xor(every_lane, largest, 1 << bit, WARP_LANES, WARP_LANES)
            store(largest, tirx.max(largest, other))
        store(
            scale, scale_code(fmt, conversion.round_up, largest, tensor_scale, cuda_encode.divide)
        )
        packed = cuda_encode.packed_codes(fmt, values, scale, tensor_scale)
        with when(exists):
            copy_words(_flat(codes, index * self.code_bytes), packed[0], self.code_bytes // 4)
            with when(self.pieces_per_block == 1 or index % self.pieces_per_block == 0):
                store(_flat(scales, index // self.pieces_per_block), scale.astype("uint8"))


def _flat(matrix: Buffer, offset: Expr) -> Expr:
    """The element at an offset from a matrix's start."""
    size = matrix.shape[0] * matrix.shape[1]
    return alias(f"{matrix.name}_flat", matrix[0, 0], size, str(matrix.dtype))[offset]
