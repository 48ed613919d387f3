"""The picture of a surface."""

import math
from typing import Any

import numpy as np

from pytest_d4r.judge.parts import SurfacePart
from pytest_d4r.model import Array, ImageShape
from pytest_d4r.report.pictures.operands import operands
from pytest_d4r.report.pictures.packing import pack
from pytest_d4r.report.pictures.samples import elements_at, samples
from pytest_d4r.report.pictures.subject import PictureSubject
from pytest_d4r.report.pictures.survey import ErrorSurvey
from pytest_d4r.report.pictures.writers import Runner, writers

_OVERVIEW_CELLS = 40_000
_CLOSE_UP_REACH = 16  # texels to each side of a listed one
_CLOSE_UP_TEXELS = 30_000  # in all close-ups together


def surface_picture(
    subject: PictureSubject, part: SurfacePart, run: Runner | None
) -> dict[str, Any]:
    shape = part.source.shape
    channels = len(part.channels)
    step = _cell_side(shape)
    across = math.ceil(shape.width / step)
    down = math.ceil(shape.height / step)

    def cell_of(indexes: Array) -> Array:
        rows, columns = np.divmod(indexes // channels, shape.width)
        cells: Array = (rows // step) * across + columns // step
        return cells

    survey = ErrorSurvey(subject, cell_of, across * down, channels=channels)
    # A cell is drawn from any sample in it, so one that has no worst texel gives its first.
    corners = np.add.outer(np.arange(down) * step * shape.width, np.arange(across) * step)
    is_clean = np.all([worst < 0 for worst in survey.worst.values()], axis=0)
    listed = survey.listed // channels
    wanted = [corners.reshape(-1)[is_clean], survey.worst_of_cells // channels, listed]
    if step > 1:
        wanted.append(_close_ups(listed, shape))
    texels = np.unique(np.concatenate(wanted))

    picture = samples(subject, survey, texels, part.channels)
    picture["surface"] = {
        "width": shape.width,
        "height": shape.height,
        "step": step,
        "hasRows": " y=" in shape.place(0, 0),
        "slices": _slice_names(shape),
        "cells": {
            name: pack((counts > 0).astype(np.uint8)) for name, counts in survey.cell_counts.items()
        },
    }
    if run and (threads := writers(subject.launch, part, run)) is not None:
        picture["operands"] = operands(subject.launch, threads[elements_at(texels, channels)])
    return picture


def _cell_side(shape: ImageShape) -> int:
    step = 1
    while math.ceil(shape.width / step) * math.ceil(shape.height / step) > _OVERVIEW_CELLS:
        step += 1
    return step


def _close_ups(centres: Array, shape: ImageShape) -> Array:
    """The texels around each of `centres` in turn, until there are enough."""
    is_kept = np.zeros((shape.height, shape.width), bool)
    count = 0
    for centre in centres.tolist():
        row, column = divmod(centre, shape.width)
        rows = slice(max(row - _CLOSE_UP_REACH, 0), row + _CLOSE_UP_REACH + 1)
        columns = slice(max(column - _CLOSE_UP_REACH, 0), column + _CLOSE_UP_REACH + 1)
        count += int(np.count_nonzero(~is_kept[rows, columns]))
        if count > _CLOSE_UP_TEXELS:
            break
        is_kept[rows, columns] = True
    return np.flatnonzero(is_kept)


def _slice_names(shape: ImageShape) -> list[str]:
    """Such as `z=3`, or `face=1 layer=0`. The one slice of a plain image has no name."""
    names = []
    for row in range(0, shape.height, shape.slice_height):
        words = shape.place(0, row).split()
        names.append(" ".join(word for word in words if not word.startswith(("x=", "y="))))
    return names
