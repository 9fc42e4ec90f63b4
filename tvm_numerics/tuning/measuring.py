"""Builds candidates, and times them here or on the devices behind an RPC tracker."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from math import inf
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import numpy as np
import tvm
from tvm.s_tir.meta_schedule.runner import RPCConfig

from ..descriptions.arguments import require_type
from .reference import Expected, checked_values, expected_outputs
from .samples import Sample, arguments_on
from .space import Space
from .timing import cold_copies, rerouted_copies, seconds_per_call
from .workers import Workers

TIMEOUT_SECONDS = 120
_MOST_WORKERS = 16
_REMOTE_REPEATS = 15
_FLUSHED_BYTES = 64 << 20  # copied on a remote device before each timed call, to empty its caches
_CRASH_GUARD = Path(__file__).with_name("crash_guard.cc")
Offsets = Sequence[np.ndarray] | None


class DevicesLost(ConnectionError):
    """The tracker or its last server has gone, which is no candidate's failure."""


class Bench:
    """The worker processes of a tuning run. Threads may call it side by side."""

    def __init__(self, target: Any, rpc: Any = None, workers: int | None = None) -> None:
        if rpc is not None:
            require_type("rpc", rpc, RPCConfig, "MetaSchedule's RPCConfig")
        device = tvm.device_from_target(target)
        if rpc is None and not device.exist:
            raise ValueError(
                f"target is {target.kind.name}, and there is no such device here to time on; "
                "pass rpc="
            )
        self.target, self._rpc, self._device_type = target, rpc, str(device.type)
        self.builders = Workers(workers or min(_MOST_WORKERS, os.cpu_count() or 1))
        servers = 1 if rpc is None else rpc.count_num_servers(allow_missing=False)
        self.runners = Workers(servers, fragile=rpc is None)
        self.shares_cores = rpc is None and self._device_type == "cpu"

    def warm_up(self, threads: Executor, builders: int) -> None:
        """Start the device's worker and so many more builders, before there is work for them."""
        for workers in (self.runners, *[self.builders] * builders):
            threads.submit(workers.call, TIMEOUT_SECONDS, int)

    def computing(self) -> AbstractContextManager[None]:
        """For work in this process, during which a CPU must not be timed."""
        return self.runners.paused() if self.shares_cores else nullcontext()

    def close(self) -> None:
        """End the workers."""
        self.runners.close()
        self.builders.close()

    def build(self, mod: Any, folder: str) -> str:
        """Compile a module into a folder, and return the file's path."""
        path, addons = str(Path(folder, "candidate.so")), []
        if self._rpc is not None:  # a remote machine links the archive itself
            path, addons = str(Path(folder, "candidate.tar")), [str(_CRASH_GUARD)]
        self.builders.call(TIMEOUT_SECONDS, _build, mod, self.target, path, addons)
        return path

    def expect(self, space: Space, untuned: Any) -> Expected:
        """The CPU's outputs; if it cannot run the function, those of the `untuned` module."""
        try:
            return self.builders.call(TIMEOUT_SECONDS, expected_outputs, space.func, space.rows)
        except Exception:  # such as for an epilogue that calls CUDA's own functions
            with TemporaryDirectory(prefix="tvm-numerics-") as folder:
                path = self.build(untuned, folder)
                return Expected.near(self.measure(path, space.samples, None, inf)[1])

    def checked_seconds(self, path: str, space: Space, expected: Expected, best: float) -> float:
        """A build's time. Raises if it crashes, hangs or gives a wrong result."""
        seconds, values = self.measure(path, space.samples, expected, best)
        if fault := expected.fault(values):
            raise ValueError(fault)
        return seconds

    def measure(
        self, path: str, samples: tuple[Sample, ...], expected: Expected | None, best: float
    ) -> tuple[float, np.ndarray]:
        """A build's time and its values at the expected offsets. `best` is the time to beat."""
        job = path, self._device_type, samples, expected and expected.offsets
        if self._rpc is not None:  # the server ends a session that hangs
            timeout = TIMEOUT_SECONDS + self._rpc.session_timeout_sec
            return self.runners.call(timeout, _measure_remotely, self._rpc, *job)
        with self.builders.paused() if self.shares_cores else nullcontext():
            return self.runners.call(_patience(best), _measure, *job, best)


@contextmanager
def turn_on(device_type: str) -> Iterator[None]:
    """Tuning runs that share a machine build side by side, but must take turns on the device."""
    with (Path(gettempdir()) / f"tvm-numerics-{os.getuid()}-{device_type}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _patience(best: float) -> float:
    """After how long a candidate counts as hanging. Timing takes up to some thousand calls."""
    return min(TIMEOUT_SECONDS, 15 + 5000 * best)


def _build(mod: Any, target: Any, path: str, addons: list[str]) -> None:
    tvm.tirx.build(mod, target, "numerics").export_library(path, addons=addons)


@lru_cache(maxsize=3)  # trials of a few problems are under way at a time
def _arguments(device_type: str, samples: tuple[Sample, ...]) -> tuple[list[Any], list[list[Any]]]:
    originals = arguments_on(tvm.device(device_type), samples)
    if "counts" in (kinds := [sample.kind for sample in samples]):
        return originals, rerouted_copies(originals, kinds.index("counts"))
    return originals, cold_copies(originals)


def _measure(
    path: str,
    device_type: str,
    samples: tuple[Sample, ...],
    offsets: Offsets = None,
    best: float = inf,
) -> tuple[float, np.ndarray]:
    with turn_on(device_type):
        originals, sets = _arguments(device_type, samples)
        function = tvm.runtime.load_module(path)["main"]
        seconds = seconds_per_call(function, sets)
        if seconds < best:  # the fastest record wins, so it must not owe that to luck
            seconds = median([seconds, *(seconds_per_call(function, sets) for _ in range(2))])
        for original, copy, sample in zip(originals, sets[0], samples, strict=True):
            if sample.is_written:
                original.copyto(copy)
        function(*sets[0])
        return seconds, checked_values(sets[0], samples, offsets)


def _measure_remotely(
    rpc: Any, path: str, device_type: str, samples: tuple[Sample, ...], offsets: Offsets
) -> tuple[float, np.ndarray]:
    try:
        rpc.count_num_servers(allow_missing=False)
    except ValueError as error:
        raise DevicesLost(str(error)) from None
    try:
        return _in_session(rpc.connect_server(), path, device_type, samples, offsets)
    except Exception as error:  # its traceback would keep the session, and so the server, taken
        message = f"{type(error).__name__}: {error}"
    raise RuntimeError(message)


def _in_session(
    session: Any, path: str, device_type: str, samples: tuple[Sample, ...], offsets: Offsets
) -> tuple[float, np.ndarray]:
    session.upload(path)
    module, device = session.load_module(Path(path).name), session.device(device_type)
    arguments = arguments_on(device, samples)
    module["main"](*arguments)
    values = checked_values(arguments, samples, offsets)
    timer = module.time_evaluator(
        "main", device, 1, _REMOTE_REPEATS, cache_flush_bytes=_FLUSHED_BYTES
    )
    return float(timer(*arguments).median), values
