"""A capture's files, in a folder or in a pack.

A capture may be a stranger's, so nothing is read through it but plain files that really lie in it.
A pack holds no links. In a folder, every file's real path is checked before it is opened.
"""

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
from pytest_d4r.support.files import leaves_folder, plain_size, reason, refuse_lfs_pointer
from pytest_d4r.support.text import decode_text

if TYPE_CHECKING:
    from typing_extensions import Buffer

LINK_FOLDERS = "D4R_ALLOW_LINKS_INTO"
_JUNCTION_TAG = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT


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
        """Links are followed, as this may yet turn out to be a folder of links to captures."""
        try:
            return os.listdir(self.root / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"cannot list {self.place(folder)}: {reason(error)}") from None

    def blob(self, name: str, limit: int = limits.ALLOCATION_BYTES) -> Blob | None:
        self.confine(name)
        return file_blob(self.root / name, limit)

    def confine(self, name: str) -> None:
        """Raises if `name`, or a link on the way to it, leads out of the capture or nowhere."""
        if leaves_folder(name) or "\0" in name:
            raise InputError(f"{self.root} names {name!r}, which is outside the capture")
        path = str(self.root)
        for part in name.split("/"):
            path = os.path.join(path, part)
            if _is_link(path):
                self._check_link(Path(path))

    def _check_link(self, link: Path) -> None:
        allowed = filter(None, os.environ.get(LINK_FOLDERS, "").split(os.pathsep))
        target = Path(os.path.realpath(link))
        folders = (str(self.root), *map(os.path.expanduser, allowed))
        if not any(target.is_relative_to(os.path.realpath(folder)) for folder in folders):
            raise InputError(
                f"{link} is a link that leads outside the capture, to {os.readlink(link)}. Copy "
                f"the data into the capture. If you made the link yourself, name the folder that "
                f"it leads into in {LINK_FOLDERS}."
            )
        if not os.path.exists(target):
            raise InputError(f"{link} is a link that leads nowhere. Mend or remove it.")


def _is_link(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    # On Windows a junction is a link too, and only its tag shows that.
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION_TAG


def file_blob(path: Path, limit: int = limits.ALLOCATION_BYTES) -> Blob | None:
    """Follows any link, so it is for a file that the user named. None if there is none."""
    try:
        size = plain_size(path)
        with path.open("rb", buffering=0) as stream:
            refuse_lfs_pointer(stream.read(64), path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from None
    return FileBlob(limits.check(size, limit, f"the size of {path}"), path)
