"""How far one array of elements is from another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pytest_d4r.launch import Array, Element, Tolerance
from pytest_d4r.support.threads import map_slices

GRANULE = 1024  # elements to each flag of `Metrics.granules`
ULP_BUCKETS = 65  # bucket n counts distances of n binary digits
_PIECE = 1 << 18  # elements whose temporaries stay in cache
_SHARE = 2 * _PIECE  # for one thread
_WORTH_A_HISTOGRAM = 1 << 17


@dataclass(frozen=True)
class Errors:
    """Abs, ULP and squared errors cover the pairs in which both values are finite."""

    measured: int
    differing: int
    max_abs: float
    max_ulp: int
    squared: float
    peak: float
    nan: int
    inf: int
    nonfinite: int  # differing pairs in which either value is not finite
    newly_nonfinite: int
    beyond_tolerance: int
    ulp_histogram: Array
    worst: tuple[float, int, int]  # badness, expected bits, actual bits

    @property
    def share(self) -> float:
        return self.differing / max(self.measured, 1)

    @property
    def psnr(self) -> float:
        if not self.squared:
            return math.inf
        if not self.peak or math.isinf(self.squared):
            return -math.inf
        return 20 * math.log10(self.peak) - 10 * (
            math.log10(self.squared) - math.log10(self.measured)
        )


@dataclass(frozen=True)
class Metrics:
    errors: Errors
    first: int  # element indexes
    worst: int
    last: int
    granules: Array


def measure(
    element: Element,
    expected: Array,
    actual: Array,
    before: Array | None = None,
    tolerance: Tolerance | None = None,
) -> Metrics | None:
    """Of flat bit patterns; None if equal. With `before`, over what either side changed."""
    granules = np.zeros(-(-expected.size // GRANULE), bool)
    use_histogram = element.size == 1 and expected.size >= _WORTH_A_HISTOGRAM

    def pieces(share: slice) -> Iterator[tuple[Array, Array, Array | None]]:
        """Expected, actual, and which of them count if not all do."""
        step = _SHARE if use_histogram else _PIECE
        for start in range(share.start, share.stop, step):
            piece = slice(start, min(start + step, share.stop))
            want, got = expected[piece], actual[piece]
            if (differs := want != got).all():
                granules[start // GRANULE : -(-piece.stop // GRANULE)] = True
                yield want, got, None
                continue
            if differs.any():
                flags = np.logical_or.reduceat(differs, np.arange(0, differs.size, GRANULE))
                granules[start // GRANULE :][: flags.size] = flags
            counted = None if before is None else differs | (want != before[piece])
            if counted is None or counted.any():
                yield want, got, counted

    def count_pairs(share: slice) -> Array:
        # 8-bit types have so few pairs that counting them beats any arithmetic on them.
        histogram, indices = np.zeros(1 << 16, np.int64), np.empty(_SHARE, np.intp)
        for want, got, counted in pieces(share):
            pairs = want.astype(np.uint16) << 8
            pairs |= got
            if counted is not None:
                pairs *= counted
                histogram[0] -= counted.size - np.count_nonzero(counted)
            indices[: pairs.size] = pairs  # bincount would make a fresh copy, holding the GIL
            histogram += np.bincount(indices[: pairs.size], minlength=1 << 16)
        return histogram

    def tally(share: slice) -> list[Errors]:
        kept = (
            (want, got) if counted is None else (want[counted], got[counted])
            for want, got, counted in pieces(share)
        )
        return [_errors(element, want, got, None, tolerance) for want, got in kept]

    if use_histogram:
        histogram = reduce(np.add, map_slices(count_pairs, expected.size, 12 * _SHARE))
        pairs = np.flatnonzero(histogram)
        want, got = (pairs >> 8).astype(np.uint8), pairs.astype(np.uint8)
        parts = [_errors(element, want, got, histogram[pairs], tolerance)]
    else:
        parts = [each for share in map_slices(tally, expected.size, _SHARE) for each in share]
    if not granules.any():
        return None
    errors, starts = _merge(parts), np.flatnonzero(granules) * GRANULE
    first, last = (
        int(start + np.flatnonzero(expected[start:][:GRANULE] != actual[start:][:GRANULE])[end])
        for start, end in ((starts[0], 0), (starts[-1], -1))
    )
    return Metrics(errors, first, _locate(expected, actual, errors, first), last, granules)


def _errors(
    element: Element,
    expected: Array,
    actual: Array,
    weights: Array | None,
    tolerance: Tolerance | None,
) -> Errors:
    """`weights` says how often each pair occurs, where that is not once."""

    def count(holds: Array) -> int:
        return int(np.count_nonzero(holds) if weights is None else weights[holds].sum())

    with np.errstate(all="ignore"):
        want, got, differs = element.values(expected), element.values(actual), expected != actual
        steps = element.steps(expected, actual)
        error = np.abs(got - want) if element.is_float else steps / element.scale
        magnitudes, finite = np.abs(want), np.isfinite(want) & np.isfinite(got)
        nan = inf = nonfinite = newly_nonfinite = 0
        if not finite.all():
            nan, inf = count(np.isnan(got)), count(np.isinf(got))
            nonfinite, newly_nonfinite = (
                count(differs & ~finite),
                count(np.isfinite(want) & ~finite),
            )
            error[~finite], steps[~finite], magnitudes[~np.isfinite(want)] = 0, 0, 0
        beyond = differs
        if tolerance:
            close = tolerance.covers(error, magnitudes, steps)
            # The two zeros are 0 steps apart; a tolerance that allows no error tells them apart.
            loose = bool(tolerance.abs or tolerance.rel or tolerance.ulp)
            beyond = (
                differs
                & ~(finite & loose & close)
                & ~(np.isnan(want) & np.isnan(got) & tolerance.any_nan)
            )
        worst = (-2.0, 0, 0)
        if differs.any():
            candidates = beyond if beyond.any() else differs
            badness = np.where(finite, error, np.inf) if nonfinite else error
            if not candidates[at := int(badness.argmax())]:
                at = int(np.where(candidates, badness, -1).argmax())
            worst = (float(badness[at]) if beyond[at] else -1, int(expected[at]), int(actual[at]))
        squares, max_ulp = error * error, int(steps.max(initial=0))
        at_least = [
            count(differs & finite),
            *(count(steps >= 1 << n) for n in range(max_ulp.bit_length())),
        ]
        histogram = np.zeros(ULP_BUCKETS, np.int64)
        histogram[: len(at_least)] = -np.diff(at_least, append=0)
        return Errors(
            measured=int(expected.size if weights is None else weights.sum()),
            differing=count(differs),
            max_abs=float(error.max(initial=0)),
            max_ulp=max_ulp,
            squared=float((squares if weights is None else squares * weights).sum()),
            peak=1.0 if element.scale != 1 else float(magnitudes.max(initial=0)),
            nan=nan,
            inf=inf,
            nonfinite=nonfinite,
            newly_nonfinite=newly_nonfinite,
            beyond_tolerance=count(beyond),
            ulp_histogram=histogram,
            worst=worst,
        )


def _merge(parts: list[Errors]) -> Errors:
    largest = ("max_abs", "max_ulp", "peak", "worst")
    merged: dict[str, Any] = {
        name: (max if name in largest else sum)([getattr(part, name) for part in parts])
        for name in Errors.__dataclass_fields__
    }
    return Errors(**merged)


def _locate(expected: Array, actual: Array, errors: Errors, start: int) -> int:
    _, want, got = errors.worst
    while True:
        piece = slice(start, start + _SHARE)
        if (hits := (expected[piece] == want) & (actual[piece] == got)).any():
            return start + int(hits.argmax())
        start = piece.stop
