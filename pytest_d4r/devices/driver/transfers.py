"""Copies between blobs, pinned memory and the device."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_void_p
from itertools import groupby

import numpy as np

from pytest_d4r.devices.driver import api
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Array, Blob, ImageShape
from pytest_d4r.model.blobs import BLOCK_BYTES, Digests, block_count
from pytest_d4r.support.threads import map_slices

_STAGING_BYTES = 64 * BLOCK_BYTES
_FILL_BYTES = 8 << 20
_THREAD_STEP = 3 * BLOCK_BYTES


class Transfers:
    """Stages through one buffer, which threads fill. A pinned one is faster."""

    def __init__(self, driver: api.Driver, *, is_pinned: bool) -> None:
        self._driver = driver
        size = _STAGING_BYTES + _FILL_BYTES
        if is_pinned:
            address = driver.create("cuMemHostAlloc", c_void_p, size, 0)
            pinned = (ctypes.c_ubyte * size).from_address(address)
            buffer = np.frombuffer(memoryview(pinned), np.uint8)
        else:
            buffer = np.empty(size, np.uint8)
        self.staging = buffer[:_STAGING_BYTES]
        self._address = self.staging.ctypes.data
        self._ahead: object = None  # which file the staging buffer holds
        self._fill = buffer[_STAGING_BYTES:]
        self._filled = (0, 0)  # the byte that `_fill` starts with, and how many of it

    def read_ahead(self, blob: Blob) -> None:
        """Saves time if this file is the very next thing to be uploaded."""
        with suppress(OSError):
            if blob.size <= _STAGING_BYTES and (identity := _identity(blob)):
                self._stage(blob, 0, blob.size)
                self._ahead = identity

    def forget_read_ahead(self) -> None:
        self._ahead = None

    def upload(self, target: int, blob: Blob, held: Digests = ()) -> None:
        """`held` has the digests of the blocks that are known to lie at `target`."""
        is_staged = self._ahead is not None and self._ahead == _identity(blob)
        self.forget_read_ahead()
        for start, size in pieces(blob.size, _STAGING_BYTES):
            if blob.digests:
                blocks = range(start // BLOCK_BYTES, block_count(start + size))
                missing = [n for n in blocks if n >= len(held) or held[n] != blob.digests[n]]
                self._upload_blocks(target, blob, missing, start)
                continue
            if not is_staged:
                self._stage(blob, start, size)
            self._driver.call("cuMemcpyHtoD_v2", target + start, self._address, size)

    def _upload_blocks(self, target: int, blob: Blob, numbers: list[int], origin: int) -> None:
        """The staging buffer stands for the blob's bytes from `origin` on."""
        staged = self.staging[: blob.size - origin]

        def unpack(one: slice) -> None:
            start = numbers[one.start] * BLOCK_BYTES
            blob.read_into(staged[start - origin :][:BLOCK_BYTES], start)

        map_slices(unpack, len(numbers), 1)
        for run in _runs(numbers):
            start = run.start * BLOCK_BYTES
            data = staged[start - origin : run.stop * BLOCK_BYTES - origin]
            self._driver.call("cuMemcpyHtoD_v2", target + start, data.ctypes.data, data.size)

    def read(self, target: Array, source: int) -> None:
        self._driver.call("cuMemcpyDtoH_v2", target.ctypes.data, source, target.size)

    def upload_image(self, array: int, shape: ImageShape, data: Blob | int) -> None:
        """An integer is a byte to fill with."""
        buffer = self._fill if isinstance(data, int) else self.staging
        for row, rows in row_pieces(shape, buffer.size):
            if isinstance(data, int):
                self._prepare_fill(data, rows * shape.row_bytes)
            else:
                self._stage(data, row * shape.row_bytes, rows * shape.row_bytes)
            self.copy_rows(array, shape, row, rows, buffer, is_upload=True)

    def _prepare_fill(self, byte: int, size: int) -> None:
        filled_byte, filled_size = self._filled
        if byte != filled_byte or size > filled_size:
            self._fill[:size] = byte
            self._filled = (byte, size)

    def copy_rows(
        self, array: int, shape: ImageShape, row: int, rows: int, buffer: Array, *, is_upload: bool
    ) -> None:
        host = "src" if is_upload else "dst"
        device = "dst" if is_upload else "src"
        fields = {
            f"{host}MemoryType": api.MEMORY_HOST,
            f"{host}Host": buffer.ctypes.data,
            f"{host}Pitch": shape.row_bytes,
            f"{device}MemoryType": api.MEMORY_ARRAY,
            f"{device}Array": array,
            "WidthInBytes": shape.row_bytes,
        }
        if shape.geometry in ("1d", "2d"):
            fields |= {f"{device}Y": row, "Height": rows}
            self._driver.call("cuMemcpy2D_v2", byref(api.CUDA_MEMCPY2D(**fields)))
            return
        z, y = divmod(row, shape.slice_height)
        height = min(rows, shape.slice_height)
        fields |= {f"{device}Y": y, f"{device}Z": z, f"{host}Height": height}
        copy = api.CUDA_MEMCPY3D(Height=height, Depth=rows // height, **fields)
        self._driver.call("cuMemcpy3D_v2", byref(copy))

    def _stage(self, blob: Blob, start: int, size: int) -> None:
        step = BLOCK_BYTES if blob.digests else _THREAD_STEP  # unpacking is slower than reading
        map_slices(
            lambda share: blob.read_into(self.staging[share], start + share.start), size, step
        )


def _identity(blob: Blob) -> object:
    return blob.path and (blob.path, blob.size, blob.path.stat().st_mtime_ns)


def _runs(numbers: list[int]) -> Iterator[range]:
    """Rising numbers, with neighbours joined."""
    for _, group in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        yield range(run[0], run[-1] + 1)


def row_pieces(shape: ImageShape, room: int) -> Iterator[tuple[int, int]]:
    """Each fits in `room` bytes, and is either whole slices or a part of one."""
    fitting = room // shape.row_bytes
    if not fitting:
        raise DeviceError(f"no GPU has an array as wide as {shape}")
    if fitting >= shape.slice_height:
        yield from pieces(shape.height, fitting - fitting % shape.slice_height)
        return
    for first in range(0, shape.height, shape.slice_height):
        for row, rows in pieces(shape.slice_height, fitting):
            yield first + row, rows


def pieces(length: int, step: int = BLOCK_BYTES) -> Iterator[tuple[int, int]]:
    return ((start, min(step, length - start)) for start in range(0, length, step))
