"""A variant's steps as launches, each starting from what the one before it left.

`ChainState` holds the buffers, images and variables between launches, with pointers kept by name.
`Assembly` makes one launch of that state, and `Chain` gives it expected outputs and moves on.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.model import (
    Allocation,
    Array,
    Blob,
    Launch,
    Module,
    Outputs,
    Region,
    Sampler,
    Surface,
    Window,
)
from pytest_d4r.model.builder import LaunchBuilder
from pytest_d4r.model.consistency import inconsistencies
from pytest_d4r.model.relocation import Relocation
from pytest_d4r.ptx.names import find_kernel
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.rewrite import Editor
from pytest_d4r.ptx.syntax import Function, Variable
from pytest_d4r.sources.capture.recording import RunLaunch
from pytest_d4r.sources.recipe.arguments import Argument, check_declared, lay_out
from pytest_d4r.sources.recipe.recipe import RecipeStep, Variant
from pytest_d4r.sources.recipe.resources import Resource, Target
from pytest_d4r.sources.recipe.variables import (
    declaration,
    holds_addresses,
    initial_bytes,
    module_variables,
    used_variables,
    writable,
)
from pytest_d4r.support.text import listing, suggest

Contents = dict[str, Array]  # raw bytes, by a resource's name
Answer = Callable[[RecipeStep, Launch], Contents]


class Chain:
    """`answer` says what a launch leaves in the buffers, surfaces and variables that have names.

    What it leaves in a variable that the recipe does not declare is found with `run`, if given.
    """

    def __init__(
        self, variant: Variant, module: Module, answer: Answer, run: RunLaunch | None = None
    ) -> None:
        self._variant = variant
        self._steps = variant.steps
        self._module = module
        self._answer = answer
        self._run = run
        self._restart()

    def _restart(self) -> None:
        self._next = 0
        self._state = ChainState(self._module)
        self._watched: Launch | None = None  # the last launch, with its undeclared variables
        self._lost: set[str] = set()  # variables that may have changed, and cannot be carried

    def launch(self, step: RecipeStep) -> Launch:
        """With its expected outputs. Going back to an earlier step starts the chain again."""
        position = step.sequence - self._steps[0].sequence
        if position < self._next:
            self._restart()
        while True:
            launch = self._advance(self._steps[self._next])
            if self._next > position:
                return launch

    def _advance(self, step: RecipeStep) -> Launch:
        self._carry_undeclared()
        undeclared = self._undeclared(step)
        if lost := [each.name for each in undeclared if each.name in self._lost]:
            raise UnprovenError(
                f"{step.where}: an earlier launch may have changed {listing(lost)}. A variable "
                "that starts with addresses is carried on only if it is under `variables`."
            )
        carried = [each for each in undeclared if each.name in self._state.undeclared]
        launch = self._inputs(step, carried)
        after = self._answer(step, launch)
        self._watch(step, undeclared)
        sources = _named(launch)
        for name in step.tolerances.keys() - sources.keys():
            hint = suggest(name, sources)
            raise step.where.at("tolerances").error(f"the launch cannot write {name!r}. {hint}")
        changed = {
            name: data
            for name, data in after.items()
            if not np.array_equal(_before(sources[name]).array, data)
        }
        for name, data in changed.items():
            self._state.keep(name, launch, data)
        self._next += 1
        return _with_expected(launch, changed, step)

    def _inputs(self, step: RecipeStep, undeclared: list[Variable]) -> Launch:
        module = step_module(self._variant, self._module, step)
        entry = find_entry(self._module, step)
        return Assembly(self._state, step).launch(module, entry, undeclared)

    def _undeclared(self, step: RecipeStep) -> list[Variable]:
        """The variables that the step's kernel uses, and that the recipe does not name."""
        if len(self._steps) == 1:
            return []
        variables = [resource for resource in step.resources.values() if resource.symbol]
        declared = {declaration(self._module, resource).name for resource in variables}
        used = used_variables(self._module, find_entry(self._module, step).name)
        return [each for each in used if each.name not in declared]

    def _watch(self, step: RecipeStep, undeclared: list[Variable]) -> None:
        if holders := {each.name for each in undeclared if holds_addresses(each)}:
            kernel = find_entry(self._module, step).name
            self._lost |= holders & {each.name for each in writable(self._module, kernel)}
        watched = [each for each in undeclared if not holds_addresses(each)]
        if watched:
            self._watched = self._inputs(step, watched)

    def _carry_undeclared(self) -> None:
        """Only once a later launch is asked for, since it costs a run."""
        launch = self._watched
        if not launch or not self._run:
            return
        outputs = self._run(launch)
        for variable in launch.variables:
            data = outputs.allocations[variable.index]
            if not variable.name and not np.array_equal(data, variable.before.array):
                self._state.keep_undeclared(launch, variable, data.copy())
        self._watched = None


def _with_expected(launch: Launch, changed: Contents, step: RecipeStep) -> Launch:
    """What a launch does not change must stay as it is, with no tolerance."""
    allocations = []
    for allocation in launch.allocations:
        if allocation.name in changed:
            tolerance = step.tolerance_of(allocation.name)
            regions = tuple(replace(each, tolerance=tolerance) for each in allocation.regions)
            expected = Blob.of(changed[allocation.name])
            allocations.append(replace(allocation, expected=expected, regions=regions))
        else:
            allocations.append(replace(allocation, expected=allocation.before))
    surfaces = []
    for surface in launch.surfaces:
        if surface.name in changed:
            expected = Blob.of(changed[surface.name])
            tolerance = step.tolerance_of(surface.name)
            surfaces.append(replace(surface, expected=expected, tolerance=tolerance))
        else:
            surfaces.append(replace(surface, expected=_before(surface)))
    return replace(launch, allocations=tuple(allocations), surfaces=tuple(surfaces))


def _before(source: Allocation | Surface) -> Blob:
    if isinstance(source, Allocation):
        return source.before
    return source.before or Blob.of(bytes(source.shape.size))


def _named(launch: Launch) -> dict[str, Allocation | Surface]:
    """All that it can write, but for undeclared variables."""
    return {each.name: each for each in launch.allocations + launch.surfaces if each.name}


def step_module(variant: Variant, module: Module, step: RecipeStep) -> Module:
    """The module that a step launches: with `split`, one without the other kernels."""
    if not variant.split:
        return module
    kept = find_entry(module, step)
    editor = Editor(parse(module))
    for function in editor.parsed.functions.values():
        if function.is_entry and function.body_span and function.name != kept.name:
            editor.splice(function.start, function.body_span[1] + 1, "")
    return Module(editor.text(), f"{module.origin}[{kept.name}]")


def find_entry(module: Module, step: RecipeStep) -> Function:
    """By its PTX name, or by the C++ name that was mangled into it."""
    parsed = parse(module)
    try:
        return parsed.entry(find_kernel(module, step.kernel))
    except InputError as error:
        raise step.where.at("kernel").error(str(error)) from None


def contents_of(launch: Launch, outputs: Outputs) -> Contents:
    named = [each for each in launch.allocations if each.name]
    buffers = {each.name: outputs.allocations[each.index][: each.size].copy() for each in named}
    surfaces = {each.name: outputs.surfaces[each.offset].copy() for each in launch.surfaces}
    return buffers | surfaces


def reference_answer(step: RecipeStep, launch: Launch) -> Contents:
    assert step.reference
    outputs = list(_named(launch))
    returned = step.reference.call_with({**step.values, **_offered(step, launch)})
    if not isinstance(returned, Mapping) or not returned:
        example = outputs[-1] if outputs else "out"
        raise step.reference.error(f'must return its outputs by name, as in {{"{example}": array}}')
    for name in returned:
        if name not in outputs:
            hint = suggest(str(name), outputs)
            raise step.reference.error(f"returned {name!r}, which the launch cannot write. {hint}")
    try:
        return {name: step.resources[name].raw(values) for name, values in returned.items()}
    except (ValueError, OverflowError) as error:
        raise step.reference.error(f"returned something else than expected: {error}") from None


def _offered(step: RecipeStep, launch: Launch) -> dict[str, Any]:
    """What a reference may take as parameters: the launch's inputs, by name."""
    leaves = [leaf for argument in step.arguments for _, leaf in argument.leaves()]
    raw = {}
    # A launch's textures have no names. It has one for each image and sampler that is passed, in
    # this order, and then one for each that is bound.
    passed = dict.fromkeys((leaf.value, leaf.sampler) for leaf in leaves if leaf.kind == "texture")
    names = [name for name, _ in passed]
    names += [binding.value for binding in step.bindings if binding.kind == "texture"]
    for name, texture in zip(names, launch.textures, strict=True):
        if not texture.window:
            raw[name] = texture.data.array
    raw |= {name: _before(source).array for name, source in _named(launch).items()}
    addresses = {each.name: each.base for each in launch.allocations if each.name}
    offered = {name: step.resources[name].typed(data.copy()) for name, data in raw.items()}
    scalars = {
        leaf.name: leaf.element.dtype.type(leaf.value)
        for leaf in leaves
        if leaf.name and leaf.element
    }
    return {"addresses": addresses} | offered | scalars


@dataclass
class HeldData:
    data: Array
    filling: tuple[int, int] = (0, 0)  # the frame and the size that it was filled for
    pointers: dict[int, Target] = field(default_factory=dict)  # by byte offset


class ChainState:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.named: dict[str, HeldData] = {}
        self.undeclared: dict[str, HeldData] = {}  # variables that a kernel changed, by symbol

    def of(self, resource: Resource, step: RecipeStep) -> HeldData:
        """It is filled on first use, and again when its size changes or `each_frame` asks."""
        frame = step.values["frame"] if resource.refills else 0
        filling = frame, resource.size
        held = self.named.get(resource.name)
        if not held or held.filling != filling:
            held = HeldData(self._filled(resource, step), filling, dict(resource.pointers))
            self.named[resource.name] = held
        return held

    def _filled(self, resource: Resource, step: RecipeStep) -> Array:
        if resource.symbol:
            variable = declaration(self.module, resource)
            if resource.fill is None:
                return initial_bytes(self.module, variable)
        return resource.filled(step.values)

    def keep(self, name: str, launch: Launch, data: Array) -> None:
        """What a launch left in a buffer, a surface or a declared variable."""
        allocation = next((each for each in launch.allocations if each.name == name), None)
        pointers = _pointers_in(launch, allocation, data) if allocation else {}
        self.named[name] = replace(self.named[name], data=data, pointers=pointers)

    def keep_undeclared(self, launch: Launch, allocation: Allocation, data: Array) -> None:
        pointers = _pointers_in(launch, allocation, data)
        self.undeclared[allocation.symbol] = HeldData(data, pointers=pointers)


def _pointers_in(launch: Launch, allocation: Allocation, data: Array) -> dict[int, Target]:
    """By name, since each launch gives its buffers other addresses."""
    if not allocation.may_gain_pointers:
        return {}
    bases = {each.index: each.base for each in launch.allocations}
    found = Relocation(launch, bases, handles={}).restore(allocation, data.copy())
    targets = {each.index: each for each in launch.allocations}
    pointers = {}
    for pointer in found:
        target = targets[pointer.allocation]
        name = target.name or target.symbol
        pointers[pointer.offset] = Target(name, pointer.delta, is_undeclared=not target.name)
    return pointers


class Assembly:
    """One step's launch: its arguments, the declared variables, and all that those point to."""

    def __init__(self, state: ChainState, step: RecipeStep) -> None:
        self._state = state
        self._step = step
        self._builder = LaunchBuilder()
        self._indexes: dict[tuple[str, bool], int] = {}  # by name, and whether it is undeclared
        self._images: dict[tuple[str, str, Sampler | None], int] = {}
        # Buffers whose pointers are yet to be stored.
        self._unfollowed: list[tuple[int, HeldData]] = []

    def launch(self, module: Module, entry: Function, undeclared: Iterable[Variable]) -> Launch:
        step = self._step
        size, placed = lay_out(step.arguments, entry, step.where)
        for offset, argument in placed:
            self._pass(offset, argument)
        for binding in step.bindings:
            check_declared(binding, module)
            self._image(binding, reference=binding.name)
        for resource in step.resources.values():
            if resource.symbol:
                self._buffer(resource.name)
        for variable in undeclared:
            self._undeclared(variable.name)
        while self._unfollowed:
            self._follow(*self._unfollowed.pop())
        launch = self._builder.build(
            module,
            entry.name,
            grid=step.grid,
            block=step.block,
            shared_bytes=step.shared_bytes,
            args_bytes=size,
        )
        for problem in inconsistencies(launch):
            raise step.where.error(problem)
        return replace(launch, sequence=step.sequence, lanes=step.lanes)

    def _pass(self, offset: int, argument: Argument) -> None:
        if argument.kind == "scalar":
            self._builder.pass_bytes(offset, argument.stored())
        elif argument.kind == "pointer":
            self._builder.pass_pointer(offset, self._buffer(argument.value), argument.delta)
        else:
            key = argument.kind, argument.value, argument.sampler
            if key not in self._images:
                self._images[key] = self._image(argument)
            self._builder.pass_image(offset, self._images[key])

    def _buffer(self, name: str) -> int:
        if (name, False) not in self._indexes:
            resource = self._step.resources[name]
            held = self._state.of(resource, self._step)
            symbol = declaration(self._state.module, resource).name if resource.symbol else ""
            index = self._builder.add_buffer(
                held.data,
                name=name,
                regions=resource.regions,
                symbol=symbol,
                may_gain_pointers=resource.may_hold_pointers,
            )
            self._indexes[name, False] = index
            self._unfollowed.append((index, held))
        return self._indexes[name, False]

    def _undeclared(self, symbol: str) -> int:
        """Nothing says what it should hold afterwards, so it is not compared."""
        if (symbol, True) not in self._indexes:
            module = self._state.module
            held = self._state.undeclared.get(symbol)
            held = held or HeldData(initial_bytes(module, module_variables(module)[symbol]))
            index = self._builder.add_buffer(
                held.data,
                regions=(Region(0, held.data.size, ignored=True),),
                symbol=symbol,
                may_gain_pointers=True,
            )
            self._indexes[symbol, True] = index
            self._unfollowed.append((index, held))
        return self._indexes[symbol, True]

    def _follow(self, holder: int, held: HeldData) -> None:
        for offset, target in held.pointers.items():
            add = self._undeclared if target.is_undeclared else self._buffer
            self._builder.store_pointer(holder, offset, add(target.name), target.delta)

    def _image(self, argument: Argument, *, reference: str = "") -> int:
        resource = self._step.resources[argument.value]
        assert resource.image
        assert argument.sampler
        if over := resource.over:
            if argument.kind == "surface":
                raise argument.where.error("a surface cannot lie over a buffer")
            window = Window(self._buffer(over.name), over.delta, resource.pitch)
            return self._builder.add_texture(
                resource.image, window, argument.sampler, reference=reference
            )
        data = self._state.of(resource, self._step).data
        if argument.kind == "texture":
            return self._builder.add_texture(
                resource.image, data, argument.sampler, reference=reference
            )
        before = data if data.any() else None
        return self._builder.add_surface(
            resource.image, before, name=resource.name, reference=reference
        )
