"""The picture of a span of an allocation."""

import math
from typing import Any

import numpy as np

from pytest_d4r.judge.parts import MemoryPart, spans
from pytest_d4r.model import Array, Region
from pytest_d4r.report.pictures.operands import operands
from pytest_d4r.report.pictures.samples import samples
from pytest_d4r.report.pictures.subject import PictureSubject
from pytest_d4r.report.pictures.survey import ErrorSurvey

_STRIP_CELLS = 256
_SAMPLED_WHOLE = 2048  # elements
_NEIGHBOURS = np.arange(-2, 3)
_CLOSE_UP_SHARE = 1 / 4  # differences within this much of the span get a strip of their own
_STORED_POINTERS_SHOWN = 64


def memory_picture(subject: PictureSubject, part: MemoryPart) -> dict[str, Any]:
    count = subject.expected.size
    survey, whole = _strip(subject, range(count))
    strips = [whole]
    wanted = [survey.listed, survey.worst_of_cells]
    differing = range(survey.first, survey.last + 1)
    if count > _STRIP_CELLS and 1 < len(differing) <= count * _CLOSE_UP_SHARE:
        closer, strip = _strip(subject, differing)
        strips.append(strip)
        wanted.append(closer.worst_of_cells)
    if count <= _SAMPLED_WHOLE:
        indexes = np.arange(count)
    else:
        indexes = np.unique(np.add.outer(np.concatenate(wanted), _NEIGHBOURS).clip(0, count - 1))

    picture = samples(subject, survey, indexes, [0])
    picture["memory"] = {
        "start": part.span.start,
        "count": count,
        "allocationSize": part.source.size,
        "strips": strips,
        "regions": [_region(span) for span in spans(part.source)],
        "pointers": _pointers(part),
    }
    if lanes := part.launch.lanes:
        offsets = part.span.start + indexes * subject.expected.itemsize
        threads = offsets * lanes // part.source.size
        picture["operands"] = operands(part.launch, threads, without=part.source)
    return picture


def _strip(subject: PictureSubject, span: range) -> tuple[ErrorSurvey, dict[str, Any]]:
    step = math.ceil(len(span) / _STRIP_CELLS)

    def cell_of(indexes: Array) -> Array:
        cells: Array = (indexes - span.start) // step
        return cells

    survey = ErrorSurvey(subject, cell_of, math.ceil(len(span) / step), span=span)
    return survey, {
        "start": span.start,
        "stop": span.stop,
        "step": step,
        "counts": {name: counts.tolist() for name, counts in survey.cell_counts.items()},
        "worst": {name: indexes.tolist() for name, indexes in survey.worst.items()},
    }


def _region(span: Region) -> dict[str, Any]:
    name = span.element.name if span.element else "no type"
    if span.ignored:
        name = "ignored"
    elif span.tolerance:
        name += ", with a tolerance"
    return {"start": span.start, "stop": span.stop, "name": name}


def _pointers(part: MemoryPart) -> list[dict[str, Any]]:
    """Those that lead into the allocation, from the arguments and from memory."""
    index = part.source.index
    passed = [
        {"byte": pointer.delta, "name": f"pointer {pointer.offset}", "isArgument": True}
        for pointer in part.launch.pointers
        if pointer.allocation == index
    ]
    stored = [
        {
            "byte": pointer.delta,
            "name": f"pointer at byte {pointer.offset} of allocation {holder.index}",
            "isArgument": False,
        }
        for holder in part.launch.allocations
        for pointer in holder.pointers
        if pointer.allocation == index
    ]
    return [*passed, *stored[:_STORED_POINTERS_SHOWN]]
