"""A finding in words, and as plain data."""

from math import prod
from typing import Any

import numpy as np

from pytest_d4r.bisect.findings import Evidence, Finding, values_of
from pytest_d4r.bisect.tracing import Side
from pytest_d4r.devices.cpu.lanes import coordinates
from pytest_d4r.launch import ELEMENTS, Array
from pytest_d4r.ptx.effects import types_in
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.probes import Register
from pytest_d4r.ptx.syntax import TYPE_BYTES

_VERDICTS = {
    Evidence.RESULT: "its result differs although its operands agree",
    Evidence.EDITED: "it was edited and it ran, and no computed result differs before it",
    Evidence.STORE: "memory holds another value after this store, and no computed result differs",
    Evidence.READ: "it reads another value, and no computed result or store differs",
    Evidence.SURFACE_STORE: "it writes the surface that differs, and no computed result differs",
}


def explain(finding: Finding, sides: tuple[Side, Side]) -> tuple[list[str], dict[str, Any]]:
    probe, launch = finding.probe, sides[0].launch
    block, thread = divmod(finding.thread, prod(launch.block))
    texts = [
        parse(side.launch.module).statement(site.instruction)
        if site.is_present
        else "(no instruction)"
        for side, site in zip(sides, probe.sites, strict=True)
    ]
    shown, types = int(probe.sites[1].is_present), types_in(probe.instruction) or [""]

    def named(words: Array, registers: tuple[Register, ...]) -> dict[str, str]:
        values = values_of(words[finding.lane : finding.lane + 1], registers)
        names = (
            f"word {n}" if r.name.startswith("d4r_back") else r.name
            for n, r in enumerate(registers)
        )
        return {
            name: _show(int(v[0]), r, types)
            for name, r, v in zip(names, registers, values, strict=True)
        }

    facts: dict[str, Any] = {
        "file": sides[shown].launch.module.origin,
        "line": probe.instruction.line,
        "instruction": texts[shown],
        "evidence": finding.evidence.name.lower(),
        "block": coordinates(block, launch.grid),
        "thread": coordinates(thread, launch.block),
        "operands": named(finding.operands, probe.operands),
        "good": named(finding.results[0], probe.results),
        "bad": named(finding.results[1], probe.results),
    }
    lines = [f"{facts['file']}:{facts['line']}: {_VERDICTS[finding.evidence]}"]
    lines += (
        [f"  good: {texts[0]}", f"  bad:  {texts[1]}"] if probe.is_edited else [f"  {texts[1]}"]
    )
    lines.append(f"block {facts['block']}, thread {facts['thread']}")
    for key in (key for key in ("operands", "good", "bad") if facts[key]):
        lines.append(
            f"{key + ':':9} " + ", ".join(f"{name} = {value}" for name, value in facts[key].items())
        )
    return lines, facts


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
