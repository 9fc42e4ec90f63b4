"""Barriers and waits, each one PTX instruction or two."""

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.script import Expr, u32

# Function attributes under which a kernel may start early; the flag is so spelled in TVM.
DEPENDENT_LAUNCH: dict[str, Any] = {
    "tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]
}

# A releasing barrier would flush writes to global memory too, which takes most of a microsecond.
# TVM's PTX table lacks this fence.
_RELEASE_SHARED = """
__forceinline__ __device__ void tn_release_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
"""


def sync_block() -> None:
    """Wait for the block's threads, and see their writes to shared memory."""
    T.evaluate(T.tvm_storage_sync("shared"))


def sync_some(barrier: Expr, threads: int) -> None:
    """As `sync_block`, among so many threads. Barrier 0 is the whole block's."""
    T.evaluate(T.ptx["bar.sync"](tirx.convert(barrier).astype("uint32"), u32(threads)))


def sync_cluster() -> None:
    """Wait for the cluster's threads, and see their writes to shared memory."""
    T.evaluate(T.cuda.func_call("tn_release_shared", source_code=_RELEASE_SHARED))
    T.evaluate(T.ptx["barrier.cluster.arrive.relaxed.aligned"]())
    T.evaluate(T.ptx["barrier.cluster.wait.acquire.aligned"]())


def commit_copies() -> None:
    """Close the group of this thread's asynchronous copies."""
    T.evaluate(T.ptx["cp.async.commit_group"]())


def await_copies(pending: int) -> None:
    """Wait until all but the latest `pending` groups of every thread's copies have landed."""
    T.evaluate(T.ptx["cp.async.wait_group"](pending))
    sync_block()


def await_previous_kernel() -> None:
    """Under dependent launch, nothing may read or write global memory before this.

    The next kernel may start from here on; it in turn waits for this one to finish. Releasing it
    any earlier piles several kernels' blocks on the same multiprocessors.
    """
    T.evaluate(T.ptx["griddepcontrol.wait"]())
    T.evaluate(T.ptx["griddepcontrol.launch_dependents"]())
