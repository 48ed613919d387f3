"""What `d4r inspect` finds in a binary, as the plain data that `--json` prints."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pytest_d4r.ptx.binaries.amdgpu import is_code_object, read_code_object
from pytest_d4r.ptx.binaries.modules import Build, parse_binary
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.ptxas import is_legacy
from pytest_d4r.ptx.syntax import Function, Variable
from pytest_d4r.support import limits, progress
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import read_bytes
from pytest_d4r.support.text import counted

ProblemFinder = Callable[[ParsedModule, str], object]  # what the CPU device lacks for a kernel
_PROGRESS_SECONDS = 2


def inspect_binary(path: Path, unsupported: ProblemFinder) -> dict[str, Any]:
    data = read_bytes(path, limits.ALLOCATION_BYTES)
    if is_code_object(data):
        return {"code_object": asdict(read_code_object(path))}
    binary = parse_binary(data, str(path))
    survey = _Survey(unsupported)
    modules: list[dict[str, Any]] = []
    next_report = time.monotonic() + _PROGRESS_SECONDS
    for build in binary.builds:
        if time.monotonic() >= next_report:
            next_report = time.monotonic() + _PROGRESS_SECONDS
            progress.show(
                f"inspect: {len(modules)} of {counted(len(binary.builds), 'PTX module')} read"
            )
        modules.append(survey.module(build))
    return {
        "fatbins": binary.fatbins,
        "fatbins_without_ptx": binary.without_ptx,
        "modules": modules,
        "notes": binary.notes,
    }


class _Survey:
    """A library's builds for different targets share most kernels, and each is decoded once."""

    def __init__(self, unsupported: ProblemFinder) -> None:
        self._unsupported = unsupported
        self._supported: set[str] = set()  # digests of kernels, with all that they can refer to

    def module(self, build: Build) -> dict[str, Any]:
        parsed = ParsedModule(build.module.ptx, build.module.origin)
        surroundings = _surroundings(parsed)
        return {
            "name": build.file_name,
            "ptx_version": parsed.version,
            "target": parsed.target,
            "kernels": [self._kernel(parsed, name, surroundings) for name in parsed.entries],
        }

    def _kernel(self, parsed: ParsedModule, name: str, surroundings: str) -> dict[str, Any]:
        entry = parsed.entry(name)
        key = digest(surroundings, _function_text(parsed, entry))
        problems = [] if key in self._supported else self._unsupported(parsed, name)
        if not problems:
            self._supported.add(key)
        return {
            "name": name,
            "parameters": [list(each) for each in entry.parameter_layout()],
            "unsupported": problems,
        }


def _surroundings(parsed: ParsedModule) -> str:
    """A digest of all but the kernels' bodies that decides what an instruction means."""
    dialect = parsed.address_bits, is_legacy(parsed.version, parsed.target)
    variables = [*parsed.scope.variables.values(), *parsed.scope.ranges.values()]
    functions = [
        name if each.is_entry else name + _function_text(parsed, each)
        for name, each in parsed.functions.items()
    ]
    return digest(repr(dialect), *map(_declaration, variables), *functions)


def _function_text(parsed: ParsedModule, function: Function) -> str:
    results = list(map(_declaration, function.results))
    parameters = list(map(_declaration, function.parameters))
    return f"{results} {parameters} {parsed.body_text(function)}"


def _declaration(variable: Variable) -> str:
    return repr(replace(variable, line=0))
