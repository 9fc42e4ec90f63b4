"""Recognises a grouped matmul: one whose weights are picked by `experts_of_rows`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from ..expressions.experts import EXPERTS, experts_of_rows
from ..expressions.script import Buffer, Expr, loads_in, nodes_in, variables_in
from ..passes.accesses import with_root
from .analysis import analyze, as_operands
from .problem import Axis, Declined, Matmul


@dataclass(frozen=True, eq=False)
class GroupedMatmul(Matmul):
    """The batch is the experts. Each takes only its own rows of the operand that has no batch."""

    counts: Buffer
    expert: Any

    @property
    def tokens(self) -> Axis:
        """The rows that are grouped."""
        return self.b.rows if self.expert in variables_in(self.a.value) else self.a.rows


def find_matmul(func: Any) -> Matmul:
    """The matmul that `func` computes, grouped or not. Raises Declined if it is none."""
    if not finds_experts(func.body):
        return analyze(func)
    root = func.body.block
    nests = tirx.stmt_list(root.body)
    counts, expert = _routing([nest for nest in nests if finds_experts(nest)], func)
    rest = with_root(func, body=tirx.stmt_seq(*(x for x in nests if not finds_experts(x))))
    # To the plain analysis the rows are a batch, since both factors depend on them.
    plain = analyze(rest)
    index = tirx.Var("expert", expert.dtype)
    tokens, weights = sorted((plain.a, plain.b), key=lambda x: expert in variables_in(x.value))
    if len(plain.batch.iterators) > 1 or tokens.rows.iterators:
        raise Declined("a grouped matmul has one axis of rows, and no batch")
    own = expert[plain.batch.iterators or expert.shape[0] - 1]  # a single row has no iterator
    rows = plain.batch if plain.batch.iterators else Axis((tirx.Var("row", expert.dtype),), (1,))

    def on_load(load: Expr) -> Expr:
        return index if tvm_ffi.structural_equal(load, own) else load

    picked, *outputs = (
        tvm_ffi.structural_map(node, (tvm.ir.TensorLoad, on_load))
        for node in (weights.value, *plain.outputs)
    )
    used = variables_in([tokens.value, picked, *outputs])
    if used & set(root.alloc_buffers) or rows.iterators[0] in variables_in(picked):
        raise Declined("a row's weights or results depend on more than its own expert")
    a, b = as_operands((tokens.value, rows), (picked, weights.rows), plain.k)
    if index not in variables_in(b.value):
        raise Declined("of a grouped matmul, only the experts' weights may be in an MX format")
    experts = Axis((index,), (int(counts.shape[0]),))
    return GroupedMatmul(func, experts, plain.k, a, b, plain.result, tuple(outputs), counts, index)


def finds_experts(stmt: Any) -> bool:
    """Whether a statement holds a block of `experts_of_rows`."""
    return any(EXPERTS in block.annotations for block in nodes_in(stmt, s_tir.SBlock))


def _routing(nests: list[Any], func: Any) -> tuple[Buffer, Buffer]:
    """The counts, and the temporary with each row's expert."""
    stores = [nodes_in(nest, tirx.BufferStore)[-1] for nest in nests]
    inputs = {load.source for load in loads_in(stores[0])} - {stores[0].buffer}
    if len(nests) == 2 and len(inputs) == 1 and not {x.buffer for x in stores} & set(func.params):
        (counts,), expert = inputs, stores[1].buffer
        given = te.placeholder(counts.shape, counts.dtype)
        made = te.create_prim_func([given, experts_of_rows(given, expert.shape[0])]).body.block.body
        is_input = counts not in {store.buffer for store in nodes_in(func.body, tirx.BufferStore)}
        is_same = tvm_ffi.structural_equal(nests, list(tirx.stmt_list(made)), map_free_vars=True)
        if is_same and is_input and isinstance(counts.shape[0], tirx.IntImm):
            return counts, expert
    raise Declined("its experts do not come from one `experts_of_rows` of an input of fixed shape")
