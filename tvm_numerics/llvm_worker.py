"""Runs LLVM's back ends in a child process.

LLVM ends its process when it meets an instruction that the chip lacks, too much shared memory, or
a function with no library to call. The child starts on first use, and stays for later kernels.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.support.popen_pool import PopenWorker
from tvm.tirx.build import codegen_build

_STAND_INS: dict[str, Callable[..., Any]] = {
    "tvm_callback_rocm_bitcode_path": list,
    "tvm_callback_rocm_link": lambda code: code,
}
_standing_in = threading.RLock()


def try_amdgpu(mod: Any, target: Any) -> None:
    """Raise ValueError with LLVM's reason if it cannot compile these finalised kernels."""
    arguments = tvm.ir.save_json(mod), str(target)
    _worker(os.getpid()).call(f"mcpu {target.attrs['mcpu']}", _build_for_amdgpu, *arguments)


def host_object(ir: str) -> bytes:
    """An object file for this machine, from IR that names no target."""
    return bytes(_worker(os.getpid()).call("this CPU", _build_for_host, ir))


@contextmanager
def without_rocm() -> Iterator[None]:
    """Let this thread compile for ROCm with no device library or linker. No GPU loads that."""
    own = threading.get_ident()

    def switch(stand_in: Any, real: Any) -> Any:
        return lambda *values: (stand_in if threading.get_ident() == own else real)(*values)

    with _standing_in, ExitStack() as restore:
        for name, stand_in in _STAND_INS.items():
            real = tvm_ffi.get_global_func(name)
            restore.callback(tvm_ffi.register_global_func, name, real, override=True)
            tvm_ffi.register_global_func(name, switch(stand_in, real), override=True)
        yield


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._process = PopenWorker(stderr=self._log)

    def call(self, machine: str, function: Callable[..., Any], *arguments: str) -> Any:
        with self._lock:
            self._log.truncate(0)
            try:
                self._process.send(function, arguments)
                return self._process.recv()
            except ChildProcessError:
                self._log.seek(0)
                lines = self._log.read().splitlines()
                reason = next((x for x in lines if "error" in x.lower()), "it crashed")
                raise ValueError(
                    f"LLVM cannot compile the kernel for {machine}: {reason}"
                ) from None
            except KeyboardInterrupt:  # or the next call would receive this one's answer
                self._process.kill()
                raise


@cache
def _worker(_process_id: int) -> _Worker:
    """A forked process must not share its parent's."""
    return _Worker()


def _build_for_amdgpu(mod: str, target: str) -> None:
    with without_rocm():
        codegen_build(tvm.ir.load_json(mod), tvm.target.Target(target))


def _build_for_host(ir: str) -> bytes:
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")("llvm", "host").inspect_source()
    header = [line for line in empty.splitlines() if line.startswith("target ")]
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "kernels.ll"), Path(directory, "kernels.o")
        source.write_text("\n".join([*header, ir]))
        tvm.get_global_func("ffi.Module.load_from_file.ll")(str(source), "ll").write_to_file(
            str(output), "o"
        )
        return output.read_bytes()
