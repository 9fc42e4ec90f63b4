"""Times a compiled function as a model would run it: back to back, on data that is not cached."""

from collections.abc import Callable, Sequence
from math import ceil, prod
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import tvm
import tvm_ffi

_COLD_BYTES = 200e6  # several times the largest last-level cache
_MOST_COPIES = 64
_REPEATS = 5
_SHORTEST_RUN_SECONDS = 1e-3


def argument_sets(arrays: Sequence[np.ndarray], device: Any) -> list[list[Any]]:
    """Enough copies of the arguments on a device that cycling through them defeats its caches."""
    return cold_copies([tvm.runtime.tensor(array, device) for array in arrays])


def cold_copies(arguments: Sequence[Any], share: float = 1) -> list[list[Any]]:
    """The same for arguments that are on the device already, and of which a `share` is read."""
    sizes = (prod(one.shape) * one.dtype.itemsize for one in _tensors_in(arguments))
    count = min(_MOST_COPIES, ceil(_COLD_BYTES / max(1, share * sum(sizes))))
    return [
        [
            one.copyto(one.device) if isinstance(one, tvm.runtime.Tensor) else one
            for one in arguments
        ]
        for _ in range(count)
    ]


def rerouted_copies(arguments: Sequence[Any], place: int) -> list[list[Any]]:
    """The same for a grouped matmul, whose counts are at `place`. The first set keeps them.

    A call reads only the experts that have rows, so sets share weights and take turns on experts.
    """
    counts, device = arguments[place].numpy(), arguments[place].device
    used_first, used = np.argsort(counts == 0, kind="stable"), max(1, int(np.sum(counts > 0)))
    turns = min(_MOST_COPIES, len(counts) // used)
    rolled = (np.roll(counts[used_first], turn * used) for turn in range(turns))
    routings = [tvm.runtime.tensor(one[np.argsort(used_first)], device) for one in rolled]
    copies = cold_copies(arguments, turns * used / len(counts))[: _MOST_COPIES // turns]
    return [[*copy[:place], one, *copy[place + 1 :]] for copy in copies for one in routings]


def _tensors_in(arguments: Sequence[Any]) -> list[Any]:
    return [one for one in arguments if isinstance(one, tvm.runtime.Tensor)]


def seconds_per_call(function: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> float:
    """The median time of one call. On CUDA, graph replays keep the host's overhead out of it."""
    device = _tensors_in(sets[0])[0].device

    def call_each() -> None:
        for arguments in sets:
            function(*arguments)

    call_each()  # loads the kernel
    device.sync()
    if device.dlpack_device_type() == tvm_ffi.DLDeviceType.kDLCUDA:
        return _time_cuda_graph(call_each, device) / len(sets)

    def timed(repeats: int) -> float:
        start = perf_counter()
        for _ in range(repeats):
            call_each()
        device.sync()
        return perf_counter() - start

    return _median_seconds(timed) / len(sets)


def _median_seconds(timed: Callable[[int], float]) -> float:
    repeats = ceil(_SHORTEST_RUN_SECONDS / timed(1))
    return median(timed(repeats) for _ in range(_REPEATS)) / repeats


def _time_cuda_graph(launch: Callable[[], None], device: Any) -> float:
    from cuda.bindings import driver  # exists on Linux only

    def checked(outcome: tuple[Any, ...]) -> Any:
        if outcome[0] != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"CUDA reported {outcome[0].name} while timing")
        return outcome[-1]

    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(driver.cuStreamBeginCapture(stream, mode))
    with tvm_ffi.use_raw_stream(device, int(stream)):
        launch()
    graph = checked(driver.cuStreamEndCapture(stream))
    replay = checked(driver.cuGraphInstantiate(graph, 0))
    start, stop = (checked(driver.cuEventCreate(0)) for _ in range(2))

    def timed(repeats: int) -> float:
        checked(driver.cuGraphLaunch(replay, stream))  # the host gets ahead of the GPU
        checked(driver.cuEventRecord(start, stream))
        for _ in range(repeats):
            checked(driver.cuGraphLaunch(replay, stream))
        checked(driver.cuEventRecord(stop, stream))
        checked(driver.cuEventSynchronize(stop))
        return float(checked(driver.cuEventElapsedTime(start, stop))) / 1e3

    seconds = _median_seconds(timed)
    driver.cuEventDestroy(start), driver.cuEventDestroy(stop)
    driver.cuGraphExecDestroy(replay), driver.cuGraphDestroy(graph), driver.cuStreamDestroy(stream)
    return seconds
