"""Native overrides: a folder of `KERNEL.hsaco` files, and the list that ties them to modules."""

from functools import lru_cache
from pathlib import Path

from pytest_d4r.errors import DeviceError, InputError
from pytest_d4r.model import Module
from pytest_d4r.support.files import read_text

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
