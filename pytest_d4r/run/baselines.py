"""What a baseline runs, and its outputs as the expected ones of a launch that has none."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pytest_d4r.devices.protocol import Device
from pytest_d4r.errors import DeviceError, UnprovenError
from pytest_d4r.model import Launch, Module, Outputs
from pytest_d4r.ptx.parser import entry_names, parse
from pytest_d4r.run.cases import Case
from pytest_d4r.run.device import Side
from pytest_d4r.run.edits import with_module
from pytest_d4r.sources.capture.recording import with_expected
from pytest_d4r.support.cxx import cxx_name, demangle, parameter_types

ONLY_JUDGE = "only the baseline could say what is right"
_NUMBER_WORDS = re.compile(r"\b(?:float|double|int|short|long|__half|__nv_bfloat16)(?=\d*\b)")


class SameSides(UnprovenError):
    def __init__(self) -> None:
        super().__init__(
            f"{ONLY_JUDGE}, and it is the same as the candidate "
            "(library, switches, overrides and module), which proves nothing"
        )


class BaselineFailed(UnprovenError):
    """For a launch that has no expected outputs of its own, so that the failure excuses nothing."""

    def __init__(self, failure: str) -> None:
        super().__init__(f"{ONLY_JUDGE}, and it failed: {failure}")


def baseline_launch(case: Case, launch: Launch, candidate: Side, baseline: Side) -> Launch | None:
    """None if it would only repeat the candidate. On one device, only modules can differ."""
    is_one_device = baseline.runs_as(candidate, launch.kernel)
    module = launch.module
    if case.baseline_edited:
        module = case.baseline_edited(baseline.info)
    elif is_one_device and case.edited:
        module = case.own_module(baseline)
    if is_one_device and module.digest == launch.module.digest:
        return None
    theirs = with_module(launch, module, case.kernel)
    if module is launch.module or not (case.needs_baseline and launch.variables):
        return theirs
    allocations = (
        replace(each, symbol=same_variable(each.symbol, module)) if each.symbol else each
        for each in launch.allocations
    )
    return replace(theirs, allocations=tuple(allocations))


@lru_cache(maxsize=256)
def same_variable(symbol: str, module: Module) -> str:
    """Its symbol in another module. That of a file's private variable holds the file's name."""
    declared = parse(module).scope.variables
    if symbol in declared:
        return symbol
    alike = [each for each in declared if cxx_name(each).name == cxx_name(symbol).name]
    return alike[0] if len(alike) == 1 else symbol


def expecting_baseline(case: Case, launch: Launch, candidate: Side, baseline: Side) -> Launch:
    theirs = baseline_launch(case, launch, candidate, baseline)
    if not theirs:
        raise SameSides
    _check_signatures(launch, theirs)
    return with_expected(launch, baseline_outputs(theirs, baseline))


class _Parameter(NamedTuple):
    size: int
    ptx_type: str
    cxx_type: str  # empty if it is not known

    def is_like(self, other: "_Parameter") -> bool:
        if self.cxx_type and other.cxx_type and self.cxx_type != other.cxx_type:
            return False
        # A type such as `.b32` says only how wide it is.
        kinds = {self.ptx_type[0], other.ptx_type[0]} - {"b"}
        is_float_and_integer = "f" in kinds and len(kinds) > 1
        return self.size == other.size and not is_float_and_integer


def _parameters(module: Module, kernel: str) -> list[_Parameter]:
    """Without qualifiers and the names of structs, which a rewrite may change and mean the same."""
    declared = parse(module).entry(kernel).parameters
    spelt = parameter_types(kernel, len(declared))
    return [
        _Parameter(each.size, each.type, " ".join(_NUMBER_WORDS.findall(text)))
        for each, text in zip(declared, spelt, strict=True)
    ]


@lru_cache(maxsize=64)
def _take_the_same(ours: Module, our_kernel: str, theirs: Module, their_kernel: str) -> bool:
    # A kernel that is missing is left for the device to report.
    if ours is theirs or their_kernel not in entry_names(theirs.ptx):
        return True
    new = _parameters(ours, our_kernel)
    old = _parameters(theirs, their_kernel)
    return len(new) == len(old) and all(map(_Parameter.is_like, new, old))


def _check_signatures(ours: Launch, theirs: Launch) -> None:
    """Both sides get the same bytes, which must mean the same to both."""
    if not _take_the_same(ours.module, ours.kernel, theirs.module, theirs.kernel):
        raise UnprovenError(
            f"{demangle(ours.kernel)} takes other parameters in {theirs.module.origin}, so the two "
            "sides cannot be given the same arguments. Wrap one in a kernel that takes the other's"
        )


def baseline_outputs(launch: Launch, baseline: Device) -> Outputs:
    try:
        return baseline.run(launch)
    except DeviceError as error:
        raise BaselineFailed(str(error)) from None
