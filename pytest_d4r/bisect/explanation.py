"""A suspect in words, and as plain data."""

from math import prod
from typing import Any

import numpy as np

from pytest_d4r.bisect.suspects import Clue, Suspect, values_of
from pytest_d4r.bisect.tracing import TracedSide
from pytest_d4r.devices.cpu.lanes import coordinates
from pytest_d4r.model import ELEMENTS, Array
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.probes import Register, Site
from pytest_d4r.ptx.syntax import TYPE_BYTES, types_in

_REASONS = {
    Clue.RESULT: "its result differs although its operands agree",
    Clue.EDITED: "it was edited and it ran, and no computed result differs before it",
    Clue.STORE: "memory holds another value after this store, and no computed result differs",
    Clue.READ: "it reads another value, and no computed result or store differs",
    Clue.SURFACE_STORE: "it writes the surface that differs, and no computed result differs",
}


def explain(
    suspect: Suspect, sides: tuple[TracedSide, TracedSide]
) -> tuple[list[str], dict[str, Any]]:
    """The lines of the answer, and its facts for --json."""
    probe = suspect.probe
    good, bad = sides
    good_site, bad_site = probe.sites
    good_text = _statement(good, good_site)
    bad_text = _statement(bad, bad_site)
    shown = bad if bad_site.is_present else good
    block, thread = divmod(suspect.thread, prod(good.launch.block))
    registers = {
        "operands": _by_name(suspect, suspect.operands, probe.operands),
        "good": _by_name(suspect, suspect.good_results, probe.results),
        "bad": _by_name(suspect, suspect.bad_results, probe.results),
    }
    facts: dict[str, Any] = {
        "file": shown.launch.module.origin,
        "line": probe.instruction.line,
        "instruction": bad_text if bad_site.is_present else good_text,
        "evidence": suspect.clue.name.lower(),
        "block": coordinates(block, good.launch.grid),
        "thread": coordinates(thread, good.launch.block),
        **registers,
    }

    lines = [f"{facts['file']}:{facts['line']}: {_REASONS[suspect.clue]}"]
    if probe.is_edited:
        lines += [f"  good: {good_text}", f"  bad:  {bad_text}"]
    else:
        lines.append(f"  {bad_text}")
    lines.append(f"block {facts['block']}, thread {facts['thread']}")
    for title, values in registers.items():
        if values:
            listed = ", ".join(f"{name} = {value}" for name, value in values.items())
            lines.append(f"{title + ':':9} {listed}")
    return lines, facts


def _statement(side: TracedSide, site: Site) -> str:
    if not site.is_present:
        return "(no instruction)"
    return parse(side.launch.module).statement(site.instruction)


def _by_name(suspect: Suspect, words: Array, registers: tuple[Register, ...]) -> dict[str, str]:
    """What each register holds in the lane that differs."""
    types = types_in(suspect.probe.instruction)
    columns = values_of(words, registers)
    shown = {}
    for number, register in enumerate(registers):
        # What a store wrote is read back into registers of ours, which the user does not know.
        name = f"word {number}" if register.name.startswith("d4r_back") else register.name
        shown[name] = _show(int(columns[number][suspect.lane]), register, types)
    return shown


def _show(bits: int, register: Register, types: list[str]) -> str:
    """The bits, and the floats that they stand for if the instruction has a type of that size."""
    if register.type == "pred":
        return str(bits)
    size = TYPE_BYTES[register.type]
    fitting = {name.removesuffix("x2") for name in types if TYPE_BYTES.get(name) == size}
    element = ELEMENTS.get(fitting.pop()) if len(fitting) == 1 else None
    text = f"0x{bits:0{2 * size}x}"
    if not (element and element.is_float):
        return text
    values = element.values(np.array([bits], f"u{size}").view(element.bits))
    return f"{text} ({' '.join(f'{value:.9g}' for value in values)})"
