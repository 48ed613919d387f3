"""Which texels a kernel wrote, where a capture does not hold what a surface contained before."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pytest_d4r.judge.parts import SurfacePart
from pytest_d4r.model import Array, Outputs
from pytest_d4r.support.digests import digest

SECOND_FILL = 0xA5


@dataclass(frozen=True)
class Produced:
    """What one device made of a launch."""

    outputs: Outputs  # over surfaces that started as zeros
    refilled: Callable[[], Outputs]  # over `SECOND_FILL`; the first call costs a replay


def unwritten(part: SurfacePart, produced: Produced) -> Array:
    """True for each element that kept its fill in both replays."""
    untouched: Array = part.bits(part.raw(produced.outputs)) == 0
    if untouched.any():
        fill = part.bits(np.full(part.source.shape.size, SECOND_FILL, np.uint8))
        untouched &= part.bits(part.raw(produced.refilled())) == fill
    return untouched


def mask_digest(mask: Array) -> str:
    return digest(np.packbits(mask))[:16]
