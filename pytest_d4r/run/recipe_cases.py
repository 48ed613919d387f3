"""Recipes as cases."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.jit import Built, Jit
from pytest_d4r.devices.protocol import Device, DeviceInfo
from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.judge.envelopes import launch_digest
from pytest_d4r.model import Launch, Module
from pytest_d4r.run.baselines import baseline_outputs
from pytest_d4r.run.cases import Case, Inputs
from pytest_d4r.run.device import Side
from pytest_d4r.run.edits import with_module
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.store import PackStore
from pytest_d4r.sources.recipe.chain import (
    Chain,
    Contents,
    contents_of,
    reference_answer,
    step_module,
)
from pytest_d4r.sources.recipe.contents import recipe_digest, source_digest
from pytest_d4r.sources.recipe.recipe import RecipeStep, Variant, find_recipes, read_recipe
from pytest_d4r.sources.recipe.variables import module_variables, writable
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.processes import command_line
from pytest_d4r.support.text import listing


class RecipeLaunches:
    def __init__(self, path: Path, inputs: Inputs) -> None:
        self.path = path
        self._inputs = inputs
        self.variants = read_recipe(path)
        self._jit = Jit(inputs.settings)
        self._capture = cache(Capture)  # opening a pack reads its whole index
        self._provenance: dict[int, tuple[tuple[str, str], ...]] = {}
        self.built = lru_cache(maxsize=8)(self._build)

    def _build(self, variant: Variant, device: DeviceInfo) -> Built:
        if isinstance(variant.source, Module):
            return Built(variant.source, "")
        return self._jit.build(variant.source, variant.passes, device, cubin=variant.cubin)

    def module(self, variant: Variant, step: RecipeStep, device: Device) -> Module:
        edited = self._inputs.edited(step.kernel, _compiled_source(variant), variant.passes)
        return edited(device.info) if edited else self._own_module(variant, step, device)

    def _own_module(self, variant: Variant, step: RecipeStep, device: Device) -> Module:
        return step_module(variant, self.built(variant, device.info).module, step)

    def load(
        self, variant: Variant, step: RecipeStep, device: Device, baseline: Side | None = None
    ) -> Launch:
        launch = _chain(self, variant, device, baseline).launch(step)
        launch = with_module(launch, self.module(variant, step, device), step.kernel)
        launch = replace(launch, provenance=self._provenance.get(step.sequence, ()))
        return self._inputs.finish(launch, self._inputs.facts(launch.kernel, launch.sequence))

    def answer(
        self,
        variant: Variant,
        device: Device,
        baseline: Side | None,
        step: RecipeStep,
        launch: Launch,
    ) -> Contents:
        """What the step should leave. An unchecked step only prepares the next one's inputs."""
        if step.reference:
            return reference_answer(step, launch)
        if not step.is_checked:
            return contents_of(launch, device.run(launch))
        if baseline and variant.needs_baseline(step):
            module = self._for_baseline(variant, step, device, baseline)
            theirs = with_module(launch, module, step.kernel)
            ours = with_module(launch, self.module(variant, step, device), step.kernel)
            _refuse_unseen_outputs(step, ours, theirs)
            return contents_of(launch, baseline_outputs(theirs, baseline))
        if not variant.expect:
            raise UnprovenError(
                f"{self.path}: {step.where.key} has nothing to be compared with. Give it a "
                '`reference`, or run `d4r record` and name its capture as `expect = "DIR"`, or '
                "name a baseline with --d4r-against."
            )
        return self._recorded(variant.expect, launch)

    def _for_baseline(
        self, variant: Variant, step: RecipeStep, device: Device, baseline: Side
    ) -> Module:
        """As `baseline_launch` chooses: an edit is for both sides only where the devices differ."""
        if edited := self._inputs.baseline_edited(
            step.kernel, _compiled_source(variant), variant.passes
        ):
            return edited(baseline.info)
        if isinstance(device, Side) and baseline.runs_as(device, step.kernel):
            return self._own_module(variant, step, baseline)
        return self.module(variant, step, device)

    def _recorded(self, folder: Path, launch: Launch) -> Contents:
        capture = self._capture(folder)
        entry = next((each for each in capture.entries if each.sequence == launch.sequence), None)
        reader = self._inputs.read(capture, entry) if entry else None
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
    def _contents_digest(self) -> str:
        words = [recipe_digest(self.path, self.variants)]
        # An edited source finds headers in the recipe's folders too.
        sources = dict.fromkeys(_compiled_source(variant) for variant in self.variants)
        for edit in filter(None, (self._inputs.forced, self._inputs.baseline_edit)):
            for source in filter(None, sources):
                edited = replace(source, path=edit.path, includes=source.folders)
                words.append(source_digest(edited))
        return digest(*words)

    @cached_property
    def cases(self) -> list[Case]:
        cases = []
        frames = Counter[str]()
        for variant in self.variants:
            # A step starts from what earlier ones left, so one gap involves the whole chain.
            has_gaps = any(map(variant.needs_baseline, variant.steps))
            for step in variant.steps:
                if not step.is_checked:
                    continue
                frames[step.kernel] += 1
                source = _compiled_source(variant)
                case = Case(
                    group=safe_name(self.path.stem),
                    option="recipe",
                    source=self.path,
                    sequence=step.sequence,
                    kernel=step.kernel,
                    frame=frames[step.kernel],
                    label=variant.label(step),
                    own_module=partial(self._own_module, variant, step),
                    load=partial(self.load, variant, step),
                    load_against=partial(self.load, variant, step) if has_gaps else None,
                    needs_baseline=variant.needs_baseline(step),
                    contents_digest=lambda: self._contents_digest,
                    supplies=partial(_build_supplies, variant),
                    edited=self._inputs.edited(step.kernel, source, variant.passes),
                    baseline_edited=self._inputs.baseline_edited(
                        step.kernel, source, variant.passes
                    ),
                )
                cases.append(case)
        return cases


def _refuse_unseen_outputs(step: RecipeStep, ours: Launch, theirs: Launch) -> None:
    """Two sides that differ only in a variable with no name in the recipe would pass as equal."""
    declared = _plain_names(each.symbol for each in ours.variables if each.name)
    try:
        written = _plain_names(
            each.name for side in (ours, theirs) for each in writable(side.module, side.kernel)
        )
        shared = _plain_names(module_variables(ours.module))
        shared &= _plain_names(module_variables(theirs.module))
    except InputError:  # its item will report that, unless a driver takes PTX that we cannot parse
        return
    if unseen := sorted((written & shared) - declared):
        raise UnprovenError(
            f"{step.where.source}: {step.where.key} may write {listing(unseen)}, which would not "
            "be held against the baseline. Declare each under `variables`, with an ignored region "
            "if it is scratch."
        )


def _plain_names(symbols: Iterable[str]) -> set[str]:
    """The symbol of a file's private variable holds the file's name."""
    return {cxx_name(symbol).name for symbol in symbols}


def _have_same_inputs(one: Launch, other: Launch) -> bool:
    return launch_digest(one, with_expected=False) == launch_digest(other, with_expected=False)


def _build_supplies(variant: Variant) -> tuple[str, ...]:
    source = _compiled_source(variant)
    is_compiled = source and (variant.cubin or not source.is_ptx)
    return ("compiler", "arch") if is_compiled else ()


def _compiled_source(variant: Variant) -> Source | None:
    """None for a module that is taken as it is. An edited source is compiled like this one."""
    return variant.source if isinstance(variant.source, Source) else None


@lru_cache(maxsize=2)  # a chain holds its buffers
def _chain(
    recipe: RecipeLaunches, variant: Variant, device: Device, baseline: Side | None
) -> Chain:
    module = recipe.built(variant, device.info).module
    return Chain(variant, module, partial(recipe.answer, variant, device, baseline), device.run)


def recipe_cases(inputs: Inputs) -> Iterator[Case]:
    for named in inputs.settings.recipe:
        for path in find_recipes(named):
            yield from RecipeLaunches(path, inputs).cases
