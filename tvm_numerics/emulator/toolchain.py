"""Builds a kernel's executable with the host's C++ compiler."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .backend import Translation
from .errors import EmulationError

_SOURCES = Path(__file__).parent
_COMMON_FLAGS = ("-w", "-fPIE", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off")
# Unoptimised code compiles fastest, and makes every access that the source spells out.
_KERNEL_FLAGS = ("-O0", "-fsanitize=thread", "-fsigned-char", "-fno-exceptions", "-fno-builtin")
_GCC_KERNEL_FLAGS = (
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
)
_CLANG_KERNEL_FLAGS = (
    *("-mllvm", "-tsan-distinguish-volatile"),
    # Or the read in `x[i] = x[i] + 1` goes unseen.
    *("-mllvm", "-tsan-instrument-read-before-write"),
    "-fno-sanitize-thread-func-entry-exit",
    "-fbracket-depth=4096",
)
_REPORTED_ERRORS = 5


@dataclass(frozen=True)
class _Compiler:
    command: tuple[str, ...]
    version: str

    def run(self, *arguments: str | Path, source: str = "") -> str:
        command = [*self.command, *_COMMON_FLAGS, f"-I{_SOURCES}", *arguments]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            lines = result.stderr.splitlines()
            errors = [line for line in lines if "error" in line or "undefined" in line] or lines
            raise EmulationError(
                f"{self.command[0]} cannot build the kernel, which is invalid or uses something "
                "that is not emulated:\n" + "\n".join(errors[:_REPORTED_ERRORS])
            )
        return result.stdout

    def compile(self, source: str, output: Path, *flags: str, language: str = "c++") -> None:
        self.run("-std=c++17", *flags, "-c", "-x", language, "-", "-o", output, source=source)


def emit_llvm(source: str, language: str, *flags: str) -> str:
    """A kernel's LLVM IR, with its names and line numbers, before any pass has run."""
    keep = ("-gline-tables-only", "-fno-discard-value-names", "-Xclang", "-disable-llvm-passes")
    output = ("-S", "-emit-llvm", "-o", "-")
    return _compiler(needs_clang=True).run(
        *_KERNEL_FLAGS, *keep, *flags, *output, "-x", language, "-", source=source
    )


def build_executable(translation: Translation, directory: Path) -> Path:
    """Compile the kernels, and link them with the runtime, in `directory`."""
    compiler = _compiler(needs_clang=translation.language == "ir")
    kernels, executable = directory / "kernels.o", directory / "kernels"
    own_flags = _CLANG_KERNEL_FLAGS if "clang" in compiler.version else _GCC_KERNEL_FLAGS
    flags = (*_KERNEL_FLAGS, *own_flags)
    compiler.compile(translation.source, kernels, *flags, language=translation.language)
    objects = {directory / "runtime.o": _runtime_object(compiler, translation.folder)}
    if translation.machine_code:
        objects[directory / "compiled.o"] = translation.machine_code
    for path, contents in objects.items():
        path.write_bytes(contents)
    compiler.run(kernels, *objects, "-o", executable)
    return executable


def _compiler(needs_clang: bool) -> _Compiler:
    return _find_compiler(os.environ.get("CXX", ""), os.environ.get("PATH"), needs_clang)


@cache
def _find_compiler(chosen: str, search_path: str | None, needs_clang: bool) -> _Compiler:
    if needs_clang:
        candidates = [shlex.split(chosen) if "clang" in chosen else ["clang++"]]
    else:
        candidates = [shlex.split(chosen)] if chosen.strip() else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0], path=search_path):
            result = subprocess.run([*command, "--version"], capture_output=True, text=True)
            if result.returncode == 0:
                return _Compiler(tuple(command), result.stdout)
    tried = ", ".join(command[0] for command in candidates)
    raise EmulationError(
        f"emulation needs a C++ compiler and found none (tried {tried}): "
        f"install {'' if needs_clang else 'g++ or '}clang++, or name one in CXX"
    )


@cache
def _runtime_object(compiler: _Compiler, folder: str) -> bytes:
    """The compiled runtime. It takes seconds to build, so it is kept in the user's cache."""
    files = sorted(
        path
        for name in ("runtime", folder)
        for pattern in ("*.h", "*.cc")
        for path in (_SOURCES / name).glob(pattern)
    )
    inputs = [
        repr(compiler),
        platform.machine(),
        *(p.read_text() for p in (Path(__file__), *files)),
    ]
    name = f"emulator-{hashlib.sha256(''.join(inputs).encode()).hexdigest()[:24]}.o"
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cached = Path(cache_home, "tvm-numerics", name)
    with suppress(OSError):
        return cached.read_bytes()

    with tempfile.TemporaryDirectory() as directory:
        # One translation unit, so that the checks are inlined into the hooks.
        includes = "".join(f'#include "{path}"\n' for path in files if path.suffix == ".cc")
        compiler.compile(includes, Path(directory, name), "-O2")
        contents = Path(directory, name).read_bytes()
    with suppress(OSError):  # without a writable cache, each process builds its own
        _write_atomically(cached, contents)
    return contents


def _write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        draft = Path(directory, path.name)
        draft.write_bytes(contents)
        draft.replace(path)
