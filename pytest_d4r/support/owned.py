"""Which files are ours to delete or overwrite: those that we wrote and nobody has changed since.

A marker in the folder lists them with their digests. The shape of a name proves nothing.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.support.digests import file_digest
from pytest_d4r.support.files import leaves_folder, reason, write_atomic
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import listing

MARKER = ".d4r-files.json"
CACHE_MARKER = ".d4r-cache"
_VERSION = 1
_CACHE_MARK = b"pytest-d4r cache entry, version 1. `d4r cache` may delete this whole folder.\n"
_MARKER_BYTES = 1 << 30  # a recording has several files for each launch


class OwnedFolder:
    """Names use `/` and are relative to the folder. With no marker, nothing in it is ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_marked = os.path.isfile(path / MARKER)
        # A file has two digests while it is being replaced, so that a kill leaves it ours.
        self._digests: dict[str, tuple[str, ...]] = {}
        if self.is_marked:
            damaged = "is damaged ({}). Delete it, or name another folder."
            marker = Table.read_json(path / MARKER, damaged, _MARKER_BYTES)
            marker.check_version(_VERSION)
            files = marker.table("files")
            self._digests = {name: files.texts(name) for name in files if not leaves_folder(name)}

    def is_ours(self, name: str) -> bool:
        return name in self._digests and self._digest_of(name) in self._digests[name]

    def foreign(self) -> list[str]:
        """The files and links in the folder that somebody else added or changed."""
        return [name for name in files_under(self.path) if not self.is_ours(name)]

    def adopt(self, names: Iterable[str] | None = None) -> None:
        """Lists files as ours, by default all. Only for what the caller has just written."""
        for name in list(files_under(self.path) if names is None else names):
            self._digests[name] = (self._digest_of(name),)
        self._save()

    def conflicts(self, files: Mapping[str, bytes]) -> list[str]:
        """The names that `write` would refuse. A file with the very same bytes loses nothing."""
        return [
            name
            for name, data in files.items()
            if os.path.lexists(self.path / name)
            and self._digest_of(name) not in (_digest(data), *self._digests.get(name, ()))
        ]

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes all of them, or none if one would replace a file that is not ours."""
        if conflicts := self.conflicts(files):
            raise self.refusal(conflicts)
        new = {name: _digest(data) for name, data in files.items()}
        for name in files:
            self._digests[name] = (*self._digests.get(name, ()), new[name])
        self._save()
        for name, data in files.items():
            if self._digest_of(name) != new[name]:
                write_atomic(self.path / name, data)
            self._digests[name] = (new[name],)
        self._save()

    def remove(self) -> list[str]:
        """Deletes what is ours, and the folders that this empties. Returns the names left."""
        ours = [name for name in files_under(self.path) if self.is_ours(name)]
        if self.is_marked:
            ours.append(MARKER)  # last, so that what an interruption leaves is still ours
        for name in ours:
            try:
                (self.path / name).unlink(missing_ok=True)
            except OSError as error:
                raise UsageError(f"cannot remove {self.path / name}: {reason(error)}") from None
            with suppress(OSError):  # the first folder that holds something ends the climb
                for parent in Path(name).parents:
                    (self.path / parent).rmdir()
        self._digests = {}
        self.is_marked = False
        return list(files_under(self.path))

    def refusal(self, names: Iterable[str]) -> UsageError:
        return UsageError(
            f"{self.path} holds files that pytest-d4r did not write, or that were changed since: "
            f"{listing(sorted(names), most=8)}. Nothing was replaced. Move them away, or name "
            "another folder."
        )

    def _digest_of(self, name: str) -> str:
        path = self.path / name
        if os.path.islink(path):
            return f"link to {os.readlink(path)}"
        try:
            return file_digest(path) if os.path.isfile(path) else "not a file"
        except InputError:
            return "unreadable"

    def _save(self) -> None:
        marker = {"version": _VERSION, "files": dict(sorted(self._digests.items()))}
        write_atomic(self.path / MARKER, json.dumps(marker, indent=1) + "\n")
        self.is_marked = True


def _digest(data: bytes) -> str:
    """What `file_digest` gives for a file of these bytes."""
    return xxhash.xxh3_128_hexdigest(data)


def files_under(folder: Path, prefix: str = "") -> Iterator[str]:
    """The name of everything but folders and our marker. Links are named, not followed."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise InputError(f"cannot list {folder}: {reason(error)}") from None
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(Path(entry), f"{prefix}{entry.name}/")
        elif prefix + entry.name != MARKER:
            yield prefix + entry.name


def mark_cache(folder: Path) -> Path:
    """Makes `folder` and marks it as one entry of our cache, which `d4r cache` may delete whole.

    It is for a folder whose name we computed and whose contents tools change, such as ZLUDA's
    private cache. Never call it on a folder that the user named. Marking counts as a use.
    """
    if is_cache(folder):
        with suppress(OSError):
            os.utime(folder / CACHE_MARKER)
    else:
        write_atomic(folder / CACHE_MARKER, _CACHE_MARK)
    return folder


def is_cache(folder: Path) -> bool:
    marker = folder / CACHE_MARKER
    try:
        return not folder.is_symlink() and marker.is_file() and marker.read_bytes() == _CACHE_MARK
    except OSError:
        return False
