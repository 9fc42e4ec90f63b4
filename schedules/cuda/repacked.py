"""Recognises repacked MXFP4. To the rules of other targets it is an ordinary expression."""

from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from ...descriptions.repacking import REPACKED, SLOTS, WORD_DTYPE
from ...expressions.repacked import element_at
from ...expressions.script import Expr, dtype_of, loads_in, variables_in
from ..problem import Axis, Matmul, Operand, Quantized, evaluate_at
from ..sources import Source


def with_repacked_weights(matmul: Matmul) -> Matmul:
    """`matmul` with `b` marked as quantized, if it is bfloat16 times such weights."""
    for one in (matmul, matmul.swapped()):
        dense, coded = (_unwidened(operand.value) for operand in (one.a, one.b))
        if dtype_of(dense) == "bfloat16" and (quantized := _find(coded, one.k)):
            return replace(
                one, a=Operand(dense, one.a.rows), b=Operand(coded, one.b.rows, quantized)
            )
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


def _find(value: Expr, k: Axis) -> Quantized | None:
    loads = sorted(loads_in(value), key=dtype_of)
    if [dtype_of(load) for load in loads] != [WORD_DTYPE, "uint8"] or len(k.iterators) != 1:
        return None
    (words, scales), (index,), dtype = loads, k.iterators, dtype_of(value)
    outer = list(words.indices)[:-1]
    if not outer or len(words.indices) != len(scales.indices) or index in variables_in(outer):
        return None
    if dtype not in ("bfloat16", "float32") or not k.size or k.size % REPACKED.block_size:
        return None
    analyzer = tvm.sym.Analyzer()
    analyzer.bind(index, tvm.ir.Range(*(tirx.const(x, dtype_of(index)) for x in (0, k.size))))
    expected = element_at(words.source, scales.source, [*outer, index], dtype)
    if not tvm_ffi.structural_equal(analyzer.simplify(value), analyzer.simplify(expected)):
        return None
    # Copies move whole blocks, so to them it does not matter which word holds an element.
    return Quantized(REPACKED, words.source[(*outer, index // SLOTS)], scales)
