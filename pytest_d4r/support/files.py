"""Reading files, and writing them whole or not at all."""

import errno
import itertools
import os
import re
import secrets
import select
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.support import limits

if TYPE_CHECKING:
    from typing_extensions import Buffer

_LFS_POINTER = b"version https://git-lfs"
PIPE_PATIENCE = 10.0  # seconds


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


def plain_size(path: Path) -> int:
    """Call it before opening a stranger's file: a pipe would hang, and a device has no end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a plain file")
    return status.st_size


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
    return path.parent / f".{secrets.token_hex(6)}.partial"


def _encoded(data: "str | Buffer") -> "Buffer":
    return data.encode("utf-8", "replace") if isinstance(data, str) else data


def cannot_write(path: Path, error: Exception) -> UsageError:
    for parent in path.parents:
        if os.path.lexists(parent) and not os.path.isdir(parent):
            return UsageError(f"cannot write {path}: {parent} is not a folder. Name another place.")
    return UsageError(f"cannot write {path}: {reason(error)}")


def write_atomic(path: Path, data: "str | Buffer", mode: int | None = None) -> None:
    """For a file whose name we chose. Whatever stands at `path` is replaced."""
    try:
        _replace(path, _encoded(data), mode)
    except (OSError, ValueError) as error:
        raise cannot_write(path, error) from None


def _replace(path: Path, data: "Buffer", mode: int | None = None) -> None:
    scratch = _scratch_beside(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with scratch.open("xb") as stream:
            if mode is not None:
                scratch.chmod(mode)  # before the data, which may be private
            stream.write(data)
        os.replace(scratch, path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_output(path: Path, data: "str | Buffer") -> None:
    """For a file that the user named. A link, a pipe or a device stays what it is."""
    try:
        _write_through(path, _encoded(data))
    except (OSError, ValueError) as error:
        raise cannot_write(path, error) from None


def _write_through(path: Path, data: "Buffer") -> None:
    try:
        status = path.stat()
    except FileNotFoundError:
        _replace(Path(os.path.realpath(path)), data)
        return
    if (descriptor := _own_stream(status)) is not None:
        # /dev/stdout may lead to a log file, and replacing that would lose the rest of the log.
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
    elif stat.S_ISREG(status.st_mode):
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        _replace(Path(os.path.realpath(path)), data, stat.S_IMODE(status.st_mode))
    elif stat.S_ISFIFO(status.st_mode) and sys.platform != "win32":
        _write_pipe(path, data)
    else:
        path.write_bytes(data)


def _own_stream(status: os.stat_result) -> int | None:
    """The descriptor of our standard output or error, if that is the file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            # Windows gives every device and pipe the inode 0.
            if status.st_ino and os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None


def _write_pipe(path: Path, data: "Buffer") -> None:
    unread = TimeoutError(f"it is a pipe, and nothing read from it for {PIPE_PATIENCE:g} s")
    deadline = time.monotonic() + PIPE_PATIENCE
    while True:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            break
        except OSError as error:
            if error.errno != errno.ENXIO:  # ENXIO means that there is no reader yet
                raise
        if time.monotonic() > deadline:
            raise unread
        time.sleep(0.02)
    try:
        rest = memoryview(data).cast("B")
        while rest:
            _, writable, _ = select.select([], [descriptor], [], PIPE_PATIENCE)
            if not writable:
                raise unread
            with suppress(BlockingIOError):
                written = os.write(descriptor, rest)
                rest = rest[written:]
    finally:
        os.close(descriptor)


def lies_in(path: Path, place: Path) -> bool:
    """Whether `path` is `place` or lies in it, by any link or spelling."""
    real = Path(os.path.realpath(path))
    if real.is_relative_to(os.path.realpath(place)):
        return True
    # A hard link, a second mount or another letter case gives one file two real paths.
    for each in (real, *real.parents):
        with suppress(OSError, ValueError):
            if each.samefile(place) and each.stat().st_ino:
                return True
    return False


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that takes the place of `path` once the block ends without an error."""
    path = Path(os.path.realpath(path))  # a link to the folder stays a link
    scratch = _scratch_beside(path)
    retired = None
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise cannot_write(path, error) from None
    try:
        yield scratch
        try:
            if path.is_dir():
                shutil.copymode(path, scratch)
                # A kill between these renames leaves the old folder whole, where kept files go.
                retired = keeping_place(path)
                os.replace(path, retired)
            os.replace(scratch, path)
        except OSError as error:
            raise UsageError(f"cannot replace {path}: {reason(error)}") from None
    finally:
        if retired and retired.exists():
            # It goes back if the new folder is not in place, and otherwise away with the scratch.
            with suppress(OSError):
                os.replace(retired, path if scratch.exists() else scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def keeping_place(path: Path) -> Path:
    """A free name beside `path`. It is hidden, so that no search finds a twin."""
    names = (path.with_name(f".{path.name}.kept-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def cache_root(chosen: Path | None = None) -> Path:
    return chosen or Path(os.environ.get("D4R_CACHE_DIR") or default_cache_root())


def default_cache_root() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("pytest-d4r")
