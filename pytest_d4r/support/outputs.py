"""The one rule against overwriting.

No output lies in an input, and what stands in an output's place is replaced only if it shows that
it is ours. Anything else is refused, or first kept as `.NAME.kept-N`. A name proves nothing:

- A single file, such as a report, shows it by how it starts (`Output`, `claim`).
- The files of a folder show it by their digests, in a marker beside them (`OwnedFolder`).
- An entry of our cache, which tools change, shows it by a marker alone (`mark_cache`).
"""

import json
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from pytest_d4r.errors import D4rError, InputError, UsageError
from pytest_d4r.support import progress
from pytest_d4r.support.digests import file_digest
from pytest_d4r.support.files import (
    keeping_place,
    leaves_folder,
    lies_in,
    reason,
    write_atomic,
    write_output,
)
from pytest_d4r.support.programs import program_kind
from pytest_d4r.support.schema import Schema, read_json
from pytest_d4r.support.text import listing

MARKER = ".d4r-files.json"
CACHE_MARKER = ".d4r-cache"
_VERSION = 1
_CACHE_MARK = b"pytest-d4r cache entry, version 1. `d4r cache` may delete this whole folder.\n"
_MARKER_BYTES = 1 << 30  # a recording has several files for each launch
_HEAD_BYTES = 1024
# Naming one of these as an output is surely a slip, so no copy makes up for it.
_SOURCE_SUFFIXES = frozenset(
    {".py", ".toml", ".ini", ".cfg", ".yml", ".yaml", ".ptx", ".cu", ".cuh", ".h", ".hpp", ".c"}
    | {".cpp", ".hip", ".bin", ".npy", ".dll", ".so", ".d4rpack"}
)


@dataclass(frozen=True)
class Output:
    """A file or a folder that the user named for us to write."""

    option: str  # as in `--d4r-json`
    path: Path
    head: bytes | None = None  # a pattern for how our own file starts; None for a folder
    blank: Callable[[], bytes] = bytes  # what stands in the file until the command has ended

    @property
    def is_file(self) -> bool:
        return self.head is not None and is_plain_file(self.path)

    @property
    def is_ours(self) -> bool:
        return self.is_file and bool(re.match(self.head or b"", _head(self.path)))


def claim(outputs: Sequence[Output], inputs: Collection[Path]) -> list[str]:
    """Makes way for all of them, or raises. Returns a remark for each file that was kept."""
    blank_old(outputs, inputs)
    options: dict[str, str] = {}
    for output in outputs:
        path = output.path
        refuse_inside(path, inputs, output.option)
        if output.head is None:
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if not nearest.is_dir():
                raise UsageError(f"{output.option} takes a folder, and {nearest} is a file")
        other = options.setdefault(os.path.realpath(path), output.option)
        if other != output.option and (path.is_file() or not path.exists()):
            raise UsageError(f"{other} and {output.option} both name {path}. Give each its own.")
    others = [output for output in outputs if output.is_file and not output.is_ours]
    foreign = [output for output in others if _head(output.path).strip()]
    for output in foreign:
        if output.path.suffix.lower() in _SOURCE_SUFFIXES or program_kind(output.path):
            raise UsageError(f"{output.option} would replace {output.path}. Name another file.")
    remarks = [
        f"{each.path} was not from {each.option}. What it held is now in {_keep_copy(each.path)}"
        for each in foreign
    ]
    for output in others:
        write_output(output.path, output.blank())
    return remarks


def blank_old(outputs: Iterable[Output], inputs: Collection[Path] = ()) -> None:
    """Whatever ends this command, no earlier one's result is left to be read as its own.

    It takes only what surely is ours, so it is safe before any option has been checked.
    """
    troubles = []
    for output in outputs:
        try:
            if output.is_ours and not any(lies_in(output.path, each) for each in inputs):
                blank = output.blank()
                if _head(output.path, len(blank) + 1) != blank:
                    write_output(output.path, blank)
        except D4rError as error:  # the others must not stay for this one's sake
            troubles.append(error)
    if troubles:
        raise troubles[0]


def refuse_inside(output: Path, inputs: Iterable[Path], option: str) -> None:
    """`option` is how the user named the output, as in `--d4r-json`."""
    for each in inputs:
        if lies_in(output, each):
            relation = "lies in" if os.path.isdir(each) else "is"
            raise UsageError(
                f"{option}: {output} {relation} the input {each}, which stays as it is. "
                "Name another place."
            )


def is_plain_file(path: Path) -> bool:
    """A stream such as /dev/stdout keeps all that it is sent, even when it leads to a file."""
    return (
        path.is_file()
        and not path.is_relative_to("/dev")
        and not path.is_relative_to("/proc/self/fd")
    )


def _head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        raise UsageError(f"cannot read {path}, so it is not replaced: {reason(error)}") from None


def _keep_copy(path: Path) -> Path:
    """Of a file that is about to be written through. The copy is as private as the file."""
    kept = keeping_place(path)
    write_atomic(kept, _head(path, -1), stat.S_IMODE(path.stat().st_mode))
    return kept


def set_aside(path: Path) -> None:
    """Renames what may hold a user's work, and says so."""
    kept = keeping_place(path)
    try:
        path.rename(kept)
    except OSError as error:
        raise UsageError(f"cannot move {path} aside: {reason(error)}") from None
    progress.show(f"{path} may hold edits of yours, so it is kept as {kept.name}")


def write_product(path: Path, data: bytes) -> None:
    """For a file that the user named and may go on to edit, such as compiled PTX."""
    if os.path.exists(path) and not is_plain_file(path):
        write_output(path, data)
        return
    real = Path(os.path.realpath(path))
    folder = OwnedFolder(real.parent)
    if folder.conflicts({real.name: data}):
        progress.show(f"{path} may hold edits of yours, so it is kept as {_keep_copy(path)}")
    write_output(path, data)
    folder.adopt([real.name])


class _Marker(Schema):
    version: int
    files: dict[str, tuple[str, ...]] = {}


class OwnedFolder:
    """Names use `/` and are relative to the folder. With no marker, nothing in it is ours."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_marked = os.path.isfile(path / MARKER)
        # A file has two digests while it is being replaced, so that a kill leaves it ours.
        self._digests: dict[str, tuple[str, ...]] = {}
        if self.is_marked:
            marker = read_json(
                path / MARKER,
                _Marker,
                version=_VERSION,
                limit=_MARKER_BYTES,
                if_damaged="Delete it, or name another folder.",
            )
            self._digests = {
                name: digests for name, digests in marker.files.items() if not leaves_folder(name)
            }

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

    def write(self, files: Mapping[str, bytes], *, keeps: bool = False) -> None:
        """Writes all or none. A file in the way is refused, or with `keeps` set aside."""
        conflicts = self.conflicts(files)
        if conflicts and not keeps:
            raise self.refusal(conflicts)
        for name in conflicts:
            set_aside(self.path / name)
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
