"""One launch, run on one device."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_d4r.compare.outputs import Comparison, compare
from pytest_d4r.launch import Array, Launch, Outputs
from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.support.files import write_atomic


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """What the `d4r_replay` fixture gives."""

    launch: Launch
    outputs: Outputs
    comparison: Comparison
    compile_seconds: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<replay of launch {self.launch.sequence}, {self.launch.kernel}>"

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
            a.index: self.outputs.allocations[a.index][: a.size] for a in self.launch.allocations
        }

    @property
    def expected_allocations(self) -> Mapping[int, Array]:
        return {a.index: a.expected.array for a in self.launch.allocations if a.expected}

    @property
    def arena(self) -> Array | None:
        """The largest allocation's bytes, followed by the pad."""
        return self.outputs.allocations[self.launch.arena.index] if self.launch.arena else None

    def keep(self, folder: Path) -> None:
        files = {f"alloc-{index}.out.bin": data for index, data in self.allocations.items()}
        for surface in self.launch.surfaces:
            files |= {
                f"surf{o}.bin": self.outputs.surfaces[surface.offset] for o in surface.offsets
            }
        if self.arena is not None:
            files["arena.out.bin"] = self.arena
        for name, data in files.items():
            write_atomic(folder / name, data.data)


def replay(launch: Launch, device: OpenDevice, timeout: float = 0) -> Replay:
    loaded = device.load(launch.module, launch.kernel)
    outputs = device.run(launch, timeout=timeout)
    comparison = compare(
        launch, outputs, lambda fill: device.run(launch, surface_fill=fill, timeout=timeout)
    )
    notes = launch.notes + outputs.notes + _provenance_notes(launch, device)
    return Replay(launch, outputs, comparison, loaded.compile_seconds, tuple(dict.fromkeys(notes)))


def provenance_of(device: OpenDevice) -> dict[str, str]:
    info = device.info
    return {
        "device": info.kind,
        "gpu": info.name,
        "architecture": info.architecture,
        "driver": info.driver or info.digest,
        "switches": ",".join(device.switches.effective),
    }


def _provenance_notes(launch: Launch, device: OpenDevice) -> tuple[str, ...]:
    then, now = dict(launch.provenance), provenance_of(device)
    notes = []
    if any(then.get(key, now[key]) != now[key] for key in ("device", "architecture")):
        was, here = (
            f"{each.get('device')} {each.get('architecture', '')}".strip() for each in (then, now)
        )
        notes.append(f"recorded on {was}, replayed on {here}")
    if then.get("switches", now["switches"]) != now["switches"]:
        was, here = (each["switches"] or "none" for each in (then, now))
        notes.append(f"recorded with switches {was}, replayed with {here}")
    return tuple(notes)
