"""What a recipe's buffers, images and variables hold between launches, and a launch made of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pytest_d4r.model import Allocation, Array, Launch, Module, Region, Sampler, Window
from pytest_d4r.model.builder import LaunchBuilder
from pytest_d4r.model.consistency import inconsistencies
from pytest_d4r.model.relocation import Relocation
from pytest_d4r.ptx.syntax import Function, Variable
from pytest_d4r.sources.recipe.arguments import Argument, lay_out
from pytest_d4r.sources.recipe.bindings import check_declared
from pytest_d4r.sources.recipe.recipe import RecipeStep
from pytest_d4r.sources.recipe.resources import Resource, Target
from pytest_d4r.sources.recipe.variables import declaration, initial_bytes, module_variables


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
            if "fill" not in resource.where:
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
            self._image(binding, reference=binding.key)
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
            raise step.where.error("", problem)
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
                raise argument.where.error(argument.key, "a surface cannot lie over a buffer")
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
