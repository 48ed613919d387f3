"""A launch in our own layout, with what the user supplies, and what it lacks."""

from dataclasses import replace

from pytest_d4r.model import Texture
from pytest_d4r.sources.capture.facts import LaunchFacts
from pytest_d4r.sources.capture.folder import Capture, Entry
from pytest_d4r.sources.capture.launch_json import manifest_of, parse_launch
from pytest_d4r.sources.capture.reader import LINEAR_SAMPLER, Supplies


class OwnReader:
    """As `LaunchReader`, which reads d4r's layouts."""

    def __init__(
        self, capture: Capture, entry: Entry, facts: LaunchFacts, supplies: Supplies
    ) -> None:
        self._facts = facts
        self._supplies = supplies
        manifest = manifest_of(capture.store, entry.folder)
        launch = parse_launch(manifest, capture.store, entry.folder)
        if launch.sequence != entry.sequence:
            raise manifest.error("sequence", "is not the number that its folder's name starts with")
        self._notes = list(launch.notes)
        textures = tuple(map(self._texture, launch.textures))
        self.launch = replace(
            launch, textures=textures, notes=tuple(self._notes), provenance=capture.facts.provenance
        )
        lacking = [f"allocation {each.index}" for each in launch.allocations if not each.expected]
        lacking += [
            f"surface {each.offset}"
            for each in launch.surfaces
            if not each.expected and not each.is_ignored
        ]
        self.missing_outputs = [
            f"{name} has no expected output in {capture.store.place(entry.folder)}; "
            "`d4r record` makes outputs."
            for name in lacking
        ]
        self.missing_inputs: list[str] = []
        if launch.unproven and lacking:
            # It did not finish in the program. Its inputs are whole, so it can be recorded.
            self.missing_outputs.insert(0, launch.unproven)
        elif launch.unproven:
            self.missing_inputs.append(launch.unproven)

    def _texture(self, texture: Texture) -> Texture:
        sampler = self._facts.sampler_of(texture.offsets)
        for offset in texture.offsets:
            if offset in self._supplies.textures:
                self._notes.append(f"texture {offset} comes from --d4r-tex")
                shape, data = self._supplies.textures[offset]
                sampler = sampler or LINEAR_SAMPLER
                return replace(texture, shape=shape, data=data, sampler=sampler, window=None)
        return replace(texture, sampler=sampler or texture.sampler)
