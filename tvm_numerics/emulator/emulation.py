"""tn.emulate: a compiled GPU function that is called with numpy arrays."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tvm

from ..descriptions.arguments import require_one_of
from ..llvm_worker import without_rocm
from .arguments import Arguments
from .backend import Backend
from .cuda import CudaBackend
from .device import Device
from .errors import quoting
from .host import compile_program
from .metal import MetalBackend
from .rocm import RocmBackend
from .toolchain import build_executable

_BACKENDS: dict[str, Callable[[Any], Backend]] = {
    "cuda": CudaBackend,
    "metal": MetalBackend,
    "rocm": RocmBackend,
}


class Emulation:
    """A compiled function whose kernels run on the CPU. `emulate` makes one."""

    def __init__(self, func: Any, target: Any, tir_pipeline: str, timeout: float | None) -> None:
        require_one_of("target.kind", str(target.kind.name), _BACKENDS)
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout={timeout!r} must be a positive number of seconds, or None")
        self._backend = _BACKENDS[target.kind.name](target)
        self._device_type = target.get_target_device_type()
        self._timeout = timeout
        with without_rocm() if target.kind.name == "rocm" else nullcontext():
            self._program = compile_program(func, target, tir_pipeline)
        directory = tempfile.mkdtemp(prefix="tvm-numerics-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        with quoting(self.source):
            self._translation = self._backend.translate(self.source, self._program.kernels)
            self._executable = build_executable(self._translation, Path(directory))

    @property
    def source(self) -> str:
        """The source that TVM emitted, whose line numbers the reports give."""
        return self._program.source

    def __call__(self, *values: Any) -> None:
        """Run the function on numpy arrays and numbers. If it fails, no array is changed."""
        flush = self._translation.flush_subnormals
        device = Device(self._program, self._backend, self._executable, flush, self._timeout)
        arguments = Arguments(self._program.parameters, values, device.memory, self._device_type)
        with quoting(self.source):
            self._program.run(device, arguments.values)
        arguments.copy_back()


def emulate(
    func: Any, target: Any, tir_pipeline: str = "numerics", *, timeout: float | None = 300
) -> Emulation:
    """Compile a PrimFunc or an IRModule as tvm.compile would, to run its kernels on the CPU.

    Calling the result writes the outputs in place. It raises EmulationError for an access that is
    out of bounds or misaligned, a race in shared memory, a barrier that some threads miss, and a
    launch that takes over `timeout` seconds. It needs a C++ compiler, for Metal clang, but no GPU,
    CUDA toolkit or ROCm.
    """
    return Emulation(func, tvm.target.Target(target), tir_pipeline, timeout)
