"""What every device offers."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_d4r.errors import DeviceError, InputError
from pytest_d4r.model import Launch, Module, Outputs
from pytest_d4r.model.code import Kernels
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.syntax import align_up


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # cpu, cuda or zluda
    name: str
    architecture: str = ""
    driver: str = ""
    library: Path | None = None
    digest: str = ""
    hip: str = ""  # under ZLUDA: the file and the version of the HIP runtime that it loaded
    is_emulated: bool = False

    @property
    def recorded_architecture(self) -> str:
        """What a recording calls it, so that an emulator's outputs never pass for a GPU's."""
        return f"{self.architecture}-emulated" if self.is_emulated else self.architecture


@dataclass(frozen=True)
class LoadedModule:
    module: Module  # of a fatbin's builds, the one that the device says it took
    compile_seconds: float = 0
    log: str = ""  # the driver's stderr
    code: Kernels | None = None  # from an offline compiler


class CompileError(DeviceError):
    """A module did not compile, or came out without one of its kernels."""

    def __init__(
        self,
        message: str,
        part: LoadedModule | None = None,
        detail: str = "",
        *,
        is_repeatable: bool = True,
    ) -> None:
        super().__init__(message)
        self.part = part  # what an offline compiler made all the same
        self.detail = detail  # tells it from another failure with the same first line
        self.is_repeatable = is_repeatable  # false if the machine may be the cause


class Device(Hashable, Protocol):
    """Failures are `DeviceError`s, and leave the device ready for the next launch."""

    @property
    def info(self) -> DeviceInfo: ...

    def load(self, module: Module, kernel: str) -> LoadedModule:
        """Compiles the module if need be, and looks the kernel up."""

    def run(self, launch: Launch, *, surface_fill: int = 0, timeout: float = 0) -> Outputs:
        """A `timeout` of 0 means none. Surfaces with no known contents start as `surface_fill`."""

    def close(self) -> None:
        """Frees everything. The next call starts afresh."""


def parameter_layout(launch: Launch) -> list[tuple[int, int]]:
    """The kernel's parameters as (offset, size), checked against the launch's argument bytes."""
    entry = parse(launch.module).entry(launch.kernel)
    layout = entry.parameter_layout()
    last_offset, last_size = layout[-1] if layout else (0, 0)
    end = last_offset + last_size
    # A caller may pass its arguments as one struct, with the padding at its end.
    alignment = max([8, *(parameter.align for parameter in entry.parameters)])
    if not end <= len(launch.args) <= align_up(end, alignment):
        raise InputError(
            f"{launch.module.origin}:{entry.line}: {launch.kernel} takes {end} bytes of arguments "
            f"and the launch has {len(launch.args)}. Is this module from another version?"
        )
    return layout
