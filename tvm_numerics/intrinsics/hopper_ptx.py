"""Hopper's fences, barriers and stmatrix, as both the rules and the groups emit them."""

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..expressions.script import Buffer, Expr, u32


def fence_registers() -> None:
    """Order a thread's use of its fragments before the wgmma that follow."""
    T.evaluate(T.ptx["wgmma.fence.sync.aligned"]())


def commit_products() -> None:
    """Close a group of wgmma."""
    T.evaluate(T.ptx["wgmma.commit_group.sync.aligned"]())


def commit_and_await(pending: int) -> None:
    """`commit_products`, then `await_products`."""
    commit_products()
    await_products(pending)


def await_products(pending: int) -> None:
    """Wait until all but the latest `pending` groups are done."""
    T.evaluate(T.ptx["wgmma.wait_group.sync.aligned"](pending))


def fence_async_proxy() -> Expr:
    """The call that shows a thread's writes to shared memory to TMA and wgmma."""
    return T.ptx["fence.proxy.async.shared::cta"]()


def init_barrier(address: Expr, arrivals: int) -> None:
    """Set up an mbarrier whose phases each take so many arrivals."""
    T.evaluate(T.ptx["mbarrier.init.shared.b64"](address, u32(arrivals)))


def expect_bytes(address: Expr, size: Expr) -> None:
    """Arrive at an mbarrier, and have its phase also wait for so many bytes of TMA loads."""
    T.evaluate(
        T.ptx["mbarrier.arrive.expect_tx.shared.b64"](address, tirx.convert(size).astype("uint32"))
    )


def store_matrices(row: Expr, words: Buffer, transposed: bool = False) -> None:
    """Store four 8 x 8 matrices of 16-bit values. `row` starts the row that this lane names."""
    instruction = T.ptx[f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"]
    T.evaluate(instruction(tirx.address_of(row), *(words[n] for n in range(4))))
