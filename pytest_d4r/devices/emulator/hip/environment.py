"""Turns the environment of a process that loads ZLUDA into one where it finds an emulated GPU."""

import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pytest_d4r import __version__
from pytest_d4r.errors import UsageError
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest, stamp
from pytest_d4r.support.files import read_bytes, write_atomic

GPUS_VARIABLE = "D4R_EMULATED_GPUS"
FOLDER_VARIABLE = "D4R_EMULATED_LIBRARIES"
OVERRIDES_VARIABLE = "D4R_EMULATED_OVERRIDES"
_NATIVE_DIR = "D4R_ZLUDA_NATIVE_DIR"
VISIBLE_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
EMULATED_HIP = f"the emulator of pytest-d4r {__version__}, which no AMD GPU has confirmed"
# The clock that ZLUDA's offline compiler assumes, so both give the same code.
USUAL_MEGAHERTZ = 2124
_GPU = re.compile(r"(gfx[0-9]{2,3}[0-9a-f](?::[a-z]+[+-])*)(?:@([1-9][0-9]{1,4}))?")
_WITH_FEATURES = ("gfx9", "gfx101")
# What we ask HIP ourselves, whatever the build imports.
_OUR_CALLS = ("hipInit", "hipRuntimeGetVersion", "hipGetDevicePropertiesR0600")


class EmulatedGpu(NamedTuple):
    name: str  # HIP's `gcnArchName`, such as gfx1201 or gfx1010:xnack-
    megahertz: int | None = None

    @classmethod
    def parse(cls, text: str, option: str = "--d4r-emulate") -> "EmulatedGpu":
        if not (match := _GPU.fullmatch(text)):
            raise UsageError(f"{option} takes one GPU, such as gfx1100 or gfx1201, not {text!r}")
        return cls(match[1], int(match[2]) if match[2] else None)

    @property
    def target(self) -> str:
        return self.name.partition(":")[0]

    def __str__(self) -> str:
        return f"{self.name}@{self.megahertz}" if self.megahertz else self.name


def runnable_gpu(text: str, option: str = "--d4r-emulate") -> EmulatedGpu:
    from pytest_d4r.devices.emulator.code_object import TARGETS

    gpu = EmulatedGpu.parse(text, option)
    if gpu.name not in TARGETS:
        raise UsageError(
            f"{option}: the emulator runs code for {', '.join(TARGETS)}, and not for {gpu.name}. "
            "`d4r precompile` takes any GPU."
        )
    return gpu


def require_whole_key(text: str) -> None:
    """For a cache that a real GPU is to use. ZLUDA's key holds HIP's name for it, and its clock."""
    gpu = EmulatedGpu.parse(text, "--emulate")
    if gpu.name == gpu.target and gpu.target.startswith(_WITH_FEATURES):
        raise UsageError(
            f"ZLUDA's cache is keyed by the GPU's whole name, and that of a {gpu.target} goes on "
            f"with its features, as in {gpu.target}:xnack-. Give it as `rocminfo` ends the name "
            "of that GPU's ISA."
        )
    if not gpu.megahertz:
        raise UsageError(
            "ZLUDA's cache is keyed by the GPU's clock rate, which differs from card to card. Give "
            f"it as {gpu.name}@MHZ, from `Max Clock Freq. (MHz)` in `rocminfo` on the machine "
            f"that has the GPU. Emulated runs take {gpu.name}@{USUAL_MEGAHERTZ}."
        )


def emulated_environment(
    environment: Mapping[str, str],
    gpus: Sequence[EmulatedGpu],
    binaries: Sequence[Path],
    home: Path,
) -> dict[str, str]:
    """`binaries` are the build's, the driver first. ROCm's are written below `home`."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise UsageError("the emulated GPU runs only on x86-64 Linux, with a Linux build of ZLUDA")
    files = _libraries(tuple((binary, stamp(binary)) for binary in binaries))
    folder = home.absolute() / f"emulated-hip-{digest(*files, *files.values())[:8]}"
    for name, data in files.items():
        if not (folder / name).is_file() or (folder / name).read_bytes() != data:
            write_atomic(folder / name, data)
    # These choose among the machine's own GPUs.
    dropped = (*VISIBLE_VARIABLES, "D4R_GPU_ARCH")
    kept = {name: text for name, text in environment.items() if name not in dropped}
    overrides = environment.get(_NATIVE_DIR, "")
    if overrides and _NATIVE_DIR.encode() in read_bytes(binaries[0], limits.MODULE_BYTES):
        overrides = ""  # it is d4r's build, which takes them itself
    searched = filter(None, (str(folder), environment.get("LD_LIBRARY_PATH")))
    return kept | {
        "LD_LIBRARY_PATH": os.pathsep.join(searched),
        FOLDER_VARIABLE: str(folder),
        GPUS_VARIABLE: ",".join(map(str, gpus)),
        OVERRIDES_VARIABLE: overrides,
    }


def is_emulated(environment: Mapping[str, str]) -> bool:
    return GPUS_VARIABLE in environment


def emulated_libraries(environment: Mapping[str, str]) -> list[Path]:
    """Loaded before ZLUDA, they win even over a ROCm folder that is written into the build."""
    folder = environment.get(FOLDER_VARIABLE)
    return sorted(Path(folder).glob("lib*")) if folder else []


@lru_cache(maxsize=8)
def _libraries(stamped: tuple[tuple[Path, str], ...]) -> dict[str, bytes]:
    from pytest_d4r.devices.emulator.hip import stubs

    driver = stamped[0][0]
    wanted = stubs.wanted_by([driver])
    runtimes = [name for name in wanted if name.startswith(stubs.HIP)]
    if not runtimes:
        raise UsageError(
            f"{driver} is not linked to {stubs.HIP}, so it would not use the emulated GPU. Name "
            "a Linux build of ZLUDA."
        )
    for name, exports in stubs.wanted_by(binary for binary, _ in stamped[1:]).items():
        wanted[name] = wanted.get(name, {}) | exports
    for name in runtimes:
        wanted[name] = dict.fromkeys(_OUR_CALLS, "") | wanted[name]
    return {name: stubs.library(name, exports) for name, exports in sorted(wanted.items())}
