"""Looks into Relax functions, and rewrites their calls."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from tvm import relax

from ..expressions.script import op_name


def bound_value(builder: Any, value: Any) -> Any:
    """The expression that a variable stands for; a parameter or anything else as it is."""
    bound = builder.lookup_binding(value) if isinstance(value, relax.Var) else None
    return value if bound is None else bound_value(builder, bound)


def producer(builder: Any, value: Any, *op_names: str) -> Any:
    """The call that made a value, if it is of one of the named operators."""
    bound = bound_value(builder, value)
    return bound if op_name(bound) in op_names else None


def without_transposes(builder: Any, value: Any) -> tuple[Any, list[int]]:
    """The tensor behind a chain of `permute_dims`, and its axis for each axis of `value`."""
    order = list(range(value.ty.ndim))
    while (call := producer(builder, value, "relax.permute_dims")) is not None:
        axes = range(len(order))[::-1] if call.attrs.axes is None else call.attrs.axes
        value, order = call.args[0], [int(axes[axis]) % len(order) for axis in order]
    return value, order


def shape_of(value: Any) -> list[Any] | None:
    """A tensor's extents, if it is one and they are known."""
    shape = value.ty.shape if isinstance(value.ty, relax.TensorType) else None
    return list(shape.values) if isinstance(shape, relax.ShapeExpr) else None


def count_readers(func: Any) -> Counter[Any]:
    """How many bindings read each variable. The function's result counts as one."""
    values = [*relax.analysis.get_var2val(func).values(), func.body.body]
    return Counter(var for value in values for var in relax.analysis.free_vars(value))


def rewrite_calls(mod: Any, rewriter: Callable[[Any], Callable[[Any, Any], Any]]) -> Any:
    """`mod` with each call replaced by `rewriter(function)(builder, call)`, unless that is None."""

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):
        def visit_call_(self, call: Any) -> Any:
            call = self.visit_expr_post_order(call)
            replacement = rewrite(self.builder_, call)
            return call if replacement is None else replacement

    mutator = Rewriter(mod)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            rewrite = rewriter(func)
            rewritten = relax.analysis.remove_all_unused(mutator.visit_expr(func))
            mutator.builder_.update_func(name, rewritten)
    return mutator.builder_.get()
