"""Reading text as users save it, and writing files whole or not at all."""

import codecs
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.support import limits

if TYPE_CHECKING:
    from typing_extensions import Buffer

_LFS_POINTER = b"version https://git-lfs"


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if data[1:4:2] == b"\0\0" and all(data[0:4:2]):
        return data.decode("utf-16-le", "replace")
    return data.decode("utf-8-sig", "replace")


def refuse_lfs_pointer(head: bytes, name: object) -> None:
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def read_bytes(path: Path, limit: int = limits.TEXT_BYTES) -> bytes:
    try:
        limits.check(path.stat().st_size, limit, f"the size of {path}")
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from None
    refuse_lfs_pointer(data, path)
    return data


def read_text(path: Path, limit: int = limits.TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit))


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def safe_name(text: str, longest: int = 150) -> str:
    """One harmless path component, whatever a capture called its kernel."""
    return re.sub(r"[^A-Za-z0-9_.+=-]|^\.", "_", text)[:longest] or "_"


def leaves_folder(name: str) -> bool:
    """Whether a name is absolute or climbs upward, on Linux or on Windows."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts


def user_path(text: str, base: Path) -> Path:
    """A path as typed. Backslashes are separators, unless a file really has one in its name."""
    path = base / os.path.expanduser(text)
    if "\\" in text and not os.path.lexists(path):
        path = base / text.replace("\\", "/")
    return Path(os.path.abspath(path))


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(6)}.partial")


def write_atomic(path: Path, data: "str | Buffer") -> None:
    scratch = _scratch_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            scratch.write_bytes(data.encode("utf-8", "replace") if isinstance(data, str) else data)
            os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {reason(error)}") from None


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that takes the place of `path` once the block ends without an error."""
    scratch, retired = _scratch_beside(path), _scratch_beside(path)
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {reason(error)}") from None
    try:
        yield scratch
        try:
            if not _exchange(scratch, path):
                if path.exists():
                    os.replace(path, retired)
                os.replace(scratch, path)
        except OSError as error:
            raise UsageError(f"cannot replace {path}: {reason(error)}") from None
    finally:
        if retired.exists() and not path.exists():
            os.replace(retired, path)
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(retired, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Linux can swap two folders in one step, so that no kill finds neither in place."""
    import ctypes

    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return swap is not None and not swap(
        here, os.fsencode(first), here, os.fsencode(second), exchange
    )


def cache_root(chosen: Path | None = None) -> Path:
    from platformdirs import user_cache_path

    return chosen or Path(os.environ.get("D4R_CACHE_DIR") or user_cache_path("pytest-d4r"))
