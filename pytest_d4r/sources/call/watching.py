"""Adds to a gated launch the variables that either side may write, and that it does not hold."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from pytest_d4r.errors import UnprovenError
from pytest_d4r.model import Allocation, Blob, Launch, Module, Region, Tolerance
from pytest_d4r.model.builder import address_of
from pytest_d4r.model.relocation import WORD
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.syntax import Variable, align_up
from pytest_d4r.sources.call.signature import Slot
from pytest_d4r.sources.recipe.variables import (
    holds_addresses,
    initial_bytes,
    module_variables,
    writable,
)
from pytest_d4r.support.cxx import cxx_name

if TYPE_CHECKING:  # a capture needs no compiler
    from pytest_d4r.sources.call.variable_types import VariableTypes

_GAP = 1 << 20  # so that no pointer to the end of an allocation leads into a variable


@dataclass(frozen=True)
class Watch:
    types: "VariableTypes | None" = None  # where there is a C++ source to ask
    tolerance: Tolerance | None = None
    scratch: Collection[str] = ()

    def extended(self, ours: Launch, theirs: Launch) -> Launch:
        """`ours` itself if there are none. `theirs` is the same launch as the baseline runs it."""
        listed = {each.symbol for each in ours.variables + theirs.variables}
        variables: dict[str, Variable] = {}
        starts: dict[str, Blob] = {}
        for side in (theirs, ours):
            for written in writable(side.module, side.kernel):
                is_scratch = written.name in self.scratch or _name(written) in self.scratch
                if not (is_scratch or written.name in listed):
                    variable, contents = _common_start(written, ours.module, theirs.module)
                    variables[variable.name] = variable
                    starts[variable.name] = contents
        if not variables:
            return ours
        allocations = list(ours.allocations)
        declared = sorted(variables.values(), key=_name)
        for slot in self.types.slots(declared) if self.types else map(Slot, declared):
            allocations.append(self._allocation(allocations, slot, starts[slot.variable.name]))
        return replace(ours, allocations=tuple(allocations))

    def _allocation(self, others: list[Allocation], slot: Slot, contents: Blob) -> Allocation:
        index = max((each.index for each in others), default=-1) + 1
        end = max((each.base + each.size for each in others), default=0)
        element = slot.stored_element
        is_float = bool(element and element.is_float)
        region = Region(0, contents.size, element, tolerance=self.tolerance if is_float else None)
        return Allocation(
            index=index,
            base=max(address_of(index), align_up(end + 1, _GAP)),
            before=contents,
            regions=(region,),
            name=_name(slot.variable),
            symbol=slot.variable.name,
            may_gain_pointers=not element or (element.size == WORD and not is_float),
        )


@lru_cache(maxsize=256)
def same_variable(symbol: str, module: Module) -> str:
    """Its symbol in another module. That of a file's private variable holds the file's name."""
    declared = parse(module).scope.variables
    if symbol in declared:
        return symbol
    alike = [each for each in declared if cxx_name(each).name == cxx_name(symbol).name]
    return alike[0] if len(alike) == 1 else symbol


def _name(variable: Variable) -> str:
    return cxx_name(variable.name).name


@lru_cache(maxsize=256)
def _common_start(written: Variable, ours: Module, theirs: Module) -> tuple[Variable, Blob]:
    """Our module's declaration of a variable, and the bytes with which both sides start it."""
    new = module_variables(ours).get(same_variable(written.name, ours))
    old = module_variables(theirs).get(same_variable(written.name, theirs))
    if not (new and old):
        raise _unproven(written, "only one side has it")
    if new.size != old.size:
        raise _unproven(written, "its size differs between the sides")
    if holds_addresses(new) or holds_addresses(old):
        raise _unproven(written, "it starts with addresses", can_be_given=True)
    contents = initial_bytes(ours, new)
    if not np.array_equal(contents, initial_bytes(theirs, old)):
        raise _unproven(written, "its initial value differs between the sides", can_be_given=True)
    return new, Blob.of(contents)


def _unproven(variable: Variable, reason: str, *, can_be_given: bool = False) -> UnprovenError:
    fix = (
        "Give it a value (`symbols` in a call, `variables` in a recipe)"
        if can_be_given
        else "Declare it alike on both sides"
    )
    return UnprovenError(
        f"the variable {_name(variable)} cannot be compared, as {reason}, and the kernel may write "
        f"it. {fix}, or name it in `scratch` (of the call, or of d4r.toml) if it is no output."
    )
