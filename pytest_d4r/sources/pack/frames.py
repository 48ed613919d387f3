"""Reads the frames of a version 2 pack, and trusts nothing in them."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytest_d4r.errors import InputError
from pytest_d4r.sources.pack import layout
from pytest_d4r.sources.pack.layout import NOTHING, Content, Damage, Piece
from pytest_d4r.support.files import reason

_FRAME_OVERHEAD = 1 << 17  # more than zstd adds to the largest index


def damaged(place: object, cause: str) -> InputError:
    return InputError(f"{place} is damaged ({cause}). Copy or record it again.")


@contextmanager
def blaming(place: object) -> Iterator[None]:
    try:
        yield
    except Damage as error:
        raise damaged(place, str(error)) from None
    except OSError as error:
        raise InputError(f"cannot read {place}: {reason(error)}") from None


class PackFile:
    """Opened at the first read. Threads may share it, and a worker process opens its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PackFile, (self._absolute,)

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                self._descriptor = None
                self._close()

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if self._descriptor is None:
                flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
                self._descriptor = os.open(self._absolute, flags)
                self._close = weakref.finalize(self, os.close, self._descriptor)
            descriptor = self._descriptor
            if not hasattr(os, "pread"):
                os.lseek(descriptor, offset, os.SEEK_SET)
                return os.read(descriptor, size)
        return os.pread(descriptor, size, offset)

    def frame(self, piece: Piece) -> bytes:
        is_plausible = (
            piece.size <= layout.INDEX_BYTES
            and piece.stored <= piece.size + _FRAME_OVERHEAD
            and piece.offset < (1 << 60)
        )
        if not is_plausible:
            raise Damage("it declares a block that no pack can hold")
        frame = self._read(piece.offset, piece.stored)
        if len(frame) < piece.stored:
            raise Damage(f"it is cut off before byte {piece.offset + piece.stored:,}")
        if layout.checksum(frame) != piece.checksum:
            raise Damage(f"the block at byte {piece.offset:,} does not match its checksum")
        return frame

    def contents(self, piece: Piece) -> bytes:
        return layout.decompress(self.frame(piece), piece)

    def newest_index(self) -> Piece:
        with suppress(Damage):
            return layout.decode_header(self._read(0, layout.HEADER_BYTES))
        time.sleep(0.01)  # a writer may have been halfway through it
        return layout.decode_header(self._read(0, layout.HEADER_BYTES))

    def files(self, newest: Piece, known: Piece = NOTHING) -> dict[str, Content]:
        """What the indexes after `known` list. Of two files with one name, the newer counts."""
        files: dict[str, Content] = {}
        index = newest
        while index not in (known, NOTHING):
            older, listed = layout.decode_index(self.contents(index))
            if older.offset >= index.offset:
                raise Damage("its indexes are out of order")
            for name, content in listed.items():
                files.setdefault(name, content)
            index = older
        return files

    def table(self, content: Content) -> bytes:
        """The encoded `Piece` of each block."""
        if content.has_table:
            return self.contents(content.piece)
        return content.piece.encode() if content.size else b""
