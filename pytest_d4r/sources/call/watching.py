"""Adds to a call the variables that either side may write and that the test did not list."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

import numpy as np

from pytest_d4r.errors import UnprovenError
from pytest_d4r.model import Allocation, Blob, Launch, Module, Region, Tolerance
from pytest_d4r.model.builder import address_of
from pytest_d4r.model.relocation import WORD
from pytest_d4r.ptx.names import kernels_named
from pytest_d4r.ptx.syntax import Variable
from pytest_d4r.run.baselines import same_variable
from pytest_d4r.sources.call.signature import Slot
from pytest_d4r.sources.call.variable_types import VariableTypes
from pytest_d4r.sources.recipe.variables import (
    holds_addresses,
    initial_bytes,
    module_variables,
    writable,
)
from pytest_d4r.support.cxx import cxx_name


class Watch:
    def __init__(
        self, types: VariableTypes, tolerance: Tolerance | None, scratch: Collection[str]
    ) -> None:
        self._types = types
        self._tolerance = tolerance
        self._scratch = scratch

    def extended(self, ours: Launch, theirs: Launch) -> Launch:
        """`ours` itself if there are none. `theirs` is the same call as the baseline runs it."""
        if not kernels_named(theirs.module, theirs.kernel):  # which its device reports
            return ours
        listed = {each.symbol for each in ours.variables + theirs.variables}
        variables: dict[str, Variable] = {}
        starts: dict[str, Blob] = {}
        for side in (theirs, ours):
            for written in writable(side.module, side.kernel):
                is_scratch = written.name in self._scratch or _name(written) in self._scratch
                if not (is_scratch or written.name in listed):
                    variable, contents = _common_start(written, ours.module, theirs.module)
                    variables[variable.name] = variable
                    starts[variable.name] = contents
        if not variables:
            return ours
        allocations = list(ours.allocations)
        for slot in self._types.slots(sorted(variables.values(), key=_name)):
            allocations.append(self._allocation(len(allocations), slot, starts[slot.variable.name]))
        return replace(ours, allocations=tuple(allocations))

    def _allocation(self, index: int, slot: Slot, contents: Blob) -> Allocation:
        element = slot.stored_element
        is_float = bool(element and element.is_float)
        region = Region(0, contents.size, element, tolerance=self._tolerance if is_float else None)
        return Allocation(
            index=index,
            base=address_of(index),
            before=contents,
            regions=(region,),
            name=_name(slot.variable),
            symbol=slot.variable.name,
            may_gain_pointers=not element or (element.size == WORD and not is_float),
        )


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
    fix = "Give it a value in `symbols`" if can_be_given else "Declare it alike on both sides"
    return UnprovenError(
        f"the variable {_name(variable)} cannot be compared, as {reason}, and the kernel may write "
        f"it. {fix}, or name it in `scratch` if it is no output."
    )
