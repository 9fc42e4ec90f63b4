"""Worker processes, in which a crash or a hang costs one call."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue
from threading import Lock
from typing import Any

from tvm.support.popen_pool import PopenWorker, kill_child_processes


class Workers:
    """Processes that threads take turns on. Each starts when first needed, and is then kept."""

    def __init__(self, count: int, *, fragile: bool = False) -> None:
        """A `fragile` worker is replaced after an error, as one must be after a GPU fault."""
        self.count, self._fragile = count, fragile
        self._idle: LifoQueue[PopenWorker] = LifoQueue()
        self._all = [PopenWorker() for _ in range(count)]
        for worker in self._all:
            self._idle.put(worker)
        self._busy: set[int] = set()
        self._pausing = Lock()
        self._is_closed = False

    def call(self, timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` in the next free worker. Its start does not count as time."""
        worker, pid = self._idle.get(), 0
        try:
            self._require_open()
            worker.send(_process_id)
            self._busy.add(pid := worker.recv())
            self._require_open()
            worker.send(function, arguments, None, timeout)
            return worker.recv()
        except Exception as error:
            if self._fragile:
                worker.kill()
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"it took more than {timeout:.0f} seconds") from None
            raise
        finally:
            self._busy.discard(pid)
            self._idle.put(worker)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait until no worker is busy, and keep it so."""
        with self._pausing:
            held = [self._idle.get() for _ in range(self.count)]
            try:
                yield
            finally:
                for worker in reversed(held):
                    self._idle.put(worker)

    def close(self) -> None:
        """End the processes. Calls that are under way, and any later ones, raise."""
        self._is_closed = True
        for pid in self._busy.copy():  # PopenWorker.kill would wait for the answer
            kill_child_processes(pid)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with self.paused():
            for worker in self._all:
                worker.kill()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ChildProcessError("tuning has ended")


def _process_id() -> int:
    """Unpickling this imports the package, so the worker is ready once it answers."""
    return os.getpid()
