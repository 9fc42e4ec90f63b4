"""Names tvm-numerics' pipelines at `import tvm`; the package itself loads on first use."""

from typing import Any


def register() -> None:
    """Make `tir_pipeline="numerics"` and `relax_pipeline="numerics"` known to TVM."""
    from tvm import relax, tirx

    tirx.register_tir_pipeline("numerics", _tir_pipeline)
    # `register_pipeline` refuses a second call, and importing the package makes one.
    relax.pipeline.PIPELINE_MAP["numerics"] = _relax_pipeline


def _tir_pipeline() -> Any:
    from tvm_numerics.pipeline import tir_pipeline

    return tir_pipeline()


def _relax_pipeline() -> Any:
    from tvm_numerics.relax.pipeline import relax_pipeline

    return relax_pipeline()
