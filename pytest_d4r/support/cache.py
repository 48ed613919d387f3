"""The cache folder: build products by content, and pruning of all that we keep there.

An entry is one file, so it is whole or absent. It records what its build depended on, and is served
only while all of that is as it was. The folder may hold a user's files too, so pruning takes only
what shows by its contents that we made it.
"""

import os
import re
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypedDict

import msgpack

from pytest_d4r.errors import UsageError
from pytest_d4r.support.digests import digest, stamp
from pytest_d4r.support.files import cache_root, default_cache_root, reason, write_atomic
from pytest_d4r.support.locks import exclusive
from pytest_d4r.support.outputs import CACHE_MARKER, is_cache
from pytest_d4r.support.programs import ELF_HEAD

_ABSENT = "absent"


@dataclass(frozen=True)
class Depends:
    """Paths keep the tool's spelling: `link/../a.h` is not `a.h`, and `a.h` follows the cwd."""

    read: frozenset[str] = frozenset()  # their contents count
    sought: frozenset[str] = frozenset()  # programs, and places where a file may have been sought
    is_complete: bool = True  # if not, nothing can show that the product is fresh

    def __or__(self, other: "Depends") -> "Depends":
        return Depends(
            read=self.read | other.read,
            sought=self.sought | other.sought,
            is_complete=self.is_complete and other.is_complete,
        )


class Observation(TypedDict):
    """How a build's files stood when it ended. Paths are bytes, so any name can be stored."""

    digests: dict[bytes, str]
    stamps: dict[bytes, str]
    absent: dict[bytes, list[bytes]]  # by folder, so that one listing checks many names


def observe(depends: Depends, started: int) -> Observation | None:
    """None unless this is surely the state that a build begun at `started` (in ns) saw."""
    if not depends.is_complete:
        return None
    digests = {os.fsencode(path): _digest(os.fsencode(path)) for path in depends.read}
    present, absent = _present_and_absent(depends.sought - depends.read)
    stamps = {path: stamp(path) for path in present}
    # These come after the reading above, so that no edit falls between the two.
    if _ABSENT in digests.values() or _any_changed([*digests, *stamps], started):
        return None
    return Observation(digests=digests, stamps=stamps, absent=absent)


def is_fresh(state: Observation) -> bool:
    return (
        all(_digest(path) == known for path, known in state["digests"].items())
        and all(stamp(path) == known for path, known in state["stamps"].items())
        and not any(_holds_any(folder, names) for folder, names in state["absent"].items())
    )


def _digest(path: bytes) -> str:
    try:
        with open(path, "rb", buffering=0) as stream:
            return digest(stream.read())
    except OSError:
        return _ABSENT


def _present_and_absent(paths: Iterable[str]) -> tuple[list[bytes], dict[bytes, list[bytes]]]:
    """The files that exist, and for the rest the first name on the way that does not."""
    exists = cache(os.path.lexists)
    present = []
    absent: dict[bytes, set[bytes]] = defaultdict(set)
    for path in map(os.fsencode, paths):
        folder, name = os.path.split(path)
        if exists(folder or b".") and os.path.lexists(path):
            if not os.path.isdir(path):  # a compiler passes over a folder with a header's name
                present.append(path)
            continue
        while folder and name and not exists(folder):
            folder, name = os.path.split(folder)
        absent[folder or b"."].add(name)
    return present, {folder: sorted(names) for folder, names in absent.items()}


def _holds_any(folder: bytes, names: list[bytes]) -> bool:
    try:
        # Some file systems ignore letter case, so the listing only narrows the search.
        listed = {name.lower() for name in os.listdir(folder)}
        names = [name for name in names if name.lower() in listed]
    except OSError:
        pass
    return any(os.path.lexists(os.path.join(folder, name)) for name in names)


def _any_changed(files: Iterable[bytes], moment: int) -> bool:
    """Whether a file, or a link or folder on the way to it, was written or swapped since."""
    ways = set()
    for file in files:
        while file not in ways:
            ways.add(file)
            file = os.path.dirname(file)
    return any(_changed(path, moment) for path in ways if os.path.exists(path))


def _changed(path: bytes, moment: int) -> bool:
    try:
        own = os.lstat(path)
        target = os.stat(path)
    except OSError:
        return True
    if stat.S_ISLNK(own.st_mode) and own.st_ctime_ns > moment:
        return True
    if stat.S_ISDIR(target.st_mode):
        # A new file in a folder sets both its times. Moving the folder sets the ctime alone.
        return target.st_ctime_ns > max(moment, target.st_mtime_ns)
    # The ctime also shows a file that was moved or copied in with its old date. On Windows it is
    # the time of creation, so an edit shows in the mtime alone.
    return target.st_ctime_ns > moment or (os.name == "nt" and target.st_mtime_ns > moment)


# Version 1 did not record all that a compiler sought, so none of its entries is served.
_FOLDER = "builds-v2"
_SEAL_BYTES = 32


@dataclass(frozen=True)
class Product:
    files: Mapping[str, bytes]
    depends: Depends = field(default_factory=Depends)


class BuildCache:
    def __init__(self, cache_dir: Path | None) -> None:
        self.folder = cache_root(cache_dir) / _FOLDER

    def get(self, key: Iterable[str | bytes], make: Callable[[], Product]) -> Mapping[str, bytes]:
        """The cached files if they are fresh, else those that `make` builds."""
        path = self.folder / f"{digest(*key)}.entry"
        if (files := _read(path)) is not None:
            return files
        with exclusive(path.with_suffix(".lock")):
            # Another process may have built it while we waited for the lock.
            if (files := _read(path)) is not None:
                return files
            started = time.time_ns()
            product = make()
            if state := observe(product.depends, started):
                body = msgpack.packb({"state": state, "files": dict(product.files)})
                write_atomic(path, digest(body).encode() + body)
            return product.files


def unseal(path: Path) -> bytes | None:
    """An entry starts with the digest of the rest, which shows that it is whole and ours."""
    try:
        with path.open("rb") as stream:
            seal = stream.read(_SEAL_BYTES)
            body = stream.read()
    except OSError:
        return None
    return body if digest(body).encode() == seal else None


def _read(path: Path) -> Mapping[str, bytes] | None:
    if (body := unseal(path)) is None:
        return None
    entry = msgpack.unpackb(body)
    if not is_fresh(entry["state"]):
        return None
    with suppress(OSError):
        os.utime(path)  # pruning goes by last use
    files: Mapping[str, bytes] = entry["files"]
    return files


_KINDS = {
    "builds": "builds-v[12]/*.entry",
    "ZLUDA caches": "zluda/*",
    "bisect builds": "bisect/*",
    "texture folders": "textures/*",
    "capture libraries": "hook/*.so",
    "log indexes": "logs/*",
    "notes between workers": "runs/*",
    "leftovers": "*/.*.partial",
}
_OUR_NAMES = re.compile(r"[0-9a-f]{12,}(\.\w+)?")
_HOOK_NAME = re.compile(r"(?P<tag>d4r_[0-9a-f]{16})-\w+\.so")
_LEFTOVER = re.compile(r"\.[0-9a-f]{12}\.partial")


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Path
    size: int
    last_used: float
    is_ours: bool  # if not, it only has a name like ours, and stays

    def remove(self) -> None:
        try:
            if self.path.is_dir():
                # The marker goes last, so that a removal that is cut short can be done again.
                for each in list(self.path.iterdir()):
                    if each.name != CACHE_MARKER:
                        _remove(each)
            _remove(self.path)
        except OSError as error:
            raise UsageError(f"cannot remove {self.path}: {reason(error)}") from None


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):  # another prune was quicker
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def stored(cache_dir: Path | None) -> Iterator[CacheEntry]:
    root = cache_root(cache_dir)
    # The first release marked nothing. Its entries are known only in the folder that is all ours.
    is_private = root == default_cache_root()
    for kind, pattern in _KINDS.items():
        for path in sorted(root.glob(pattern)):
            if path.is_symlink():
                continue
            if kind != "leftovers" and _LEFTOVER.fullmatch(path.name):
                continue  # it is listed once, as a leftover
            is_marked = _is_marked(kind, path)
            if not (is_marked or _is_named_like_ours(kind, path)):
                continue
            try:
                files = [each.lstat() for each in (path, *path.rglob("*"))]
            except OSError:  # another process is removing it
                continue
            yield CacheEntry(
                kind=kind,
                path=path,
                size=sum(each.st_size for each in files),
                last_used=max(each.st_mtime for each in files),
                is_ours=is_marked or is_private,
            )


def _is_marked(kind: str, path: Path) -> bool:
    """Whether its contents show that we made it."""
    if is_cache(path):
        return True
    if kind == "builds":
        return unseal(path) is not None
    return kind == "capture libraries" and _is_hook_library(path)


def _is_hook_library(path: Path) -> bool:
    """`d4r capture` compiles a digest of the library's sources into it, and names it after that."""
    name = _HOOK_NAME.fullmatch(path.name)
    if not name or not path.is_file():
        return False
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return data.startswith(ELF_HEAD) and name["tag"].encode() in data


def _is_named_like_ours(kind: str, path: Path) -> bool:
    if kind == "capture libraries":
        return False  # no release made one without its mark
    names = _LEFTOVER if kind == "leftovers" else _OUR_NAMES
    return bool(names.fullmatch(path.name))


def prune(cache_dir: Path | None, days: float, max_bytes: float) -> list[CacheEntry]:
    """Removes what was not used for `days`, then the oldest until `max_bytes` are left."""
    ours = [each for each in stored(cache_dir) if each.is_ours]
    oldest = time.time() - days * 86_400
    removed = []
    kept_bytes = 0
    for each in sorted(ours, key=lambda each: each.last_used, reverse=True):
        kept_bytes += each.size
        if each.last_used < oldest or kept_bytes > max_bytes:
            each.remove()
            removed.append(each)
    return removed
