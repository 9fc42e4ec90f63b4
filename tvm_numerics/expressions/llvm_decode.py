"""One block of codes and its scale, decoded to exact float32 values with a CPU's vector unit."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from ..descriptions.cpu_vectors import VectorUnit
from ..descriptions.dtypes import FLOAT16_BIAS
from ..descriptions.formats import Kind, MxFormat
from .llvm_vectors import bound, constant_table, converted, joined, picked, span, viewed_as
from .script import Buffer, Expr

_NIBBLES = 16  # the values of one
_TABLE_BYTES = 16  # of a byte shuffle
_HALF_EXPONENT_BITS, _HALF_MANTISSA_BITS, _HALF_NAN = 5, 10, 0x7E00


@dataclass(frozen=True)
class BlockDecoder(ABC):
    """A way to decode the blocks of one format."""

    fmt: MxFormat
    unit: VectorUnit

    @property
    def order(self) -> Sequence[int]:
        """The element that each lane of the result holds."""
        return range(self.fmt.block_size)

    @abstractmethod
    def values(self, codes: Buffer, scale: Expr) -> AbstractContextManager[Expr]:
        """The block as one vector, which lasts as long as the context."""


def block_decoder(fmt: MxFormat, unit: VectorUnit) -> BlockDecoder:
    """The fastest decoder that the unit can run."""
    if fmt.bits == 4 and unit.float_permute:
        return _ByPermute(fmt, unit)
    fits_bfloat16 = not (fmt.table.view(np.uint32) & 0xFFFF).any()
    if fmt.bits == 4 and unit.byte_shuffles and fits_bfloat16:
        return _ByShuffle(fmt, unit)
    if fmt.codes_per_byte == 1 and fmt.element.kind is Kind.INTEGER:
        return _ByIntegerCast(fmt, unit)
    if fmt.codes_per_byte == 1 and unit.converts_float16 and _fits_float16(fmt):
        return _ThroughFloat16(fmt, unit)
    return _ByLookup(fmt, unit)


class _ByPermute(BlockDecoder):
    """A scale's 16 products fill one register, from which each code picks its own.

    Neighbouring lanes shift their codes out of the two words of eight bytes, which a single load
    repeats across the register.
    """

    @property
    def order(self) -> Sequence[int]:
        return np.arange(self.fmt.block_size).reshape(-1, 2, 8).swapaxes(1, 2).ravel().tolist()

    @contextmanager
    def values(self, codes: Buffer, scale: Expr) -> Iterator[Expr]:
        with constant_table("products", self.fmt.table[:, :_NIBBLES, 0].astype("<f4")) as table:
            products = bound("products", table[span(scale.astype("int32") * _NIBBLES, _NIBBLES)])
            shifts = picked([tirx.Ramp(0, 4, _NIBBLES)], np.arange(_NIBBLES) // 2)
            found = []
            for first in range(0, self.fmt.block_bytes, 8):
                words = viewed_as("int32", joined([codes[span(first, 8)]] * 8))
                arguments = self.unit.float_permute, products, words >> shifts
                found.append(tirx.call_llvm_pure_intrin(f"float32x{_NIBBLES}", *arguments))
            yield joined(found)


class _ByShuffle(BlockDecoder):
    """Each scale has its own table of the 16 products as bfloat16, so nothing is multiplied.

    One shuffle finds their lower bytes and one their upper bytes. Every step stays within 16
    bytes of a register, where shuffles are cheap, which leaves the elements out of order.
    """

    @property
    def order(self) -> Sequence[int]:
        elements = np.arange(self.fmt.block_size)
        nibbles = np.concatenate([elements[::2], elements[1::2]])
        words = np.concatenate([nibbles[part][half] for part, half in self._unpackings()])
        return np.concatenate([words[::2], words[1::2]]).tolist()

    @contextmanager
    def values(self, codes: Buffer, scale: Expr) -> Iterator[Expr]:
        products = np.ascontiguousarray(self.fmt.table[:, :_TABLE_BYTES, :1], "<f4")
        with constant_table("products", products.view(np.uint8)[..., 2:].swapaxes(1, 2)) as table:
            row, copies = scale.astype("int32") * (2 * _TABLE_BYTES), self._width // _TABLE_BYTES
            planes = [table[span(row + start, _TABLE_BYTES)] for start in (0, _TABLE_BYTES)]
            tables = [joined([plane] * copies) for plane in planes]
            nibbles, words = bound("nibbles", self._nibbles(codes)), []
            for part, half in self._unpackings():
                indices = picked([nibbles], part)
                found = [self._look_up(plane, indices) for plane in tables]
                words.append(picked(found, np.column_stack([half, half + len(part)]).ravel()))
            pairs = bound("pairs", viewed_as("uint32", joined(words)))
            sixteen, upper = tirx.const(16, "uint32"), tirx.const(0xFFFF0000, "uint32")
            yield viewed_as("float32", joined([pairs << sixteen, pairs & upper]))

    @property
    def _width(self) -> int:
        return max(size for size, _ in self.unit.byte_shuffles if size <= self.fmt.block_size)

    def _nibbles(self, codes: Buffer) -> Expr:
        """The low nibbles and then the high ones, a byte each."""
        count = self.fmt.block_bytes // 4
        twice = viewed_as("uint32", joined([codes[span(0, self.fmt.block_bytes)]] * 2))
        shifts = joined([tirx.Broadcast(tirx.const(n, "uint32"), count) for n in (0, 4)])
        return viewed_as("uint8", twice >> shifts & tirx.const(0x0F0F0F0F, "uint32"))

    def _unpackings(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The nibbles of one shuffle, and the lanes of its result that one interleaving takes."""
        halves = np.arange(self._width).reshape(-1, 2, _TABLE_BYTES // 2)
        for part in np.arange(self.fmt.block_size).reshape(-1, self._width):
            yield from ((part, halves[:, half].ravel()) for half in range(2))

    def _look_up(self, table: Expr, indices: Expr) -> Expr:
        name = dict(self.unit.byte_shuffles)[self._width]
        return tirx.call_llvm_pure_intrin(f"uint8x{self._width}", name, table, indices)


class _ByMultiplying(BlockDecoder):
    """Bare elements times the scale. A CPU keeps subnormals, so the product is exact."""

    @contextmanager
    def values(self, codes: Buffer, scale: Expr) -> Iterator[Expr]:
        with (
            constant_table("scales", self.fmt.scale.values.astype(np.float32)) as scales,
            self._elements(codes) as elements,
        ):
            yield elements * scales[scale.astype("int32")]

    @abstractmethod
    def _elements(self, codes: Buffer) -> AbstractContextManager[Expr]: ...


class _ByLookup(_ByMultiplying):
    """One load for each code byte, of all the elements that it holds."""

    @contextmanager
    def _elements(self, codes: Buffer) -> Iterator[Expr]:
        fmt = self.fmt
        with constant_table("elements", fmt.table[fmt.scale.one]) as table:
            if fmt.codes_per_byte == 1:
                yield joined([table[codes[i].astype("int32")] for i in range(fmt.block_bytes)])
            else:
                firsts = [codes[i].astype("int32") * 2 for i in range(fmt.block_bytes)]
                yield joined([table[span(first, 2)] for first in firsts])


class _ByIntegerCast(_ByMultiplying):
    @contextmanager
    def _elements(self, codes: Buffer) -> Iterator[Expr]:
        signed = viewed_as("int8", codes[span(0, self.fmt.block_size)])
        yield converted("float32", signed) * tirx.const(self.fmt.magnitudes[1], "float32")


class _ThroughFloat16(_ByMultiplying):
    """A code's fields, moved to those of a float16, are the element under another bias."""

    @contextmanager
    def _elements(self, codes: Buffer) -> Iterator[Expr]:
        element, count = self.fmt.element, self.fmt.block_size

        def word(value: int) -> Expr:
            return tirx.Broadcast(
                tirx.const(np.uint16(value).view(np.int16).item(), "int16"), count
            )

        shift = _HALF_MANTISSA_BITS - element.mantissa_bits
        magnitude_mask = (1 << element.magnitude_bits) - 1 << shift
        topped = converted("int16", codes[span(0, count)]) << word(16 - element.bits)
        spread = topped >> word(_HALF_EXPONENT_BITS - element.exponent_bits)
        halves = bound("halves", spread & word(0x8000 | magnitude_mask))
        if element.first_nan is not None and element.exponent_bits < _HALF_EXPONENT_BITS:
            is_nan = (halves & word(magnitude_mask)) >= word(element.first_nan << shift)
            halves = tirx.Select(is_nan, word(_HALF_NAN), halves)
        rebias = tirx.const(2.0 ** (FLOAT16_BIAS - element.bias), "float32")
        yield converted("float32", viewed_as("float16", halves)) * rebias


def _fits_float16(fmt: MxFormat) -> bool:
    """Whether moving the fields keeps every code's meaning, but for NaN below the top exponent."""
    element = fmt.element
    if element.infinity is None:
        return element.exponent_bits < _HALF_EXPONENT_BITS
    return element.exponent_bits == _HALF_EXPONENT_BITS
