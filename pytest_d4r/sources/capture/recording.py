"""Running launches on a device, so that its outputs become the expected ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_d4r.errors import D4rError, DeviceError, MarkedError, UsageError
from pytest_d4r.model import Blob, Launch, Module, Outputs
from pytest_d4r.sources.capture.folder import Capture, Entry, find_captures
from pytest_d4r.support import progress
from pytest_d4r.support.counts import counted
from pytest_d4r.support.digests import digest

RunLaunch = Callable[[Launch], Outputs]
Labelled = Iterator[tuple[Launch, str]]


def run_twice(launch: Launch, label: str, run: RunLaunch) -> Outputs:
    name = f"launch {launch.sequence} ({label or launch.kernel})"
    try:
        first = run(launch)
        second = run(launch)
    except D4rError as error:
        raise type(error)(f"{name}: {error}") from None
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


def bare_launch(sequence: int, kernel: str, mark: str = "") -> Launch:
    """One of which nothing is kept but its name."""
    return Launch(Module("", ""), kernel, (1, 1, 1), (1, 1, 1), sequence=sequence, unproven=mark)
