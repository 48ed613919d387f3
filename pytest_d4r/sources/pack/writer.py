"""Appends files to a version 2 pack."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np

from pytest_d4r.errors import UsageError
from pytest_d4r.model.blobs import BLOCK_BYTES, Array, Blob, block_digest
from pytest_d4r.sources.pack import layout
from pytest_d4r.sources.pack.layout import NOTHING, Content, Piece
from pytest_d4r.sources.pack.reader import PackFile, blaming
from pytest_d4r.support.files import cannot_write
from pytest_d4r.support.threads import map_slices

_BATCH_BYTES = 24 * BLOCK_BYTES  # in memory at one time, beside its compressed form
_THREAD_BLOCKS = 3  # to read or to hash. Compressing takes longer, and goes one by one.
_LOCKED_BYTE = 1 << 40  # Windows lets nobody read what is locked, so it lies past any data


class PackWriter:
    """Files appear when they are committed, and a kill loses only those that were not.

    Several processes may write one pack at once, each through a writer of its own. A writer is
    for one thread at a time. Leaving its `with` block commits, unless an exception is the cause.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pack = PackFile(path)
        self._stored: dict[bytes, Piece] = {}  # by digest
        self._seen = NOTHING  # the newest index whose blocks are in `_stored`
        self._pending: dict[str, Content] = {}
        self._buffer = np.empty(_BATCH_BYTES, np.uint8)
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(path, flags, 0o666)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        with self._locked():
            if not self.size:
                self._write_at(0, layout.encode_header(NOTHING))
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            header = os.read(self._descriptor, layout.HEADER_BYTES)
        if layout.version_of(header) != layout.VERSION:
            raise UsageError(
                f"{self.path} is not a pack of version {layout.VERSION}, so nothing can be added "
                "to it. Name another folder."
            )
        self._catch_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.commit()
        finally:
            self.close()

    @property
    def size(self) -> int:
        """Of the whole pack, with what other writers added."""
        return os.fstat(self._descriptor).st_size

    def write(self, name: str, data: bytes | Array | Blob) -> None:
        """It replaces an earlier file of this name. A name that ends with `/` is a folder."""
        if not self._pending:
            self._catch_up()
        blocks = [piece for batch in self._batches(data) for piece in self._store_blocks(batch)]
        size = sum(piece.size for piece in blocks)
        if size > layout.LARGEST_FILE:
            raise UsageError(
                f"{name} has {size:,} bytes, and a pack can hold {layout.LARGEST_FILE:,} in one "
                "file. Leave it out, or keep the capture as a folder."
            )
        if len(blocks) > 1:
            table = b"".join(piece.encode() for piece in blocks)
            digest = block_digest(table)
            self._store({digest: table})
            self._add(name, Content(size, self._stored[digest]))
        else:
            self._add(name, Content(size, blocks[0] if blocks else NOTHING))

    def repeat(self, name: str, earlier: str) -> None:
        """Gives a file that was written since the last commit a second name."""
        self._add(name, self._pending[earlier])

    def _add(self, name: str, content: Content) -> None:
        if not layout.is_safe_name(name):
            raise UsageError(
                f"a pack cannot hold a file named {name!r}, since not every system could unpack "
                "it. Rename it."
            )
        self._pending[name] = content

    def commit(self) -> None:
        if not self._pending:
            return
        with self._locked():
            with blaming(self.path):
                before = self._pack.newest_index()
            newest = before
            for entries in _in_indexes(self._pending):
                index = newest.encode() + entries
                newest = self._append(layout.compress(index), len(index), block_digest(index))
            self._write_at(0, layout.encode_header(newest))
        if before == self._seen:
            self._seen = newest
        self._pending = {}

    def discard(self) -> None:
        """Forgets the files since the last commit. The room that they took is not given back."""
        self._pending = {}

    def close(self) -> None:
        """Without a commit."""
        self._pack.close()
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _catch_up(self) -> None:
        """Learns which blocks other writers have stored."""
        with blaming(self.path):
            newest = self._pack.newest_index()
            for content in set(self._pack.files(newest, self._seen).values()):
                blocks = layout.decode_table(self._pack.table(content), content.size)
                self._stored.update((piece.digest, piece) for piece in [content.piece, *blocks])
        self._seen = newest

    def _batches(self, data: bytes | Array | Blob) -> Iterator[Array]:
        """Each is valid until the next is asked for."""
        if isinstance(data, Blob):
            for start in range(0, data.size, _BATCH_BYTES):
                yield self._read(data, start)
            return
        if isinstance(data, np.ndarray):
            flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        else:
            flat = np.frombuffer(data, np.uint8)
        for start in range(0, flat.size, _BATCH_BYTES):
            yield flat[start : start + _BATCH_BYTES]

    def _read(self, blob: Blob, start: int) -> Array:
        batch = self._buffer[: blob.size - start]

        def read(part: slice) -> None:
            blob.read_into(batch[part], start + part.start)

        with blaming(blob.path):
            map_slices(read, batch.size, _THREAD_BLOCKS * BLOCK_BYTES)
        return batch

    def _store_blocks(self, batch: Array) -> list[Piece]:
        blocks = [batch[start : start + BLOCK_BYTES] for start in range(0, batch.size, BLOCK_BYTES)]
        shares = map_slices(
            lambda part: [block_digest(block) for block in blocks[part]],
            len(blocks),
            _THREAD_BLOCKS,
        )
        digests = [digest for share in shares for digest in share]
        self._store(dict(zip(digests, blocks, strict=True)))
        return [self._stored[digest] for digest in digests]

    def _store(self, by_digest: Mapping[bytes, bytes | Array]) -> None:
        new = [digest for digest in by_digest if digest not in self._stored]
        if not new:
            return
        frames = map_slices(lambda one: layout.compress(by_digest[new[one.start]]), len(new), 1)
        with self._locked():
            for digest, frame in zip(new, frames, strict=True):
                self._stored[digest] = self._append(frame, len(by_digest[digest]), digest)

    def _append(self, frame: bytes, size: int, digest: bytes) -> Piece:
        """Whatever a killed writer left at the end stays there, and nothing points at it."""
        offset = self.size
        self._write_at(offset, frame)
        return Piece(offset, len(frame), size, layout.checksum(frame), digest)

    def _write_at(self, offset: int, data: bytes) -> None:
        os.lseek(self._descriptor, offset, os.SEEK_SET)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self.path, error) from None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._writing():
            _set_lock(self._descriptor, is_held=True)
            try:
                yield
            finally:
                _set_lock(self._descriptor, is_held=False)


def _set_lock(descriptor: int, *, is_held: bool) -> None:
    """On the pack itself, since a lock file would stay behind in the capture."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_LOCK if is_held else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)


def _in_indexes(contents: Mapping[str, Content]) -> Iterator[bytes]:
    """The entries, in as many groups as it takes to keep each index within its limit."""
    group = bytearray()
    for entry in layout.encode_entries(contents):
        if layout.PIECE.size + len(group) + len(entry) > layout.INDEX_BYTES:
            yield bytes(group)
            group.clear()
        group += entry
    yield bytes(group)
