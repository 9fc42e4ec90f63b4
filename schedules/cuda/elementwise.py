"""An elementwise function at the speed of a copy: each thread takes a run of the last axis.

Neighbours in a run also share their Philox calls, and round stochastically in pairs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cuda_chips import CudaChip
from ...expressions.script import (
    Expr,
    dtype_of,
    item_bytes,
    loads_in,
    named,
    nodes_in,
    scratch,
    store,
    variables_in,
    when,
    with_emitted_body,
)
from ...intrinsics.intrinsic import tensorize_placed
from ...intrinsics.transfers import copy_words
from ...passes.alignment import ANY_ALIGNMENT, is_aligned
from ...passes.lowering import SELF_CONTAINED
from ..analysis import analyze_elementwise
from ..problem import Declined, Matmul, evaluate_at, target_of
from ..tiles import ceil_div
from .results import evaluate_run
from .synchronization import DEPENDENT_LAUNCH, await_previous_kernel

_THREADS = 256
_RUN = 8
_DTYPES = "float16", "bfloat16", "float32"


def elementwise_kernel(func: Any, chip: CudaChip) -> Any | None:
    """The kernel that replaces `func`, if that is one elementwise output of floats in long runs."""
    try:
        runs = _Runs(analyze_elementwise(func), chip)
    except Declined:
        return None
    if not runs.applies:
        return None

    def emit() -> None:
        with T.If(tirx.all(*(is_aligned(access.source) for access in runs.vectors))):
            with T.Then():
                runs.emit(_RUN)
            with T.Else():
                runs.emit(1)

    attributes = {SELF_CONTAINED: True, ANY_ALIGNMENT: True, "tirx.is_scheduled": True}
    attributes |= DEPENDENT_LAUNCH if chip.has_dependent_launch else {}
    return tensorize_placed(with_emitted_body(func, emit).with_attr(attributes))


@dataclass(frozen=True)
class _Runs:
    problem: Matmul  # with no K: `a.rows` are the outer axes, and `b.rows` is the last
    chip: CudaChip

    @cached_property
    def output(self) -> Any:
        return self.problem.outputs[0]

    @cached_property
    def vectors(self) -> list[Expr]:
        """The output's element, then the loads that a run makes as vectors."""
        bound = {let.var for let in nodes_in(self.output, tirx.Let)}
        return [
            access
            for access in (target_of(self.output), *loads_in(self.output.value))
            if dtype_of(access) in _DTYPES
            and not variables_in(access) & bound
            and self.problem.vector_width(access, self.problem.b.rows, _RUN) == _RUN
        ]

    @property
    def applies(self) -> bool:
        """Loads are moved ahead, so none may be conditional; and threads must be independent."""
        for call in nodes_in(self.output, tvm.ir.Call):
            if not isinstance(call.op, tvm.ir.Op) or call.op.name.endswith("if_then_else"):
                return False
            if int(call.op.get_attr("TCallEffectKind")) > tirx.CallEffectKind.Pure.value:
                return False
        types = map(dtype_of, nodes_in(self.output, (tirx.Cast, tvm.ir.TensorLoad)))
        is_plain = all(tvm.DataType(t).bits >= 8 and "float8" not in t for t in types)
        return (
            is_plain and bool(self.vectors) and self.vectors[0].source.same_as(self.output.buffer)
        )

    def emit(self, width: int) -> None:
        rows, columns = self.problem.a.rows, self.problem.b.rows
        per_row = columns.extent // width
        count = rows.extent * per_row
        with (
            when(count > 0),
            T.thread_binding(0, ceil_div(count, _THREADS), "blockIdx.x") as block,
            T.thread_binding(0, _THREADS, "threadIdx.x") as thread,
        ):
            if self.chip.has_dependent_launch:
                await_previous_kernel()
            number = named("block", block).astype("int64") * _THREADS + named("thread", thread)

            def at(expr: Expr, i: Expr) -> Expr:
                column = number % per_row * width + i
                return evaluate_at(expr, rows.at(number // per_row), columns.at(column))

            with when(number < count):
                if width == 1:
                    store(at(target_of(self.output), 0), at(self.output.value, 0))
                else:
                    self._run(at)

    def _run(self, at: Any) -> None:
        target, *loads = self.vectors
        held = [scratch("inputs", _RUN, dtype_of(load)) for load in loads]
        for registers, load in zip(held, loads, strict=True):
            copy_words(registers[0], at(load, 0), _words(load))

        def value_at(i: Expr) -> Expr:
            def on_load(node: Expr) -> Expr:
                for registers, load in zip(held, loads, strict=True):
                    if tvm_ffi.structural_equal(node, load):
                        return registers[i]
                return node

            return at(tvm_ffi.structural_map(self.output.value, (tvm.ir.TensorLoad, on_load)), i)

        values = evaluate_run(_RUN, value_at, self.chip.has_cvt_rs)
        copy_words(at(target, 0), values[0], _words(target))


def _words(access: Expr) -> int:
    return _RUN * item_bytes(dtype_of(access)) // 4
