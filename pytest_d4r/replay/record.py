"""Running launches on a device and keeping its outputs as a capture."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_d4r import __version__
from pytest_d4r.capture.folder import Capture, find_captures
from pytest_d4r.capture.store import PACK_NAME, pack
from pytest_d4r.capture.writer import CaptureWriter
from pytest_d4r.errors import D4rError, DeviceError, UsageError
from pytest_d4r.launch import Blob, Launch, Outputs
from pytest_d4r.recipes.chain import Chain, Contents, contents_of
from pytest_d4r.recipes.recipe import Step
from pytest_d4r.replay.cases import Inputs
from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.replay.recipe_cases import RecipeLaunches
from pytest_d4r.replay.replay import provenance_of
from pytest_d4r.support.digests import digest, file_digest
from pytest_d4r.support.files import staged_folder, write_atomic

_Labelled = Iterator[tuple[Launch, str]]


def record(
    source: Path, folder: Path, inputs: Inputs, device: OpenDevice, *, packed: bool, again: bool
) -> int:
    """Returns the number of launches. With `again`, an earlier recording may be replaced."""
    _check_target(source, folder, again)
    provenance = {"recorded_by": f"pytest-d4r {__version__}", **provenance_of(device)}
    read = _from_recipe if source.is_file() and source.name != PACK_NAME else _from_capture
    files: dict[str, bytes] = {}
    count = 0
    with staged_folder(folder) as scratch:
        writer = CaptureWriter(
            files.__setitem__ if packed else lambda name, data: write_atomic(scratch / name, data)
        )
        for launch, label in read(source, inputs, device, provenance):
            writer.add(launch, label)
            count += 1
        writer.finish(provenance)
        if packed:
            write_atomic(scratch / PACK_NAME, pack(files))
    return count


def _check_target(source: Path, folder: Path, again: bool) -> None:
    real, target = source.resolve(), folder.resolve()
    if real.is_relative_to(target) or (real.is_dir() and target.is_relative_to(real)):
        raise UsageError(f"{folder} overlaps {source}, which stays as it is. Name another folder.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    ours = {PACK_NAME, "d4r.toml", "replay", "dump", "run", "modules"}
    is_recording = folder.is_dir() and "recorded_by" in dict(Capture(folder).facts.provenance)
    if not is_recording or {path.name for path in folder.iterdir()} - ours:
        raise UsageError(f"{folder} holds files that `d4r record` did not make. Name a new folder.")
    if not again:
        raise UsageError(f"{folder} holds an earlier recording. Pass --replace to replace it.")


def _run_twice(launch: Launch, label: str, device: OpenDevice) -> Outputs:
    name = f"launch {launch.sequence} ({label or launch.kernel})"
    try:
        first, second = device.run(launch), device.run(launch)
    except D4rError as error:
        raise type(error)(f"{name}: {error}") from None
    for kind, key, differs in first.differences(second):
        raise DeviceError(
            f"{name} is not deterministic: two runs differ in {differs.sum():,} bytes of "
            f"{kind} {key}, from byte {differs.argmax()}. Nothing was recorded. Look for "
            "a race, or for atomics on floats."
        )
    return first


def _from_recipe(
    path: Path, inputs: Inputs, device: OpenDevice, facts: dict[str, str]
) -> _Labelled:
    recipe, sources = RecipeLaunches(path, inputs), [file_digest(path)]
    for variant in recipe.variants:
        built = recipe.built(variant, device.info)
        source = variant.source
        sources.append(file_digest(source.path) if hasattr(source, "path") else source.digest)
        facts |= {"compiler": built.compiler} if built.compiler else {}

        def answer(step: Step, launch: Launch, name: str = variant.name) -> Contents:
            return contents_of(launch, _run_twice(launch, name, device))

        chain = Chain(variant, built.module, answer)
        yield from ((chain.launch(step), variant.label(step)) for step in variant.steps)
    facts |= {"source": path.name, "source_digest": digest(*sources)}


def _from_capture(
    path: Path, inputs: Inputs, device: OpenDevice, facts: dict[str, str]
) -> _Labelled:
    (capture, entries), *others = find_captures(path)
    if others:
        raise UsageError(f"{path} holds {len(others) + 1} captures. Record them one at a time.")
    # The Windows layout counts for each kernel, and ours needs one count for all.
    renumber = len({entry.sequence for entry in entries}) < len(entries)
    modules = []
    for number, entry in enumerate(entries, 1):
        launch = inputs.load(capture, entry, needs_expected=False)
        stated = capture.facts.launches.get(entry.sequence)
        label = stated.label if stated else ""
        modules.append(launch.module.digest)
        launch = with_expected(launch, _run_twice(launch, label, device))
        yield replace(launch, sequence=number if renumber else entry.sequence), label
    facts |= {"source": capture.root.name, "source_digest": digest(*modules)}


def with_expected(launch: Launch, outputs: Outputs) -> Launch:
    allocations = (
        replace(each, expected=Blob.of(outputs.allocations[each.index][: each.size]))
        for each in launch.allocations
    )
    surfaces = (replace(s, expected=Blob.of(outputs.surfaces[s.offset])) for s in launch.surfaces)
    return replace(launch, allocations=tuple(allocations), surfaces=tuple(surfaces))
