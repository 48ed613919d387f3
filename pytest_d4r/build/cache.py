"""A content-addressed cache of build products. An entry is one file, so it is whole or absent."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgpack

from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import cache_root, write_atomic
from pytest_d4r.support.locks import exclusive

_FOLDER = "builds-v1"
_SUFFIX = ".entry"
_SEAL_BYTES = 32


@dataclass(frozen=True)
class Product:
    files: Mapping[str, bytes]
    depends: Iterable[Path] = ()  # what the tool read, or would have read had it existed


class BuildCache:
    def __init__(self, cache_dir: Path | None) -> None:
        self.folder = cache_root(cache_dir) / _FOLDER

    def get(self, key: Iterable[str | bytes], make: Callable[[], Product]) -> Mapping[str, bytes]:
        path = self.folder / (digest(*key) + _SUFFIX)
        if (files := _read(path)) is not None:
            return files
        with exclusive(path.with_suffix(".lock")):
            if (files := _read(path)) is not None:
                return files
            started = time.time_ns()
            product = make()
            depends = {os.fsencode(file): _state(file) for file in product.depends}
            # A file edited during the build may not be what the tool read.
            if not any(_changed_since(file, started) for file in depends):
                body = msgpack.packb({"depends": depends, "files": dict(product.files)})
                write_atomic(path, digest(body).encode() + body)
            return product.files


def _read(path: Path) -> Mapping[str, bytes] | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if digest(data[_SEAL_BYTES:]).encode() != data[:_SEAL_BYTES]:
        return None
    entry = msgpack.unpackb(data[_SEAL_BYTES:])
    if any(_state(file) != state for file, state in entry["depends"].items()):
        return None
    with suppress(OSError):
        os.utime(path)  # pruning goes by last use
    files: Mapping[str, bytes] = entry["files"]
    return files


def _state(file: Path | bytes) -> str:
    try:
        with open(file, "rb", buffering=0) as stream:
            return digest(stream.read())
    except OSError:
        return "absent"


def _changed_since(file: bytes, moment: int) -> bool:
    try:
        return moment < os.stat(file).st_mtime_ns <= time.time_ns()
    except OSError:
        return False


@dataclass(frozen=True)
class Stored:
    kind: str
    path: Path
    size: int
    last_used: float

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)


_KINDS = {
    "builds": f"{_FOLDER}/*{_SUFFIX}",
    "ZLUDA caches": "zluda/*",
    "bisect builds": "bisect/*",
    "texture folders": "textures/*",
    "log indexes": "logs/*.json",
    "notes between workers": "runs/*",
    "leftovers": "*/.*.partial",
}


def stored(cache_dir: Path | None) -> Iterator[Stored]:
    """Everything that we keep under the cache folder, and nothing else that is there."""
    for kind, pattern in _KINDS.items():
        for path in cache_root(cache_dir).glob(pattern):
            if (kind == "leftovers") == path.name.startswith(".") and _is_ours(path.name):
                with suppress(OSError):
                    files = [each.lstat() for each in (path, *path.rglob("*"))]
                    size, used = sum(f.st_size for f in files), max(f.st_mtime for f in files)
                    yield Stored(kind, path, size, used)


def _is_ours(name: str) -> bool:
    stem = name.lstrip(".").partition(".")[0]
    return len(stem) >= 12 and not stem.strip("0123456789abcdef")


def prune(cache_dir: Path | None, days: float, max_bytes: float) -> list[Stored]:
    """Removes what was not used for `days`, then the oldest until `max_bytes` are left."""
    removed, kept_bytes, oldest = [], 0, time.time() - days * 86_400
    for each in sorted(stored(cache_dir), key=lambda each: -each.last_used):
        kept_bytes += each.size
        if each.last_used < oldest or kept_bytes > max_bytes:
            each.remove()
            removed.append(each)
    return removed
