"""The launches that a folder holds outputs of: a capture, dumps alone, or a runner's files."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from pytest_d4r.errors import InputError, UnprovenError, UsageError
from pytest_d4r.model import (
    ELEMENTS,
    Allocation,
    Blob,
    Launch,
    Module,
    Pointer,
    Region,
    Sampler,
    Surface,
    Texture,
)
from pytest_d4r.run.cases import Inputs
from pytest_d4r.sources.capture.d4r_layout import NAME_LENGTH, Dump, image_shape, index_dumps
from pytest_d4r.sources.capture.facts import Facts
from pytest_d4r.sources.capture.folder import (
    Capture,
    Entry,
    NoLaunches,
    absent_path,
    find_captures,
    folder_listing,
)
from pytest_d4r.sources.capture.reader import LaunchReader
from pytest_d4r.sources.capture.store import FolderStore, Store
from pytest_d4r.support.text import counted

# As d4r's dump_runner names them, and as --d4r-work does.
_ALLOCATION_FILE = re.compile(r"alloc-([0-9]{1,9})(?:\.out)?\.bin")
_SURFACE_FILE = re.compile(r"surf([0-9]{1,9})\.bin")
_ARENA_COPY = "arena.out.bin"  # of one of the allocations
_LAUNCH_FOLDER = re.compile(r"(?:replay-)?([0-9]{1,18})-(.+)")
_FRAME_TYPES = {".rgba16f": "f16", ".rgba32f": "f32"}
_BLANK = Launch(Module("", ""), "", (1, 1, 1), (1, 1, 1))
_NO_INPUTS = "it has no inputs, so an allocation is measured where either side is not zero"


@dataclass(frozen=True)
class Held:
    """A launch whose `expected` data is what the folder holds."""

    launch: Launch
    bare_surfaces: dict[int, Blob] = field(default_factory=dict)  # whose files give no shape


@dataclass(frozen=True, eq=False)
class Stored:
    kernel: str  # empty if nothing says which kernel wrote the files
    sequence: int
    read: Callable[[], Held]
    facts: Facts = field(default_factory=Facts)
    label: str = ""
    frame: int = 0

    @property
    def id(self) -> str:
        return f"{self.sequence:06}-{self.label or self.kernel}"

    @property
    def names(self) -> tuple[str, ...]:
        return (self.kernel, self.label) if self.label else (self.kernel,)

    @property
    def short_kernel(self) -> str:
        """As the name of a dump has it."""
        return self.kernel[:NAME_LENGTH]

    @property
    def key(self) -> tuple[str, int]:
        """Not its number, which an extra launch earlier in one of the runs would shift."""
        return self.short_kernel, self.frame


def stored_launches(path: Path, inputs: Inputs) -> list[Stored]:
    if not path.exists():
        raise absent_path(path)
    found = list(_of_folder(path))
    if found and _holds_a_capture(path):
        raise UsageError(
            f"{path} holds a capture and, beside it, loose outputs. Only one of the two would be "
            "compared. Give each a folder of its own."
        )
    found = found or list(_of_capture(path, inputs))
    frames = Counter[str]()
    numbered = []
    for each in sorted(found, key=lambda each: (each.sequence, each.kernel)):
        frames[each.short_kernel] += 1
        numbered.append(replace(each, frame=frames[each.short_kernel]))
    return numbered


def unread_names(path: Path) -> list[str]:
    """What a folder of loose outputs holds beside those. Nothing for a capture."""
    if not any(_of_folder(path)):
        return []
    store = FolderStore(path)
    names = store.names("")
    read = {
        dump.name.removeprefix("dump/") for dumps in index_dumps(names).values() for dump in dumps
    }
    read.add(_ARENA_COPY)
    for name in names:
        is_launch = _LAUNCH_FOLDER.fullmatch(name) and _holds_outputs(store, name)
        if is_launch or _is_output(name) or Path(name).suffix.lower() in _FRAME_TYPES:
            read.add(name)
    return sorted(name for name in names if name not in read and not name.startswith("."))


def _is_output(name: str) -> bool:
    return bool(_ALLOCATION_FILE.fullmatch(name) or _SURFACE_FILE.fullmatch(name))


def _holds_a_capture(path: Path) -> bool:
    """The folders of --d4r-work are named as launches are, and have no manifest."""
    capture = Capture(path)
    return any(
        entry.is_own or "manifest.txt" in capture.store.names(entry.folder)
        for entry in capture.entries
    )


def _of_folder(path: Path) -> Iterator[Stored]:
    """Nothing for a capture."""
    store = FolderStore(path)
    names = sorted(store.names(""))
    if _holds_outputs(store, ""):
        yield Stored("", 1, partial(_read_outputs, store, ""))
    for match in filter(None, map(_LAUNCH_FOLDER.fullmatch, names)):
        if _holds_outputs(store, match[0]):
            yield Stored(match[2], int(match[1]), partial(_read_outputs, store, f"{match[0]}/"))
    for (sequence, kernel), dumps in index_dumps(names).items():
        here = [replace(dump, name=dump.name.removeprefix("dump/")) for dump in dumps]
        yield Stored(kernel, sequence, partial(_read_dumps, store, here))
    for name in names:
        if Path(name).suffix.lower() in _FRAME_TYPES:
            yield Stored(Path(name).stem, 1, partial(_read_frame, store, name))


def _holds_outputs(store: Store, folder: str) -> bool:
    """A captured launch has files of the same names, which hold its inputs."""
    names = store.names(folder)
    return any(map(_is_output, names)) and not {"manifest.txt", "args.bin"} & set(names)


def _of_capture(path: Path, inputs: Inputs) -> Iterator[Stored]:
    if path.is_dir() and (path / "dump").is_dir():
        capture = Capture(path)
        capture.check_unambiguous()
        entries = capture.entries
    else:
        try:
            (capture, entries), *others = find_captures(path)
        except NoLaunches:
            held = folder_listing(path if path.is_dir() else path.parent)
            raise UsageError(
                f"{path} holds no capture, dumps or outputs. It holds: {held}"
            ) from None
        if others:
            raise UsageError(f"{path} holds {len(others) + 1} captures. Name one of them.")
    for entry in entries:
        read = partial(_read_entry, capture, entry, inputs)
        yield Stored(entry.kernel, entry.sequence, read, capture.facts, capture.label(entry))
    if entries == capture.entries:  # and not one launch of them
        dumps = index_dumps(capture.store.names("dump"))
        for sequence, kernel in capture.launches_without_inputs:
            read = partial(_read_dumps, capture.store, dumps[sequence, kernel])
            yield Stored(kernel, sequence, read, capture.facts)


def _read_entry(capture: Capture, entry: Entry, inputs: Inputs) -> Held:
    reader = inputs.read(capture, entry)
    if reader.launch.unproven:
        raise UnprovenError(reader.launch.unproven)
    if reader.missing_outputs:
        raise UnprovenError("\n".join(dict.fromkeys(reader.missing_outputs)))
    if isinstance(reader, LaunchReader) and reader.undumped_surfaces:
        raise UnprovenError(
            f"{capture.root} has no dump of the surface at offset {reader.undumped_surfaces[0]}. "
            "To compare what was dumped, name the `dump` folders as the sides."
        )
    return Held(replace(reader.launch, notes=()))  # its notes are about replaying it


def _read_dumps(store: Store, dumps: list[Dump]) -> Held:
    launch = replace(_BLANK, notes=(_NO_INPUTS,))
    for dump in dumps:
        blob = _blob(store, dump.name)
        if dump.kind == "buffer":
            index = len(launch.allocations)
            allocations = (*launch.allocations, _allocation(index, blob))
            pointers = (*launch.pointers, Pointer(dump.offset, index, dump.delta))
            launch = replace(launch, allocations=allocations, pointers=pointers)
            continue
        width, height, channels, code = dump.image
        shape = image_shape(width, height, channels, code, store.place(dump.name))
        if blob.size != shape.size:
            raise InputError(
                f"{store.place(dump.name)} has {counted(blob.size, 'byte')} and should have "
                f"{shape.size:,}. Was it cut off by a crash or a full disk?"
            )
        if dump.kind == "surface":
            surface = Surface((dump.offset,), shape, expected=blob)
            launch = replace(launch, surfaces=(*launch.surfaces, surface))
        else:
            texture = Texture((dump.offset,), shape, blob, Sampler())
            launch = replace(launch, textures=(*launch.textures, texture))
    return Held(launch)


def _read_outputs(store: Store, prefix: str) -> Held:
    allocations: list[Allocation] = []
    surfaces = {}
    for name in sorted(store.names(prefix.rstrip("/"))):
        if match := _ALLOCATION_FILE.fullmatch(name):
            if any(each.index == int(match[1]) for each in allocations):
                raise InputError(
                    f"{store.place(prefix + name)} is a second file for allocation {match[1]}. "
                    "Keep the one that holds the output."
                )
            allocations.append(_allocation(int(match[1]), _blob(store, prefix + name)))
        elif match := _SURFACE_FILE.fullmatch(name):
            surfaces[int(match[1])] = _blob(store, prefix + name)
    return Held(replace(_BLANK, allocations=tuple(allocations), notes=(_NO_INPUTS,)), surfaces)


def _read_frame(store: Store, name: str) -> Held:
    blob = _blob(store, name)
    region = Region(0, blob.size, ELEMENTS[_FRAME_TYPES[Path(name).suffix.lower()]])
    return Held(replace(_BLANK, allocations=(replace(_allocation(0, blob), regions=(region,)),)))


def _allocation(index: int, after: Blob) -> Allocation:
    return Allocation(index, 0, before=Blob.of(np.zeros(after.size, np.uint8)), expected=after)


def _blob(store: Store, name: str) -> Blob:
    blob = store.blob(name)
    if blob is None:
        raise InputError(f"{store.place(name)} cannot be read. Is it a broken link?")
    return blob
