"""Runs launches on a device, and saves its outputs as the expected ones.

A recording is written in a scratch folder and read back before it takes its place, so it is whole
and readable, and never costs another file.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from pytest_d4r import __version__
from pytest_d4r.errors import D4rError, DeviceError, InputError, MarkedError, UsageError
from pytest_d4r.model import Blob, Launch, Module, Outputs
from pytest_d4r.sources.capture.bridge_writer import BridgeWriter, fits_bridge
from pytest_d4r.sources.capture.facts import FACTS_NAME
from pytest_d4r.sources.capture.folder import RECORDER, Capture, Entry, find_captures, is_recorded
from pytest_d4r.sources.capture.own_layout import LAUNCHES, LaunchWriter, Put, read_launch
from pytest_d4r.sources.capture.store import PACK_NAME, PackStore
from pytest_d4r.sources.pack.reader import ZipArchive
from pytest_d4r.sources.pack.writer import PackWriter
from pytest_d4r.support import progress
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import lies_in, staged_folder, write_atomic
from pytest_d4r.support.outputs import MARKER, OwnedFolder, files_under, set_aside
from pytest_d4r.support.sharing import without_paths, without_source_paths
from pytest_d4r.support.text import counted

RunLaunch = Callable[[Launch], Outputs]
Labelled = Iterator[tuple[Launch, str]]


def run_twice(launch: Launch, label: str, run: RunLaunch) -> Outputs:
    name = f"launch {launch.sequence} ({label or launch.kernel})"
    try:
        first = run(launch)
        second = run(launch)
    except D4rError as error:
        error.args = (f"{name}: {error}",)
        raise
    for kind, key, differs in first.differences(second):
        raise DeviceError(
            f"{name} is not deterministic: two runs differ in {counted(differs.sum(), 'byte')} of "
            f"{kind} {key}, from byte {differs.argmax()}. Nothing was recorded. Look for "
            "a race, or for atomics on floats."
        )
    return first


def only_capture(path: Path) -> tuple[Capture, list[Entry]]:
    found = find_captures(path)
    if len(found) > 1:
        raise UsageError(f"{path} holds {len(found)} captures. Record them one at a time.")
    return found[0]


def record_capture(
    capture: Capture,
    entries: list[Entry],
    load: Callable[[Capture, Entry], Launch],
    run: RunLaunch,
    provenance: dict[str, str],
) -> Labelled:
    """After the last launch, `provenance` names the source."""
    # The Windows layout counts for each kernel, and ours needs one count for all.
    renumber = len({entry.sequence for entry in entries}) < len(entries)
    modules = []
    for number, entry in enumerate(entries, 1):
        sequence = number if renumber else entry.sequence
        label = capture.label(entry)
        try:
            # A device may imitate the one that a launch was recorded on, and here it must not.
            launch = replace(load(capture, entry), provenance=())
        except MarkedError as mark:
            progress.show(f"launch {sequence} ({label or entry.kernel}) keeps its mark: {mark}")
            yield bare_launch(sequence, entry.kernel, str(mark)), label
            continue
        modules.append(launch.module.digest)
        launch = with_expected(launch, run_twice(launch, label, run))
        yield replace(launch, sequence=sequence), label
    provenance |= {"source": capture.root.name, "source_digest": digest(*modules)}


def with_expected(launch: Launch, outputs: Outputs) -> Launch:
    allocations = (
        replace(each, expected=Blob.of(outputs.allocations[each.index][: each.size]))
        for each in launch.allocations
    )
    surfaces = (
        replace(each, expected=Blob.of(outputs.surfaces[each.offset])) for each in launch.surfaces
    )
    return replace(launch, allocations=tuple(allocations), surfaces=tuple(surfaces), unproven="")


def shareable(launch: Launch) -> Launch:
    """With no path of this machine in the text that is saved of it."""
    notes, unproven = without_paths((launch.notes, launch.unproven))
    return replace(launch, module=_shareable_module(launch.module), notes=notes, unproven=unproven)


@lru_cache(maxsize=8)  # launches share a module, which may have megabytes
def _shareable_module(module: Module) -> Module:
    ptx = without_source_paths(module.ptx)
    return module if ptx == module.ptx else replace(module, ptx=ptx)


def bare_launch(sequence: int, kernel: str, mark: str = "") -> Launch:
    """One of which nothing is kept but its name."""
    return Launch(Module("", ""), kernel, (1, 1, 1), (1, 1, 1), sequence=sequence, unproven=mark)


_TOP_NAMES = {MARKER, PACK_NAME, FACTS_NAME, LAUNCHES, "replay", "dump", "run", "modules"}


def refuse_overlap(folder: Path, inputs: Iterable[Path]) -> None:
    for each in inputs:
        if lies_in(folder, each) or lies_in(each, folder):
            raise UsageError(
                f"{folder} overlaps {each}, which stays as it is. Name another folder."
            )


def save_recording(
    folder: Path,
    launches: Iterable[tuple[Launch, str]],
    provenance: Mapping[str, str],
    *,
    packed: bool,
    again: bool,
    for_bridge: bool = False,
) -> int:
    """Returns the number of launches. With `again`, an earlier recording may be replaced.

    With `for_bridge`, a launch is written in the bridge layout if that can hold it.
    `provenance` is read after the last launch, so whatever makes the launches can add to it.
    """
    _check_target(folder, again)
    count = 0
    with staged_folder(folder) as scratch:
        with _file_writer(scratch, packed) as put:
            writer = LaunchWriter(put)
            bridge = BridgeWriter(put)
            for original, label in launches:
                launch = shareable(original)
                if for_bridge and fits_bridge(launch):
                    bridge.add(launch, label)
                else:
                    writer.add(launch, label)
                count += 1
            described = {"recorded_by": f"{RECORDER}{__version__}", **provenance}
            writer.describe(without_paths(described), bridge.finish())
        OwnedFolder(scratch).adopt()
        _read_back(scratch, folder)
        # Recording can take hours, in which a file may have been added.
        if not _check_target(folder, again):
            set_aside(Path(os.path.realpath(folder)))
    return count


@contextmanager
def _file_writer(folder: Path, packed: bool) -> Iterator[Put]:
    def write_file(name: str, blob: Blob) -> None:
        write_atomic(folder / name, blob.array.data)

    if packed:
        with PackWriter(folder / PACK_NAME) as pack:
            yield pack.write
    else:
        yield write_file


def _check_target(folder: Path, again: bool) -> bool:
    """Raises unless it can be replaced. Returns whether it can be deleted too."""
    if os.path.exists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Name a new folder.")
    owned = OwnedFolder(folder)
    foreign = owned.foreign()
    if not any(files_under(folder)):
        return True
    if owned.is_marked and foreign:
        raise owned.refusal(foreign)
    if not _is_recording(folder) or set(os.listdir(folder)) - _TOP_NAMES:
        raise UsageError(f"{folder} holds files that `d4r record` did not make. Name a new folder.")
    if not again:
        raise UsageError(
            f"{folder} holds an earlier recording. Pass --replace, or replace=True in Python."
        )
    if foreign == [PACK_NAME]:
        # Only `d4r record` ever wrote version 1, which lists its own files with their digests.
        with suppress(InputError), closing(ZipArchive(folder / PACK_NAME)) as archive:
            archive.verify()
            return True
    return not foreign


def _is_recording(folder: Path) -> bool:
    return is_recorded(Capture(folder).facts.provenance)


def _read_back(scratch: Path, folder: Path) -> None:
    try:
        capture = Capture(scratch)
        _ = capture.facts
        for entry in capture.entries:
            if entry.is_own:
                read_launch(capture.store, entry.folder)
            else:
                capture.manifest(entry.folder)
        if isinstance(capture.store, PackStore):
            with closing(capture.store):
                capture.store.verify()
    except InputError as error:
        problem = str(error).replace(str(scratch), str(folder))
        raise UsageError(
            f"the recording could not be read back, so nothing was recorded: {problem}"
        ) from None
