"""Reports of made-up outputs. The product compares them, and no device runs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from pytest_d4r.judge.evidence import Replay
from pytest_d4r.judge.movement import movement_results, movements
from pytest_d4r.judge.outputs import compare, output_results
from pytest_d4r.judge.parts import SECOND_FILL, Produced
from pytest_d4r.judge.result import Direction, Outcome, Result, State
from pytest_d4r.model import (
    ELEMENTS,
    FORMATS,
    Allocation,
    Blob,
    ImageShape,
    Launch,
    Module,
    Outputs,
    Region,
    Surface,
)
from pytest_d4r.report.documents import Report, to_json
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.report.page import to_html
from pytest_d4r.report.pictures import pictures

EMPTY = Launch(Module("", ""), "kernel", (1, 1, 1), (1, 1, 1))
FAILED = {"outcome": Outcome.FAIL, "state": State.REGRESSED, "reasons": ("it differs",)}
PASSED = {"outcome": Outcome.PASS, "state": State.IDENTICAL}


def raw(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def result(name, **facts):
    plain = Result(name, "capture", "kernel", 1, "cpu", "pytest", test=f"test[{name}]")
    words = {"outcome": Outcome, "verdict": Outcome, "state": State, "direction": Direction}
    return replace(plain, **facts | {key: words[key](facts[key]) for key in words.keys() & facts})


def shape_of(texels, element):
    height, width, channels = texels.shape
    formats = [each for each in FORMATS.values() if each.element.name == element]
    texel_format = next(each for each in formats if each.channels in (None, channels))
    return ImageShape(width, height, channels, texel_format)


def of_surface(name, element, expected, *, shape=None, unwritten=None, facts=None, **sides):
    """Arrays are (height, width, channels). `unwritten` marks what the candidate left alone."""
    shape = shape or shape_of(expected, element)
    surface = Surface((0,), shape, Blob.of(shape.raw(expected)), **(facts or {}))
    produced = {}
    for side, texels in sides.items():
        refilled = texels.copy()
        if unwritten is not None and side == "candidate":
            refilled.view(np.uint8).reshape(*unwritten.shape, -1)[unwritten] = SECOND_FILL
        second = Outputs({}, {0: shape.raw(refilled)})
        produced[side] = Produced(Outputs({}, {0: shape.raw(texels)}), lambda it=second: it)
    return examined(name, replace(EMPTY, surfaces=(surface,)), produced)


def of_memory(name, element, expected, *, regions=None, launch=EMPTY, tolerance=None, **sides):
    """The output is allocation 0. `launch` may bring further ones, which stay as they are."""
    size = expected.nbytes
    regions = regions or (Region(0, size, ELEMENTS.get(element), tolerance=tolerance),)
    output = Allocation(
        0, 0, Blob.of(np.full(size, 0x5A, np.uint8)), Blob.of(raw(expected)), regions
    )
    others = {each.index: each.before.array for each in launch.allocations}
    produced = {
        side: Produced(Outputs({0: raw(data), **others}, {}), None) for side, data in sides.items()
    }
    return examined(name, replace(launch, allocations=(output, *launch.allocations)), produced)


def examined(name, launch, produced):
    """A failed result, and its pictures."""
    replays = {side: Replay(launch, each, compare(launch, each)) for side, each in produced.items()}
    found = result(name, **FAILED, outputs=output_results(replays["candidate"].comparison))
    if "baseline" in produced:
        moved = movements(launch, produced["baseline"], produced["candidate"])
        found = replace(
            found,
            direction=Direction.MIXED,
            baseline_outputs=output_results(replays["baseline"].comparison),
            movements=movement_results(moved),
        )
    return found, pictures(replays)


def write(*entries, path="report.html", **facts):
    """Each entry is a result, or a result and its pictures. Returns the JSON report."""
    gallery = Gallery()
    results = []
    for entry in entries:
        if isinstance(entry, Result):
            results.append(entry)
        else:
            results.append(entry[0])
            gallery.add(*entry)
    status = int(any(each.has_failed for each in results))
    report = replace(Report(results, (), status, is_complete=True), **facts)
    Path(path).write_text(to_html(report, gallery), "utf-8")
    return json.loads(to_json(report, gallery))
