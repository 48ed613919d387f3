"""Native overrides: a folder of `KERNEL.hsaco` files, and the list that ties them to modules."""

from collections.abc import Sequence, Set
from functools import lru_cache
from pathlib import Path

from pytest_d4r.errors import DeviceError, InputError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import read_binary
from pytest_d4r.support.digests import file_sha256
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.outputs import OwnedFolder
from pytest_d4r.support.text import listing, read_text

KERNEL_LIST = "d4r-kernels.txt"


@lru_cache(maxsize=64)
def module_hash(module: Module) -> str:
    """64-bit FNV-1a, as d4r computes it."""
    state = 0xCBF29CE484222325  # FNV's offset basis
    for byte in module.image:
        state = ((state ^ byte) * 0x100000001B3) & 0xFFFFFFFFFFFFFFFF  # its prime, in 64 bits
    return f"{state:016x}"


def read_kernel_list(folder: Path) -> list[tuple[str, str]] | None:
    """None for a developer's folder, which has no list."""
    path = folder / KERNEL_LIST
    if not path.exists():
        return None
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            if len(fields) != 2:
                raise InputError(f"{path}:{number}: expected `KERNEL HASH`")
            rows.append((fields[0], fields[1].lower()))
    return rows


def override_for(folder: Path, kernel: str) -> Path | None:
    path = folder / f"{kernel}.hsaco"
    # A kernel's name comes from a capture, and a slash in it would lead out of the folder.
    return path if path.parent == folder and path.is_file() else None


def was_taken(kernel: str, driver_log: str) -> bool:
    return f'[d4r-native] "{kernel}" -> ' in driver_log


def check_taken(path: Path, module: Module, driver_log: str) -> None:
    """ZLUDA on Linux never reads the list, and says nothing when it misses an override."""
    kernel = path.stem
    rows = read_kernel_list(path.parent)
    if rows is not None and (kernel, module_hash(module)) not in rows:
        raise DeviceError(
            f"{path} was not built from {module.origin}: {KERNEL_LIST} has no line "
            f"`{kernel} {module_hash(module)}`. Build it again from this module."
        )
    if not was_taken(kernel, driver_log):
        message = (
            f"the driver did not say that it took {path}, so the override did not run. "
            "It needs d4r's build of ZLUDA."
        )
        if driver_log:
            message += f"\nThe driver's stderr:\n{driver_log}"
        raise DeviceError(message)


def write_kernel_list(folder: Path, binaries: Sequence[Path]) -> int:
    """Ties each object to every module of `binaries` that defines its kernel. Returns how many."""
    hashes: dict[str, set[str]] = {path.stem: set() for path in sorted(folder.glob("*.hsaco"))}
    if not hashes:
        raise UsageError(f"{folder} holds no .hsaco file")
    lines = []
    for binary in binaries:
        for kernel, module in _definitions(binary, hashes.keys()):
            hashes[kernel].add(module_hash(module))
        lines.append(f"# for {safe_name(binary.name)}, SHA-256 {file_sha256(binary)}")
    if unknown := [kernel for kernel, found in hashes.items() if not found]:
        raise InputError(
            f"no binary defines {listing(unknown)}, so d4r would never take that object. Name "
            f"its DLL too, or move it out of {folder}. Nothing was written."
        )
    lines += [f"{kernel} {each}" for kernel, found in hashes.items() for each in sorted(found)]
    OwnedFolder(folder).write({KERNEL_LIST: "".join(f"{line}\n" for line in lines).encode()})
    return len(hashes)


def _definitions(binary: Path, kernels: Set[str]) -> list[tuple[str, Module]]:
    """Raises if there is none, as the list would name a DLL for which d4r takes no object."""
    builds = read_binary(binary).builds
    if not builds:
        raise InputError(
            f"{binary} holds no PTX module. Name the DLL that has the kernels. Nothing was written."
        )
    found = [(kernel, build.module) for build in builds for kernel in kernels & set(build.kernels)]
    if not found:
        raise InputError(
            f"{binary} defines none of {listing(sorted(kernels))}. Leave it out, or name the DLL "
            "that the objects were written for. Nothing was written."
        )
    return found
