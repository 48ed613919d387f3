"""The program's own driver, called in the program's process and context."""

import ctypes
import struct
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_d4r.devices.driver import api
from pytest_d4r.intercept.channel import Process, low_half
from pytest_d4r.model import ImageShape

_PIECE_BYTES = 8 << 20
_NAME_BYTES = 256
_SIDE = "4Qi4x3Q8x2Q"  # of a CUDA_MEMCPY3D: x, y, z, level, type, host, device, array, pitch, rows
_COPY_3D = struct.Struct(f"<{_SIDE}{_SIDE}3Q")


class NotFollowed(Exception):
    """A launch cannot be kept whole. The message is the reason that it is marked with."""


def error_name(status: int) -> str:
    return (
        f"CUDA_ERROR_{api.ERROR_NAMES[status]}" if status in api.ERROR_NAMES else f"error {status}"
    )


@dataclass(frozen=True)
class LaunchSite:
    """Where a launch ran: enough to run it there again."""

    library: Path
    gpu: str
    ordinal: int | None
    capability: int  # 90 for sm_90
    version: int  # 13000 for CUDA 13.0, and 0 if the driver does not say
    environment: tuple[tuple[str, str], ...] = field(repr=False)

    @property
    def is_zluda(self) -> bool:
        return self.gpu.endswith("[ZLUDA]")


class RemoteDriver:
    def __init__(self, process: Process, function: int) -> None:
        """`function` is the address of any of the driver's functions."""
        self._process = process
        self._library, self._path = process.library_of(function)
        self._origins: dict[int | None, LaunchSite] = {}

    def status_of(self, name: str, *arguments: int) -> int:
        function = self._process.symbol(name, self._library)
        if not function:
            return api.NOT_SUPPORTED
        return low_half(self._process.call(function, *arguments))

    def _require(self, name: str, *arguments: int) -> None:
        if status := self.status_of(name, *arguments):
            raise NotFollowed(f"{name} gave {error_name(status)} when its memory was read")

    def ask(self, name: str, layout: str, *arguments: int) -> tuple[int, ...] | None:
        """The answer of a call whose first argument receives it."""
        scratch = self._process.scratch
        if self.status_of(name, scratch, *arguments):
            return None
        return self._process.unpack(layout, scratch)

    def span(self, name: str, *arguments: int) -> tuple[int, int] | None:
        """The answer of a call whose first arguments receive an address and a size."""
        found = self.ask(name, "<QQ", self._process.scratch + 8, *arguments)
        return (found[0], found[1]) if found else None

    def synchronize(self) -> int:
        return self.status_of("cuCtxSynchronize")

    def origin(self) -> LaunchSite:
        current = self.ask("cuCtxGetDevice", "<i")
        ordinal = current[0] if current else None
        if ordinal not in self._origins:
            self._origins[ordinal] = self._describe(ordinal)
        return self._origins[ordinal]

    def _describe(self, ordinal: int | None) -> LaunchSite:
        device = ordinal or 0
        name = self._process.put(b"\0")
        self.status_of("cuDeviceGetName", name, _NAME_BYTES, device)
        gpu = self._process.string(name).decode(errors="replace")
        major = self.ask("cuDeviceGetAttribute", "<i", api.COMPUTE_MAJOR, device) or (0,)
        minor = self.ask("cuDeviceGetAttribute", "<i", api.COMPUTE_MINOR, device) or (0,)
        version = self.ask("cuDriverGetVersion", "<i") or (0,)
        return LaunchSite(
            library=Path(self._path),
            gpu=gpu,
            ordinal=ordinal,
            capability=10 * major[0] + minor[0],
            version=version[0],
            environment=tuple(self._process.environment().items()),
        )

    @cached_property
    def _buffer(self) -> int:
        address = self._process.libc("malloc", _PIECE_BYTES)
        if not address:
            raise NotFollowed("the program had no memory left to copy it through")
        return address

    def read_memory(self, address: int, size: int) -> bytes:
        pieces = []
        for start in range(0, size, _PIECE_BYTES):
            count = min(_PIECE_BYTES, size - start)
            self._require("cuMemcpyDtoH_v2", self._buffer, address + start, count)
            pieces.append(self._process.read(self._buffer, count))
        return b"".join(pieces)

    def read_array(self, array: int, shape: ImageShape) -> bytes:
        rows_at_once = _PIECE_BYTES // shape.row_bytes
        pieces = []
        for z in range(shape.slices):
            for y in range(0, shape.slice_height, rows_at_once):
                rows = min(rows_at_once, shape.slice_height - y)
                self._copy_rows(array, shape, y, z, rows)
                pieces.append(self._process.read(self._buffer, rows * shape.row_bytes))
        return b"".join(pieces)

    def _copy_rows(self, array: int, shape: ImageShape, y: int, z: int, rows: int) -> None:
        if shape.geometry in ("1d", "2d"):  # older builds of ZLUDA have no 3D copy
            copy = api.CUDA_MEMCPY2D(
                srcY=y,
                srcMemoryType=api.MEMORY_ARRAY,
                srcArray=ctypes.c_void_p(array),
                dstMemoryType=api.MEMORY_HOST,
                dstHost=ctypes.c_void_p(self._buffer),
                dstPitch=shape.row_bytes,
                WidthInBytes=shape.row_bytes,
                Height=rows,
            )
            self._require("cuMemcpy2D_v2", self._process.put(bytes(copy)))
            return
        source = (0, y, z, 0, api.MEMORY_ARRAY, 0, 0, array, 0, 0)
        target = (0, 0, 0, 0, api.MEMORY_HOST, self._buffer, 0, 0, shape.row_bytes, rows)
        packed = _COPY_3D.pack(*source, *target, shape.row_bytes, rows, 1)
        self._require("cuMemcpy3D_v2", self._process.put(packed))
