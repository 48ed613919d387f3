"""A capture's files, in a folder or in a pack."""

import io
import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol

import numpy as np

from pytest_d4r.errors import InputError
from pytest_d4r.model import Blob, FileBlob
from pytest_d4r.model.blobs import BLOCK_BYTES
from pytest_d4r.sources.capture.layouts import PACK_NAME as PACK_NAME
from pytest_d4r.sources.pack.reader import PackStore as PackStore
from pytest_d4r.support import limits
from pytest_d4r.support.files import reason, refuse_lfs_pointer
from pytest_d4r.support.text import decode_text

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Store(Protocol):
    """Names use `/` and are relative to the capture."""

    def place(self, name: str) -> str:
        """Where a user finds the file."""

    def names(self, folder: str) -> list[str]:
        """Empty if there is no such folder."""

    def blob(self, name: str, limit: int = limits.ALLOCATION_BYTES) -> Blob | None:
        """None if there is no such file."""


def read_text(store: Store, name: str) -> str | None:
    blob = store.blob(name, limits.TEXT_BYTES)
    return None if blob is None else decode_text(blob.array.tobytes(), store.place(name))


def open_blob(blob: Blob) -> BinaryIO:
    """A stream that holds little of it at a time."""
    return blob.path.open("rb") if blob.path else io.BufferedReader(_Stream(blob), BLOCK_BYTES)


class _Stream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "Buffer") -> int:
        target = np.frombuffer(memoryview(buffer), np.uint8)[: self._blob.size - self._position]
        self._blob.read_into(target, self._position)
        self._position += target.size
        return target.size


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def place(self, name: str) -> str:
        return str(self.root / name)

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"cannot list {self.place(folder)}: {reason(error)}") from None

    def blob(self, name: str, limit: int = limits.ALLOCATION_BYTES) -> Blob | None:
        path = self.root / name
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{path} is not a plain file")
            with path.open("rb", buffering=0) as stream:
                refuse_lfs_pointer(stream.read(64), path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {reason(error)}") from None
        return FileBlob(limits.check(status.st_size, limit, f"the size of {path}"), path)
