"""One launch, run on one device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytest_d4r.judge.outputs import Comparison, compare
from pytest_d4r.judge.parts import SECOND_FILL, Produced
from pytest_d4r.model import Array, Launch, Outputs
from pytest_d4r.run.device import Side
from pytest_d4r.support.outputs import OwnedFolder


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """What the `d4r_replay` fixture gives."""

    launch: Launch
    produced: Produced
    comparison: Comparison
    compile_seconds: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<replay of launch {self.launch.sequence}, {self.launch.kernel}>"

    @property
    def outputs(self) -> Outputs:
        return self.produced.outputs

    @property
    def kernel_seconds(self) -> float:
        return self.outputs.kernel_seconds

    @property
    def surfaces(self) -> Mapping[int, Array]:
        """By argument offset: (height, width, channels) arrays of the stored type."""
        return {
            offset: surface.shape.texels(self.outputs.surfaces[surface.offset])
            for surface in self.launch.surfaces
            for offset in surface.offsets
        }

    @property
    def expected_surfaces(self) -> Mapping[int, Array]:
        return {
            offset: surface.shape.texels(surface.expected.array)
            for surface in self.launch.surfaces
            for offset in surface.offsets
            if surface.expected
        }

    @property
    def allocations(self) -> Mapping[int, Array]:
        """By index: bytes."""
        return {
            allocation.index: self.outputs.allocations[allocation.index][: allocation.size]
            for allocation in self.launch.allocations
        }

    @property
    def expected_allocations(self) -> Mapping[int, Array]:
        return {
            allocation.index: allocation.expected.array
            for allocation in self.launch.allocations
            if allocation.expected
        }

    @property
    def arena(self) -> Array | None:
        """The largest allocation's bytes, followed by the pad."""
        return self.outputs.allocations[self.launch.arena.index] if self.launch.arena else None


def replay(launch: Launch, device: Side, timeout: float = 0) -> Replay:
    loaded = device.load(launch.module, launch.kernel)
    outputs = device.run(launch, timeout=timeout)
    # A second run over another fill shows which texels were written. It is made only on demand.
    refilled = cache(lambda: device.run(launch, surface_fill=SECOND_FILL, timeout=timeout))
    produced = Produced(outputs, refilled)
    comparison = compare(launch, produced)
    notes = launch.notes + outputs.notes + comparison.ignored + _provenance_notes(launch, device)
    return Replay(
        launch=launch,
        produced=produced,
        comparison=comparison,
        compile_seconds=loaded.compile_seconds,
        notes=tuple(dict.fromkeys(notes)),
    )


def keep_outputs(launch: Launch, outputs: Outputs, folder: Path) -> None:
    """Under the names that d4r's own replay tool gives them."""
    files = {}
    for allocation in launch.allocations:
        data = outputs.allocations[allocation.index]
        files[f"alloc-{allocation.index}.out.bin"] = data[: allocation.size]
    for surface in launch.surfaces:
        for offset in surface.offsets:
            files[f"surf{offset}.bin"] = outputs.surfaces[surface.offset]
    if launch.arena:
        files["arena.out.bin"] = outputs.allocations[launch.arena.index]
    contents = {name: data.tobytes() for name, data in files.items()}
    OwnedFolder(folder).write(contents, keeps=True)


def provenance_of(device: Side) -> dict[str, str]:
    info = device.info
    return {
        "device": info.kind,
        "gpu": info.name,
        "architecture": info.architecture,
        "driver": info.driver or info.digest,
        "switches": ",".join(device.switches.effective),
    }


def _provenance_notes(launch: Launch, device: Side) -> tuple[str, ...]:
    then = dict(launch.provenance)
    now = provenance_of(device)
    changed = {key for key in now if key in then and then[key] != now[key]}
    notes = []
    if changed & {"device", "architecture"}:
        notes.append(f"recorded on {_device_words(then)}, replayed on {_device_words(now)}")
    if "switches" in changed:
        old = then["switches"] or "none"
        new = now["switches"] or "none"
        notes.append(f"recorded with switches {old}, replayed with {new}")
    return tuple(notes)


def _device_words(provenance: Mapping[str, str]) -> str:
    return f"{provenance.get('device')} {provenance.get('architecture', '')}".strip()
