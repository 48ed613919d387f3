"""Recipes as cases. A step's launch starts from what the steps before it should have left."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.jit import Built, Jit
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import UnprovenError
from pytest_d4r.judge.envelopes import launch_digest
from pytest_d4r.model import Launch, Module
from pytest_d4r.run.cases import Case, Inputs, as_baseline_runs, baseline_outputs
from pytest_d4r.run.side import BuiltFrom, Side, with_module
from pytest_d4r.sources.call.watching import Watch
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.store import PackStore
from pytest_d4r.sources.recipe.chain import (
    Chain,
    Contents,
    contents_of,
    reference_answer,
    step_module,
)
from pytest_d4r.sources.recipe.recipe import RecipeStep, Variant, find_recipes, read_recipe
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.processes import command_line


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RecipeCase(Case):
    recipe: "RecipeLaunches"
    variant: Variant
    step: RecipeStep

    def module(self, device: DeviceInfo) -> Module:
        return step_module(self.variant, self.recipe.built(self.variant, device).module, self.step)

    def load(self, side: Side, baseline: Side | None = None) -> Launch:
        return self.recipe.load(self, side, baseline)

    def watch(self) -> Watch:
        return Watch(scratch=self.recipe.inputs.facts(self.kernel, self.sequence).scratch)


class RecipeLaunches:
    def __init__(self, path: Path, inputs: Inputs) -> None:
        self.path = path
        self.inputs = inputs
        self.variants = read_recipe(path)
        self._jit = Jit(inputs.options)
        self._capture = cache(Capture)  # opening a pack reads its whole index
        self._provenance: dict[int, tuple[tuple[str, str], ...]] = {}
        self.built = lru_cache(maxsize=8)(self._build)

    def _build(self, variant: Variant, device: DeviceInfo) -> Built:
        if isinstance(variant.source, Module):
            return Built(variant.source, "")
        return self._jit.build(variant.source, variant.passes, device, cubin=variant.cubin)

    def load(self, case: RecipeCase, side: Side, baseline: Side | None) -> Launch:
        # A step starts from what earlier ones left, so one gap involves the whole chain.
        has_gaps = any(map(case.variant.needs_baseline, case.variant.steps))
        launch = _chain(self, case.variant, side, baseline if has_gaps else None).launch(case.step)
        launch = with_module(launch, side.module(case), case.kernel)
        launch = replace(launch, provenance=self._provenance.get(case.sequence, ()))
        return self.inputs.finish(launch)

    def answer(
        self, variant: Variant, side: Side, baseline: Side | None, step: RecipeStep, launch: Launch
    ) -> Contents:
        """What the step should leave. An unchecked step only prepares the next one's inputs."""
        if step.reference:
            return reference_answer(step, launch)
        if not step.is_checked:
            return contents_of(launch, side.run(launch))
        if baseline and variant.needs_baseline(step):
            case = self.cases[step.sequence]
            ours = with_module(launch, side.module(case), step.kernel)
            theirs = as_baseline_runs(case, ours, side, baseline)
            return contents_of(launch, baseline_outputs(theirs, baseline))
        if not variant.expect:
            raise UnprovenError(
                f"{self.path}: {step.where.key} has nothing to be compared with. Give it a "
                '`reference`, or run `d4r record` and name its capture as `expect = "DIR"`, or '
                "name a baseline with --d4r-against."
            )
        return self._recorded(variant.expect, launch)

    def _recorded(self, folder: Path, launch: Launch) -> Contents:
        capture = self._capture(folder)
        entry = next((each for each in capture.entries if each.sequence == launch.sequence), None)
        reader = self.inputs.read(capture, entry) if entry else None
        if (
            not reader
            or reader.launch.unproven
            or reader.missing_outputs
            or not _have_same_inputs(launch, reader.launch)
        ):
            raise UnprovenError(
                f"{folder} does not hold launch {launch.sequence} ({launch.kernel}) of {self.path} "
                f"with these inputs. Run `{self._record_command(capture)}`."
            )
        self._provenance[launch.sequence] = reader.launch.provenance
        ours = launch.allocations + launch.surfaces
        theirs = reader.launch.allocations + reader.launch.surfaces
        return {
            output.name: recorded.expected.array
            for output, recorded in zip(ours, theirs, strict=True)
            if output.name and recorded.expected
        }

    def _record_command(self, capture: Capture) -> str:
        """On the same kind of device, or the one under test could become its own reference."""
        words = ["d4r", "record", str(self.path), str(capture.root)]
        if kind := capture.device_kind:
            words.append(f"--device={kind}")
        if isinstance(capture.store, PackStore):
            words.append("--pack")
        if capture.entries:
            words.append("--replace")
        return command_line(words)

    @cached_property
    def cases(self) -> dict[int, RecipeCase]:
        """By sequence."""
        cases = {}
        frames = Counter[str]()
        for variant in self.variants:
            # A module that is taken as it is says nothing of how to compile an edit.
            source = variant.source if isinstance(variant.source, Source) else None
            for step in filter(lambda step: step.is_checked, variant.steps):
                frames[step.kernel] += 1
                cases[step.sequence] = RecipeCase(
                    group=safe_name(self.path.stem),
                    option="recipe",
                    source=self.path,
                    kernel=step.kernel,
                    sequence=step.sequence,
                    frame=frames[step.kernel],
                    label=variant.label(step),
                    build=BuiltFrom(source, tuple(variant.passes)),
                    needs_baseline=variant.needs_baseline(step),
                    recipe=self,
                    variant=variant,
                    step=step,
                )
        return cases


def _have_same_inputs(one: Launch, other: Launch) -> bool:
    return launch_digest(one, with_expected=False) == launch_digest(other, with_expected=False)


@lru_cache(maxsize=2)  # a chain holds its buffers
def _chain(recipe: RecipeLaunches, variant: Variant, side: Side, baseline: Side | None) -> Chain:
    module = recipe.built(variant, side.info).module
    return Chain(variant, module, partial(recipe.answer, variant, side, baseline), side.run)


def recipe_cases(inputs: Inputs) -> Iterator[Case]:
    for named in inputs.options.recipe:
        for path in find_recipes(named):
            yield from RecipeLaunches(path, inputs).cases.values()
