"""From a capture to a pack, and back. Neither needs a device."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.model import Blob
from pytest_d4r.sources.capture.store import PACK_NAME, FolderStore, Store
from pytest_d4r.sources.pack.layout import LARGEST_FILE
from pytest_d4r.sources.pack.reader import PackStore
from pytest_d4r.sources.pack.writer import PackWriter
from pytest_d4r.support import progress
from pytest_d4r.support.files import cannot_write, lies_in, reason, staged_folder


class Totals(NamedTuple):
    files: int
    size: int


def pack(store: Store, folder: Path) -> Totals:
    """Every file of the store, whether or not a launch needs it."""
    if isinstance(store, FolderStore):
        names = list(_walk(store, "", parents=()))
    else:
        assert isinstance(store, PackStore)
        names = store.files
    sizes = []
    first_names: dict[object, str] = {}
    with _new_folder(folder) as scratch:
        with PackWriter(scratch / PACK_NAME) as writer:
            for name in names:
                if name.endswith("/"):
                    writer.write(name, b"")
                    continue
                blob = _blob(store, name)
                sizes.append(blob.size)
                first = first_names.setdefault(_inode(blob) or name, name)
                if first == name:
                    writer.write(name, blob)
                else:
                    writer.repeat(name, first)
        # The user may well delete the source next.
        with closing(PackStore(scratch / PACK_NAME)) as written:
            written.verify()
    return Totals(len(sizes), sum(sizes))


def unpack(store: PackStore, folder: Path) -> Totals:
    names = [name for name in store.files if not name.endswith("/")]
    size = sum(_blob(store, name).size for name in names)
    with _new_folder(folder) as scratch:
        if size > (free := shutil.disk_usage(scratch).free):
            raise UsageError(
                f"{store.path} holds {size:,} bytes, and {folder} has room for {free:,}. "
                "Name another place, or replay the pack as it is."
            )
        for name in store.files:
            try:
                _unpack_file(store, name, scratch)
            except (OSError, ValueError) as error:
                raise cannot_write(folder / name, error) from None
    return Totals(len(names), size)


def _unpack_file(store: PackStore, name: str, folder: Path) -> None:
    path = folder / name
    if name.endswith("/"):
        path.mkdir(parents=True, exist_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as stream:  # two names may be one where case does not count
        for block in _blob(store, name).blocks():
            stream.write(block.data)


def _blob(store: Store, name: str) -> Blob:
    if (blob := store.blob(name, LARGEST_FILE)) is None:
        raise InputError(
            f"{store.place(name)} is a link that leads nowhere, or was just removed. Mend or "
            "remove it."
        )
    return blob


def _inode(blob: Blob) -> tuple[int, int] | None:
    """The same for all links to one file, which then need only one reading."""
    if not blob.path:
        return None
    try:
        status = blob.path.stat()
    except OSError as error:
        raise InputError(f"cannot read {blob.path}: {reason(error)}") from None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def _walk(store: FolderStore, prefix: str, parents: tuple[str, ...]) -> Iterator[str]:
    """Links are followed, as a replay follows them."""
    real = os.path.realpath(store.root / prefix)
    if real in parents:
        raise InputError(f"{store.place(prefix)} is a link to a folder that holds it. Remove it.")
    names = sorted(store.names(prefix))
    if prefix and not names:
        yield prefix  # an empty launch folder is an error, which must not vanish
    for name in names:
        path = store.root / prefix / name
        if path.is_symlink() and not lies_in(path, store.root):
            progress.show(f"{path} leads out of the capture, to {os.path.realpath(path)}.")
        if path.is_dir():
            yield from _walk(store, f"{prefix}{name}/", (*parents, real))
        else:
            yield prefix + name


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    _refuse_used(folder)
    with staged_folder(folder) as scratch:
        yield scratch
        _refuse_used(folder)  # a file may have come in the meantime


def _refuse_used(folder: Path) -> None:
    if os.path.exists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name a new folder.")
    if FolderStore(folder).names(""):
        raise UsageError(f"{folder} is not empty, and stays as it is. Name a new folder.")
