"""The distinct modules of a compile-only run: from captures, recipes and binaries."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from pytest_d4r.devices.protocol import Device
from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import module_files, read_binary
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.run.cases import Case
from pytest_d4r.run.choice import DeviceChoice
from pytest_d4r.run.kinds import open_device
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.selection import by_kernel, by_shard, find_cases
from pytest_d4r.sources.capture.zluda_trace import is_trace
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.text import agreeing

_NO_MODULE = Module("", "")


@dataclass(frozen=True, eq=False)
class Unit:
    """One module, or the error that stands where a module should be."""

    id: str
    option: str  # which option names its source
    source: Path
    module: Module = _NO_MODULE
    original: Module | None = None  # what --d4r-ptx replaced
    labels: tuple[str, ...] = ()  # of the launches that use it
    error: D4rError | None = None

    @cached_property
    def kernels(self) -> list[str]:
        return entry_names(self.module.ptx)

    @property
    def kernel(self) -> str:
        return self.names[0]

    @property
    def names(self) -> tuple[str, ...]:
        """What --d4r-kernel may call it."""
        return (*self.kernels, *self.labels) or (self.id,)


def find_units(plan: Plan) -> tuple[list[Unit], list[str]]:
    """The selected units, and remarks on their sources."""
    remarks: list[str] = []
    units = _distinct([*_of_launches(plan), *_of_binaries(plan, remarks)])
    if not units:
        raise UsageError(
            "there is no PTX to compile. Name some with --d4r-capture, --d4r-recipe, --d4r-dll or "
            "--d4r-modules."
        )
    units = by_kernel(units, plan.narrowing.kernels)
    if plan.inputs.forced and not any(unit.original for unit in units):
        raise UsageError(f"{plan.settings.ptx} defines none of the selected launches' kernels")
    if plan.narrowing.shard:
        units = by_shard(units, plan.narrowing.shard)
    return units, remarks


def _of_launches(plan: Plan) -> Iterator[Unit]:
    if not (plan.settings.capture or plan.settings.recipe):
        return
    # A recipe is compiled to PTX as it would be for any device that is not NVIDIA's.
    device = open_device(DeviceChoice("cpu"))
    for case in find_cases(plan.inputs, skip_traces=True)[0]:
        yield _of_case(case, device)


def _of_case(case: Case, device: Device) -> Unit:
    unit = Unit(
        f"{case.group}-{safe_name(case.kernel)}", case.option, case.source, labels=case.names
    )
    try:
        own = case.own_module(device)
    except D4rError as error:
        return replace(unit, error=error)
    if case.edited:
        return replace(unit, module=case.module(device), original=own)
    return replace(unit, module=own)


def _of_binaries(plan: Plan, remarks: list[str]) -> Iterator[Unit]:
    settings = plan.settings
    traces = tuple(filter(is_trace, settings.capture))
    for option, paths in (("dll", settings.dll), ("modules", (*settings.modules, *traces))):
        for path in paths:
            units = [
                unit for file in module_files([path]) for unit in _of_file(file, option, remarks)
            ]
            if not units:
                raise UsageError(f"--d4r-{option}: {path} holds no PTX")
            yield from units


def _of_file(file: Path, option: str, remarks: list[str]) -> Iterator[Unit]:
    unit = Unit(safe_name(file.name), option, file)
    try:
        binary = read_binary(file)
    except D4rError as error:
        yield replace(unit, error=error)
        return
    remarks += binary.notes
    if lacking := len(binary.without_ptx):
        verb = agreeing(lacking, "holds", "hold")
        remarks.append(f"{file}: {lacking} of its fatbins {verb} no PTX")
    for build in binary.builds:
        is_whole_file = build.file_name == file.name
        name = unit.id if is_whole_file else f"{unit.id}-{PurePath(build.file_name).stem}"
        yield replace(unit, id=name, module=build.module)


def _distinct(units: list[Unit]) -> list[Unit]:
    """Each module once, under the name of its first use. A digest tells equal names apart."""
    merged: dict[str, Unit] = {}
    for unit in units:
        key = str(unit.error) if unit.error else unit.module.digest
        first = merged.setdefault(key, unit)
        if first is not unit:
            merged[key] = replace(first, labels=tuple(dict.fromkeys(first.labels + unit.labels)))
    uses = Counter(unit.id for unit in merged.values())
    return [
        replace(unit, id=f"{unit.id}-{digest(key)[:8]}") if uses[unit.id] > 1 else unit
        for key, unit in merged.items()
    ]
