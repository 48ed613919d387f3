"""What `d4r inspect PATH --zluda BUILD` finds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.judge.known_failures import KnownFailures
from pytest_d4r.ptx.binaries.modules import read_binary
from pytest_d4r.run.bench import Bench
from pytest_d4r.run.options import Options
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.survey import survey
from pytest_d4r.run.units import find_units
from pytest_d4r.sources.capture.store import PACK_NAME
from pytest_d4r.support.text import counted
from pytest_d4r.support.threads import usable_cores
from pytest_d4r.zluda.fatbins import Builds, builds_by_fatbin

_USUAL_TARGET = "gfx1100"  # zoc's own default


def inspect_with_zluda(path: Path, settings: Options) -> dict[str, Any]:
    plan = Plan.of(replace(settings, compile_only=settings.compile_only or _USUAL_TARGET))
    if len(plan.targets) > 1:
        raise UsageError("`d4r inspect` takes one target")
    tools = Bench.of(plan, plan.only_switches, KnownFailures({})).candidate
    fatbins, notes = _modules(path, plan)
    found = survey(fatbins, tools, plan.targets[0], settings.jobs or usable_cores())
    return found | {"notes": notes}


def _modules(path: Path, plan: Plan) -> tuple[list[Builds], list[str]]:
    if path.is_file() and path.name != PACK_NAME:
        binary = read_binary(path)
        if not binary.builds:
            raise InputError(f"{path} holds no PTX, so ZLUDA can run none of its kernels")
        notes = list(binary.notes)
        if lacking := len(binary.without_ptx):
            notes.append(f"ZLUDA can run no kernel of the {counted(lacking, 'fatbin')} with no PTX")
        return builds_by_fatbin([binary]), notes
    units, notes = find_units(Plan.of(replace(plan.settings, capture=(path,))))
    if errors := [unit.error for unit in units if unit.error]:
        raise errors[0]
    return [(unit.module,) for unit in units], notes
