"""The HIP runtime under ZLUDA: which one the loader chose, and what the CUDA API does not tell.

It lives in the worker process, once ZLUDA is open.
"""

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

# Each version of the call, with the offset of `gcnArchName` in the struct that it fills.
_PROPERTY_CALLS = {"hipGetDevicePropertiesR0600": 1160, "hipGetDeviceProperties": 396}
_PROPERTIES_BYTES = 4096  # more than either struct
_LONGEST_WINDOWS_PATH = 32768


class HipRuntime(NamedTuple):
    file: Path | None
    version: tuple[int, ...]  # empty if it does not tell

    def __str__(self) -> str:
        version = ".".join(map(str, self.version)) or "unknown"
        return f"{self.file or 'an unknown file'} (version {version})"


def loaded_runtime(zluda: ctypes.CDLL) -> HipRuntime:
    library = _library(zluda)
    if not library:
        return HipRuntime(None, ())
    number = ctypes.c_int()
    version: tuple[int, ...] = ()
    if hasattr(library, "hipRuntimeGetVersion") and not library.hipRuntimeGetVersion(
        ctypes.byref(number)
    ):
        major, rest = divmod(number.value, 10_000_000)
        version = major, *divmod(rest, 100_000)
    return HipRuntime(_file(library), version)


def architecture(zluda: ctypes.CDLL, ordinal: int) -> str:
    """Such as gfx1201, or empty if HIP does not tell. ZLUDA numbers its GPUs as HIP does."""
    library = _library(zluda)
    for name, offset in _PROPERTY_CALLS.items():
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        if not (library and hasattr(library, name)) or library[name](properties, ordinal) != 0:
            continue
        target = properties.raw[offset:].partition(b"\0")[0].decode(errors="replace")
        if target.startswith("gfx"):
            return target.partition(":")[0]  # features follow, as in gfx90a:xnack-
    return ""


def _library(zluda: ctypes.CDLL) -> ctypes.CDLL | None:
    if sys.platform != "win32":
        return zluda  # a look-up in a library also searches those that it is linked to
    find = ctypes.WinDLL("kernel32").GetModuleHandleW
    find.restype = ctypes.c_void_p
    # Of several that are loaded, ZLUDA takes the newest.
    names = [*(f"amdhip64_{major}.dll" for major in range(12, 5, -1)), "amdhip64.dll"]
    return next((ctypes.CDLL(name, handle=find(name)) for name in names if find(name)), None)


def _file(library: ctypes.CDLL) -> Path | None:
    if sys.platform == "win32":
        name = ctypes.create_unicode_buffer(_LONGEST_WINDOWS_PATH)
        handle = ctypes.c_void_p(library._handle)
        ctypes.WinDLL("kernel32").GetModuleFileNameW(handle, name, len(name))
        return Path(name.value) if name.value else None
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    if hasattr(library, "hipInit") and ctypes.CDLL(None).dladdr(library.hipInit, found):
        return Path(os.fsdecode(found[0] or b"")).absolute()
    return None
