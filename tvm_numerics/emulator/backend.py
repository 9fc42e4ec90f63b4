"""What the emulator needs from the back end of a kind of target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

Size = tuple[int, int, int]


@dataclass(frozen=True)
class Kernel:
    """A function of the emitted source that the host launches."""

    name: str
    parameter_kinds: tuple[str, ...]  # members of emu::Argument: pointer, integer, real, tensor_map
    launch_tags: tuple[str, ...]  # what the values that follow its arguments stand for


@dataclass(frozen=True)
class Geometry:
    """The sizes of one launch."""

    grid: Size
    block: Size
    cluster: Size
    dynamic_shared_bytes: int


@dataclass(frozen=True)
class Translation:
    """Source for the host's compiler that defines emu::call_kernel."""

    source: str
    folder: str  # the back end's own headers and .cc files, beside runtime/
    flush_subnormals: bool
    language: str = "c++"  # or "ir", for what toolchain.emit_llvm made
    machine_code: bytes = b""  # an object file to link with the source


class Backend(Protocol):
    """Made from a tvm.target.Target."""

    lanes: int

    def translate(self, source: str, kernels: Sequence[Kernel]) -> Translation:
        """Make the emitted source fit for the host. Kernels are called by their position."""

    def check_launch(self, geometry: Geometry) -> None:
        """Raise EmulationError for a launch that the device would refuse."""
