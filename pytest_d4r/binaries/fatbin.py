"""NVIDIA's fatbin container. docs/formats.md has the layout."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import lz4.block
import zstandard

from pytest_d4r.errors import InputError
from pytest_d4r.support import limits

MAGIC = struct.pack("<I", 0xBA55ED50)
_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _LZ4, _ZSTD = 1, 0x2000, 0x8000


@dataclass(frozen=True)
class Entry:
    kind: int
    sm: int
    flags: int
    size: int  # after decompression
    payload: memoryview = field(repr=False)

    @property
    def is_ptx(self) -> bool:
        return self.kind == _PTX

    def content(self, origin: str) -> bytes:
        if not self.flags & (_LZ4 | _ZSTD):
            return bytes(self.payload)
        limits.check(self.size, limits.MODULE_BYTES, f"{origin}: the decompressed size")
        try:
            if self.flags & _LZ4:
                return bytes(lz4.block.decompress(self.payload, uncompressed_size=self.size))
            # A stream, because a zstd frame declares a size of its own.
            data = zstandard.ZstdDecompressor().stream_reader(self.payload).read(self.size + 1)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
            raise InputError(f"{origin} does not decompress: {error}") from None
        if len(data) != self.size:
            raise InputError(f"{origin} does not decompress to the {self.size} bytes it declares")
        return data


def find_fatbins(data: bytes) -> Iterator[list[Entry]]:
    """The entries of each fatbin, wherever it lies, so PE and ELF files need no parsing."""
    position = data.find(MAGIC)
    while position >= 0:
        entries, end = _read(memoryview(data), position)
        if entries:
            yield entries
        position = data.find(MAGIC, end if entries else position + 1)


def _read(data: memoryview, start: int) -> tuple[list[Entry], int]:
    """No entries unless every size adds up: the magic also occurs by chance."""
    if start + _HEADER.size > len(data):
        return [], start
    _, version, header_size, size = _HEADER.unpack_from(data, start)
    position, end = start + header_size, start + header_size + size
    if version != 1 or header_size < _HEADER.size or end > len(data):
        return [], start
    entries = []
    while position + _ENTRY.size <= end:
        kind, header, padded, packed, sm, flags, unpacked = _ENTRY.unpack_from(data, position)
        if header < _ENTRY.size or position + header + padded > end or packed > padded:
            return [], start
        length = packed if flags & (_LZ4 | _ZSTD) else padded
        entries.append(Entry(kind, sm, flags, unpacked, data[position + header :][:length]))
        position += header + padded
    return (entries, end) if position == end else ([], start)
