"""`relax_pipeline="numerics"`: a model as fused PrimFuncs, and the VM code that calls them."""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import transform

from ..schedules.problem import ALLOW_TF32
from ..targets import as_target
from .matmuls import legalize_operators


def lower_to_functions(mod: Any, target: Any) -> Any:
    """The module with its operators legalized and fused, and nothing scheduled yet.

    Its PrimFuncs are those that the pipeline compiles, so `tn.explain` and `tn.tune` apply to them.
    """
    if not isinstance(mod, tvm.IRModule):
        raise TypeError(f"mod must be an IRModule, not {type(mod).__name__}")
    target = as_target(target)
    passes = [
        *relax.pipeline.library_dispatch_passes(target),
        transform.ConvertToDataflow(),
        transform.CanonicalizeBindings(),
        legalize_operators(),
        transform.AnnotateTIROpPattern(),
        transform.FoldConstant(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
    ]
    with target:
        lowered = tvm.transform.Sequential(passes)(mod)
    if mod.get_attr(ALLOW_TF32):
        for name, func in lowered.functions_items():
            if isinstance(func, tirx.PrimFunc):
                lowered[name] = func.with_attr(ALLOW_TF32, True)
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
        return tvm.transform.Sequential(passes)(lower_to_functions(mod, target))

    return numerics
