"""The value of an element of repacked MXFP4, as a TIR expression for any target."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

from tvm import te, tirx

from ..descriptions.formats import SCALE_NAN
from ..descriptions.repacking import PLACES, REPACKED, SHORTFALL, SLOTS, WORD_DTYPE, word_and_slot
from .mx_decode import decode
from .script import Expr


def decode_slot(word: Expr, slot: Expr, scale: Expr, dtype: str) -> Expr:
    """One of a word's elements times its block's scale, over 2^HEADROOM."""
    bits = []
    for number, places in enumerate(zip(*PLACES, strict=True)):
        table = tirx.const(sum(place << 8 * n for n, place in enumerate(places)), "int64")
        place = (table >> (slot * 8).astype("int64") & 31).astype(WORD_DTYPE)
        bits.append((word >> place & 1) << number)
    byte = scale.astype("int32")
    plain = tirx.Select(byte < SCALE_NAN, tirx.max(byte - SHORTFALL, 0), SCALE_NAN)
    return decode(REPACKED, reduce(or_, bits), 0, plain, dtype)


def element_at(words: Any, scales: Any, indices: Sequence[Expr], dtype: str) -> Expr:
    """`decode_slot` of the element at (..., row, k), from tensors or buffers."""
    *outer, row, k = indices
    word, slot = word_and_slot(k)
    scale = scales[(*outer, k // REPACKED.block_size, row)]
    return decode_slot(words[(*outer, row, word)], slot, scale, dtype)


def decoded(words: Any, scales: Any, dtype: str, name: str) -> Any:
    """The tensor of every `element_at`."""
    shape = (*words.shape[:-1], words.shape[-1] * SLOTS)
    return te.compute(shape, lambda *at: element_at(words, scales, at, dtype), name)


def placeholders(*shape: Expr) -> list[Any]:
    """The words and the scales of a tensor."""
    *outer, rows, k = shape
    return [
        te.placeholder((*outer, rows, k // SLOTS), WORD_DTYPE, "codes"),
        te.placeholder((*outer, k // REPACKED.block_size, rows), "uint8", "scales"),
    ]
