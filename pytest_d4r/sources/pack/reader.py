"""A pack of either version, as a `Store`."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from pytest_d4r.errors import InputError
from pytest_d4r.model import Blob
from pytest_d4r.sources.pack import layout
from pytest_d4r.sources.pack.blob import PackedBlob
from pytest_d4r.sources.pack.frames import PackFile, blaming, damaged
from pytest_d4r.sources.pack.layout import Content, Piece
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import refuse_lfs_pointer
from pytest_d4r.support.threads import map_slices

_THREAD_STEP = 2  # blocks


class Archive(Protocol):
    """One version of the format."""

    @property
    def files(self) -> Collection[str]: ...

    def blob(self, name: str, limit: int) -> Blob: ...

    def contents_name(self, name: str) -> str:
        """From the index alone. Two files with other contents never share one."""

    def verify(self) -> None:
        """Raises unless each file is as it was packed."""

    def close(self) -> None: ...


class PackStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive = _open(path)
        self._folders: dict[str, set[str]] = defaultdict(set)
        for name in self._archive.files:
            if not layout.is_safe_name(name):
                raise damaged(path, f"it names {name!r}, which is no place in a capture")
            self._list(name)
        if both := self._folders.keys() & self._archive.files:
            raise damaged(path, f"{min(both)!r} is both a file and a folder")

    def _list(self, name: str) -> None:
        while name:
            name, _, last = name.rpartition("/")
            is_listed = name in self._folders
            self._folders[name].add(last)
            if is_listed:
                break

    @property
    def files(self) -> list[str]:
        """The name of each. Those that end with `/` are empty folders."""
        return sorted(self._archive.files)

    @property
    def digest(self) -> str:
        """Of every file's name and contents."""
        return digest(*(f"{name} {self._archive.contents_name(name)}" for name in self.files))

    def __contains__(self, name: str) -> bool:
        return name in self._archive.files

    def place(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self, folder: str) -> list[str]:
        return [name for name in self._folders.get(folder, ()) if name]

    def blob(self, name: str, limit: int = limits.ALLOCATION_BYTES) -> Blob | None:
        return self._archive.blob(name, limit) if name in self._archive.files else None

    def verify(self) -> None:
        self._archive.verify()

    def close(self) -> None:
        """Windows cannot move a file that is open."""
        self._archive.close()


def _open(path: Path) -> Archive:
    with blaming(path), path.open("rb") as stream:
        start = stream.read(64)
    refuse_lfs_pointer(start, path)
    version = layout.version_of(start)
    if version is None:
        from pytest_d4r.sources.pack.zipped import ZipArchive

        return ZipArchive(path)
    if version > layout.VERSION:
        raise InputError(
            f"{path} is a pack of version {version}, and this pytest-d4r reads up to version "
            f"{layout.VERSION}. Upgrade pytest-d4r."
        )
    return BlockArchive(path)


class BlockArchive:
    """Version 2. Opening it reads the indexes alone."""

    def __init__(self, path: Path) -> None:
        self._pack = PackFile(path)
        with blaming(path):
            self.files = self._pack.files(self._pack.newest_index())
        self._sound_contents: set[Content] = set()
        self._sound_blocks: set[Piece] = set()

    def blob(self, name: str, limit: int) -> Blob:
        content = self.files[name]
        place = f"{self._pack.path}/{name}"
        limits.check(content.size, limit, f"the size of {place}")
        with blaming(place):
            table = self._pack.table(content)
            if content not in self._sound_contents:
                self._check(layout.decode_table(table, content.size))
                self._sound_contents.add(content)
        return PackedBlob(content.size, table, self._pack, name)

    def contents_name(self, name: str) -> str:
        # For a long file it is the digest of its table, which holds those of its blocks.
        return self.files[name].piece.digest.hex()

    def _check(self, blocks: list[Piece]) -> None:
        """A device may never ask for a block that it holds from an earlier launch.

        Damage is therefore looked for here, so that a launch fails the same way in any order.
        """
        unchecked = sorted(set(blocks) - self._sound_blocks)

        def check(part: slice) -> None:
            for piece in unchecked[part]:
                self._pack.frame(piece)

        map_slices(check, len(unchecked), _THREAD_STEP)
        self._sound_blocks.update(unchecked)

    def verify(self) -> None:
        for name in self.files:
            self.blob(name, layout.LARGEST_FILE)

    def close(self) -> None:
        self._pack.close()
