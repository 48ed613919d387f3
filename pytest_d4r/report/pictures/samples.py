"""What the pictures of surfaces and of memory have in common. `samples.js` reads it."""

from typing import Any

import numpy as np

from pytest_d4r.judge.parts import BYTES
from pytest_d4r.model import Array
from pytest_d4r.report.pictures.packing import describe_type, pack
from pytest_d4r.report.pictures.subject import PictureSubject
from pytest_d4r.report.pictures.survey import ErrorSurvey


def elements_at(places: Array, channels: int) -> Array:
    """The indexes of all channels of some texels. In memory, a place is one element."""
    indexes: Array = places[:, None] * channels + np.arange(channels)
    return indexes.reshape(-1)


def samples(
    subject: PictureSubject, survey: ErrorSurvey, places: Array, channels: list[int]
) -> dict[str, Any]:
    """`places` are sorted, and none repeats."""
    indexes = elements_at(places, len(channels))
    expected = subject.expected[indexes]
    sides = []
    for name, side in subject.sides.items():
        difference = subject.differences.get(name)
        errors = difference.errors if difference and subject.part.element else None
        sides.append(
            {
                "name": name,
                # Most bits equal the capture's, so their xor packs to almost nothing.
                "xor": pack(side.bits[indexes] ^ expected),
                "kinds": pack(subject.kinds(name, indexes)),
                "kindCounts": survey.kind_counts[name].tolist(),
                "ulpCounts": np.trim_zeros(errors.ulp_histogram, "b").tolist() if errors else [],
            }
        )
    return {
        "title": subject.part.title,
        "type": describe_type(subject.part.element or BYTES),
        "channels": channels,
        "gaps": pack(np.diff(places, prepend=0).astype(np.uint64)),
        "capture": pack(expected),
        "sides": sides,
        "moves": pack(subject.moves(indexes)),
        "differing": survey.differing,
        "listed": pack(np.searchsorted(indexes, survey.listed).astype(np.uint32)),
    }
