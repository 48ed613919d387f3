"""How a launch's outputs differ, as the plain data that a `Result` carries between processes.

Nothing here imports NumPy, so that a process that only reports need not load it.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class OutputResult:
    """One output that differs from the capture."""

    key: str
    title: str
    type: str | None
    places: tuple[str, ...]
    figures: tuple[str, ...] = ()  # the numbers below, in words
    differing: int = 0
    measured: int = 0
    # A mismatch with a NaN or an infinity makes these three infinitely bad.
    max_abs: float = 0
    max_ulp: int | float = 0
    psnr: float = math.inf
    nan: int = 0
    inf: int = 0
    nonfinite: int = 0
    written: int | None = None  # with `total`, for a partly written surface
    total: int | None = None


@dataclass(frozen=True)
class MovementResult:
    """One output that differs between the baseline and the candidate."""

    key: str
    title: str
    rose: int
    fell: int
    level: int
    unranked: int
    dropped: int
    place: str
