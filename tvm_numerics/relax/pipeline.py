"""`relax_pipeline="numerics"`: a model as fused PrimFuncs, and the VM code that calls them."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import transform
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ..descriptions.arguments import require_type
from ..intrinsics.fragments import PIPELINE_GUARD
from ..schedules.problem import ALLOW_TF32
from ..targets import as_target
from .activations import with_vector_math
from .attention import split_attention
from .matmuls import legalize_operators
from .powers import expand_powers
from .reshapes import unflatten_matmuls

_GUARD = "numerics_pipeline_guard"


def lower_to_functions(mod: Any, target: Any) -> Any:
    """The module with its operators legalized and fused, and nothing scheduled yet.

    Its PrimFuncs are those that the pipeline compiles, so `tn.explain` and `tn.tune` apply to them.
    """
    require_type("mod", mod, tvm.IRModule, "an IRModule")
    target = as_target(target)
    passes = [
        *relax.pipeline.library_dispatch_passes(target),
        transform.ConvertToDataflow(),
        transform.CanonicalizeBindings(),
        *map(_module_pass, (unflatten_matmuls, split_attention, expand_powers)),
        legalize_operators(),
        transform.AnnotateTIROpPattern(),
        transform.FoldConstant(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
    ]
    with target:
        lowered = tvm.transform.Sequential(passes)(mod)
    for name, func in lowered.functions_items():
        if isinstance(func, tirx.PrimFunc):
            if target.kind.name == "llvm" and name.name_hint not in mod:  # not a user's own
                func = with_vector_math(func)
            lowered[name] = func.with_attr(ALLOW_TF32, True) if mod.attrs.get(ALLOW_TF32) else func
    return lowered


def relax_pipeline() -> Any:
    """The pass that `tvm.compile` runs on a Relax module, with the target in scope."""

    @tvm.transform.module_pass(opt_level=0, name="numerics")
    def numerics(mod: Any, _context: Any) -> Any:
        target = tvm.target.Target.current(allow_none=True)
        if target is None:
            raise ValueError('relax_pipeline="numerics" needs a target')
        passes = [
            *relax.backend.gpu_generic.dataflow_lower_passes(target),
            *relax.pipeline.finalize_passes(target),
        ]
        mod = tvm.transform.Sequential(passes)(lower_to_functions(mod, target))
        mod[_GUARD] = _guard()
        return mod

    return numerics


def _guard() -> Any:
    """An empty function at which other TIR pipelines stop: they would schedule no matmul."""
    with IRBuilder() as builder, T.prim_func(s_tir=True), T.sblock("root"):
        T.sblock_attr({PIPELINE_GUARD: []})
        T.evaluate(0)
    return builder.get().with_attr({"global_symbol": _GUARD, "tirx.is_scheduled": True})


def _module_pass(rewrite: Callable[[Any], Any]) -> Any:
    return tvm.transform.module_pass(
        lambda mod, _context: rewrite(mod), opt_level=0, name=rewrite.__name__
    )
