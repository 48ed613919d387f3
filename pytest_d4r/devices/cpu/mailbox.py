"""Memory that one process writes a message into, and others read it from.

A launch can have gigabytes, of which a worker touches a few pages. So the bytes of a message do
not go through a pipe: the reader maps them, and only a small `Ticket` is sent.
"""

import io
import mmap
import os
import pickle
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_d4r.model import Array, Blob
from pytest_d4r.ptx.syntax import align_up
from pytest_d4r.support.threads import map_slices

_PADDING = 32  # as a `MemoryRegion` has it
_PIECE_BYTES = 4 << 20

Address = int | str  # a file descriptor that the other process inherits, or a path


class Ticket(NamedTuple):
    """Where some bytes are in a mailbox."""

    start: int
    size: int


@dataclass(frozen=True, eq=False)
class PrivateBlob(Blob):
    """A blob as it arrives. Its reader may change `storage`, which is padded with zeros."""

    size: int
    storage: Array

    @property
    def array(self) -> Array:
        return self.storage[: self.size]


class Mailbox:
    """It holds one message, and keeps its size, since fresh pages cost more than filling them."""

    def __init__(self, address: Address, own_folder: str | None = None) -> None:
        self.address = address
        self._file = open(address, "r+b", buffering=0)  # noqa: SIM115
        self._mapped = np.empty(0, np.uint8)
        self._close_file = weakref.finalize(self, _close, self._file, own_folder)

    @classmethod
    def create(cls) -> "Mailbox":
        if hasattr(os, "memfd_create"):  # it needs no disk, and cannot be left behind
            return cls(os.memfd_create("d4r"))
        folder = tempfile.mkdtemp(prefix="d4r-")
        path = Path(folder, "mailbox")
        path.touch()
        return cls(str(path), own_folder=folder)

    def put(self, message: object) -> Ticket:
        """This overwrites the last message, and every array that `get` has given from it."""
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump(message)
        ticket = packer.add(np.frombuffer(stream.getvalue(), np.uint8))
        self._grow(packer.size)
        for start, part in packer.parts:
            _copy(part, self._bytes(packer.size)[start:])
        return ticket

    def get(self, ticket: Ticket, *, private: bool = False) -> Any:
        """With `private`, the reader may write, which copies just the pages that it changes."""
        size = ticket.start + ticket.size
        content = self._map(size, mmap.ACCESS_COPY) if private else self._bytes(size)
        return _Unpacker(content, ticket).load()

    def close(self) -> None:
        self._mapped = np.empty(0, np.uint8)
        self._close_file()

    def _grow(self, size: int) -> None:
        """By writing: a hole in a mapped file would kill the process if the disk were full."""
        while (lacking := size - self._file.seek(0, os.SEEK_END)) > 0:
            self._file.write(bytes(min(lacking, _PIECE_BYTES)))

    def _bytes(self, least: int) -> Array:
        if self._mapped.size < least:
            self._mapped = self._map(least, mmap.ACCESS_WRITE)
        return self._mapped

    def _map(self, size: int, access: int) -> Array:
        mapping = mmap.mmap(self._file.fileno(), size, access=access)
        return np.frombuffer(mapping, np.uint8)


def _close(file: io.FileIO, own_folder: str | None) -> None:
    file.close()
    if own_folder:
        shutil.rmtree(own_folder, ignore_errors=True)


def _copy(source: Array, target: Array) -> None:
    """Threads help, because the workers' cores are idle until this is done."""
    map_slices(lambda piece: np.copyto(target[piece], source[piece]), source.size, _PIECE_BYTES)
    target[source.size : align_up(source.size, _PADDING)] = 0


class _Packer(pickle.Pickler):
    """Leaves blobs and arrays of bytes out of the pickle, and gives each a place in the mailbox."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.parts: list[tuple[int, Array]] = []
        self.size = 0

    def add(self, part: Array) -> Ticket:
        ticket = Ticket(self.size, part.size)
        self.parts.append((self.size, part))
        self.size += align_up(part.size, _PADDING)
        return ticket

    def persistent_id(self, value: object) -> tuple[str, int, int] | None:
        if isinstance(value, Blob):
            return ("blob", *self.add(value.array))
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
            return ("array", *self.add(value))
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, content: Array, ticket: Ticket) -> None:
        super().__init__(io.BytesIO(content[ticket.start :][: ticket.size].tobytes()))
        self._content = content

    def persistent_load(self, place: tuple[str, int, int]) -> Blob | Array:
        kind, start, size = place
        padded = self._content[start:][: align_up(size, _PADDING)]
        return PrivateBlob(size, padded) if kind == "blob" else padded[:size]
