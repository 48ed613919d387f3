"""What the HTML report draws of a launch's differences, small enough to travel and to embed.

A picture holds samples: the raw bits of some texels or elements, on every side. A small output is
sampled whole. Of a large one, the samples are the worst of each cell of an overview, the elements
that the page lists, and their neighbours. The page works out every value from those bits.
"""

from collections.abc import Mapping
from typing import Any

from pytest_d4r.judge.parts import SurfacePart
from pytest_d4r.report.pictures.drawing import memory_picture, surface_picture
from pytest_d4r.report.pictures.operands import Runner
from pytest_d4r.report.pictures.survey import Replayed, subjects


def pictures(replays: Mapping[str, Replayed], run: Runner | None = None) -> dict[str, Any]:
    """By the key of each output that differs on any side.

    `replays` has the `candidate`, and may have a `baseline` or a flaky launch's `repeat`. `run`
    runs a launch on the candidate. Without it, a surface's texels get no operands.
    """
    drawn = {}
    for subject in subjects(replays):
        part = subject.part
        if isinstance(part, SurfacePart):
            drawn[part.key] = surface_picture(subject, part, run)
        else:
            drawn[part.key] = memory_picture(subject, part)
    return drawn
