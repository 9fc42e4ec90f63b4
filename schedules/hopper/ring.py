"""The mbarriers through which a producer and its consumers pass the pipeline's slots around."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...expressions.cuda_decode import ptx
from ...expressions.script import Buffer, Expr, scratch, store, unrolled, when
from ...intrinsics.hopper_ptx import expect_bytes, init_barrier

# The kinds of barrier. All from EMPTY on must release a slot before it is filled again.
FULL, EMPTY = 0, 1


def initialize(barriers: Buffer, arrivals: Sequence[int]) -> None:
    """By one thread. `barriers` is uint64[kinds, slots], and `arrivals` counts for each kind."""
    with unrolled("slot", int(barriers.shape[1])) as slot:
        for kind, count in enumerate(arrivals):
            init_barrier(tirx.address_of(barriers[kind, slot]), count)
    T.evaluate(T.ptx["fence.mbarrier_init.release.cluster"]())


class Ring:
    """One thread's way round the slots: a producer waits for EMPTY ones, a consumer for FULL."""

    def __init__(self, barriers: Buffer, awaited: int) -> None:
        self._barriers, self._awaited = barriers, awaited
        self._releases = range(EMPTY, int(barriers.shape[0]))
        state = scratch("ring", 3, "int32")
        self.slot, self._previous, self._parity = state[0], state[1], state[2]
        store(self.slot, 0)
        store(self._previous, 0)
        # A new barrier counts as past a phase of parity 1, so every slot starts out empty.
        store(self._parity, int(awaited == EMPTY))

    @property
    def full(self) -> Expr:
        """The address of the current slot's full barrier."""
        return tirx.address_of(self._barriers[FULL, self.slot])

    def wait(self) -> None:
        """Wait until the current slot is this thread's to use."""
        for kind in [FULL] if self._awaited == FULL else self._releases:
            address = tirx.address_of(self._barriers[kind, self.slot])
            T.evaluate(T.cuda.mbarrier_wait(address, self._parity))

    def advance(self) -> None:
        """Move on to the next slot."""
        wraps = self.slot == self._barriers.shape[1] - 1
        store(self._previous, self.slot)
        store(self._parity, self._parity ^ wraps.astype("int32"))
        store(self.slot, tirx.Select(wraps, 0, self.slot + 1))

    def expect(self, size: Expr) -> None:
        """As producer: the slot is full once this many bytes of TMA loads have landed."""
        expect_bytes(self.full, size)

    def expect_own_copies(self, are_asynchronous: bool) -> None:
        """As producer: the slot is also to wait for this thread's cp.async, or its stores."""
        arrive = "cp.async.mbarrier.arrive.noinc" if are_asynchronous else "mbarrier.arrive"
        T.evaluate(T.ptx[arrive + ".shared.b64"](self.full))

    def release_previous(self, lane: Expr, blocks: int, has_scales: bool) -> None:
        """As a warp of consumers: hand the last slot back to the producers of `blocks` blocks.

        racecheck takes scales for read only when each thread that read them has arrived itself.
        """
        for kind in self._releases:
            address = tirx.address_of(self._barriers[kind, self._previous])
            is_by_threads = has_scales and kind == self._releases[-1]
            if is_by_threads or blocks == 1:
                with when(is_by_threads or lane == 0):
                    T.evaluate(T.ptx["mbarrier.arrive.shared.b64"](address))
            else:
                with when(lane < blocks):
                    own = T.cuda.cvta_generic_to_shared(address)
                    remote = ptx("mapa.shared::cluster.u32", own, lane.astype("uint32"))
                    T.evaluate(T.ptx["mbarrier.arrive.shared::cluster.b64"](remote))
