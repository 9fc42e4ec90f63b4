"""Recognises repacked MXFP4. To a rule that does not ask, it is an ordinary expression."""

from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from ..descriptions.repacking import HEADROOM, REPACKED, SLOTS, WORD_DTYPE
from ..expressions.repacked import repacked_at
from ..expressions.script import Expr, dtype_of, loads_in, substitute, u32, variables_in
from .mx_analysis import BYTE, SCALE, tabulate
from .problem import Axis, Matmul, Operand, Quantized, evaluate_at
from .sources import Source


def with_repacked_weights(matmul: Matmul) -> Matmul:
    """If it is bfloat16 times such weights: with them as `b`, and their headroom in the outputs."""
    for one in () if matmul.b.quantized else (matmul, matmul.swapped()):
        dense, coded = (_unwidened(operand.value) for operand in (one.a, one.b))
        is_plausible = dtype_of(dense) == "bfloat16" and dtype_of(one.result) == "float32"
        if is_plausible and (weights := _find(coded, one.b.rows, one.k)):
            whole = {one.result: one.result * 2.0**HEADROOM}
            outputs = tuple(substitute(output, whole) for output in one.outputs)
            return replace(one, a=Operand(dense, one.a.rows), b=weights, outputs=outputs)
    return matmul


def repacked_sources(name: str, operand: Operand, matmul: Matmul) -> tuple[Source, ...]:
    """The words and the scales, each as a matrix of its own columns."""
    assert operand.quantized is not None
    (k,), sources = matmul.k.iterators, []
    for kind, load, span in (
        ("codes", operand.quantized.codes, SLOTS),
        ("scales", operand.quantized.scales, REPACKED.block_size),
    ):
        by_column = replace(matmul, k=Axis((k,), (matmul.k.extent // span,)))
        value = tvm.sym.Analyzer().simplify(evaluate_at(load, {k: k * span}))
        source = Source.of(f"{name}_{kind}", value, operand.rows, by_column)
        sources.append(replace(source, k_per_column=span))
    return tuple(sources)


def _unwidened(value: Expr) -> Expr:
    is_widened = isinstance(value, tirx.Cast) and dtype_of(value.value) == "bfloat16"
    return value.value if is_widened and dtype_of(value) == "float32" else value


def _find(value: Expr, rows: Axis, k: Axis) -> Operand | None:
    loads = sorted(loads_in(value), key=dtype_of)
    if [dtype_of(load) for load in loads] != [WORD_DTYPE, "uint8"] or len(k.iterators) != 1:
        return None
    (words, scales), (index,), dtype = loads, k.iterators, dtype_of(value)
    outer = list(words.indices)[:-1]
    if not outer or len(words.indices) != len(scales.indices) or index in variables_in(outer):
        return None
    if dtype not in ("bfloat16", "float32") or not k.size or k.size % REPACKED.block_size:
        return None
    expected = repacked_at(words.source, scales.source, [*outer, index], dtype)
    if not _is_same_decode(value, expected, index, k.size):
        return None
    # Copies move whole blocks, so to them it does not matter which word holds an element.
    quantized = Quantized(REPACKED, words.source[(*outer, index // SLOTS)], scales)
    reduced = repacked_at(words.source, scales.source, [*outer, index], dtype, HEADROOM)
    return Operand(reduced, rows, quantized)


def _is_same_decode(found: Expr, expected: Expr, k: Any, depth: int) -> bool:
    """Whether both load the same word and scale, and agree on 65,536 mixtures of those and of k.

    Their spellings may differ, since Relax widens integers that it takes for indices.
    """
    analyzer = tvm.sym.Analyzer()
    analyzer.bind(k, tvm.ir.Range(*(tirx.const(x, dtype_of(k)) for x in (0, depth))))
    loads = zip(*(sorted(loads_in(x), key=dtype_of) for x in (found, expected)), strict=True)
    indices = [pair for a, b in loads for pair in zip(a.indices, b.indices, strict=True)]
    if not all(analyzer.can_prove_equal(a.astype("int64"), b.astype("int64")) for a, b in indices):
        return False
    mixed = (BYTE.astype("uint32") << u32(8) | SCALE.astype("uint32")) * u32(0x9E3779B1)
    word, position = (mixed ^ mixed >> u32(15)).astype(WORD_DTYPE), (mixed >> u32(9)) % u32(depth)

    def on_load(load: Expr) -> Expr:
        return word if dtype_of(load) == WORD_DTYPE else SCALE

    formulas = [
        substitute(
            tvm_ffi.structural_map(x, (tvm.ir.TensorLoad, on_load)),
            {k: position.astype(dtype_of(k))},
        )
        for x in (found, expected)
    ]
    if not variables_in(formulas) <= {BYTE, SCALE}:
        return False
    table = tabulate(formulas)
    return np.array_equal(table[..., 0], table[..., 1], equal_nan=True)
