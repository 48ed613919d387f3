"""How far one array of elements is from another."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_d4r.launch import Array, Element, Tolerance
from pytest_d4r.support.threads import map_slices

GRANULE = 1024  # elements to each flag of `Metrics.granules`
ULP_BUCKETS = 65  # bucket n counts distances of n binary digits
_EQUALITY_STEP = 4 << 20
_MEASURE_STEP = 1 << 20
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


def same_bytes(first: Array, second: Array) -> bool:
    """Of two equally long uint8 arrays."""
    whole = first.size // 8 * 8
    a, b = first[:whole].view(np.uint64), second[:whole].view(np.uint64)
    found: list[slice] = []

    def compare(piece: slice) -> None:
        if not found and (a[piece] != b[piece]).any():
            found.append(piece)

    map_slices(compare, a.size, _EQUALITY_STEP // 8)
    return not found and np.array_equal(first[whole:], second[whole:])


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

    def tally(piece: slice) -> Errors | Array | None:
        want, got = expected[piece], actual[piece]
        differs = want != got
        counted = np.ones_like(differs) if before is None else differs | (want != before[piece])
        if not (count := np.count_nonzero(counted)):
            return None
        flags = np.logical_or.reduceat(differs, np.arange(0, differs.size, GRANULE))
        granules[piece.start // GRANULE :][: flags.size] = flags
        if use_histogram:
            # 8-bit types have so few pairs that counting them beats any arithmetic on them.
            pairs = want.astype(np.uint16) << 8
            pairs |= got
            pairs *= counted
            histogram = np.bincount(pairs, minlength=1 << 16)
            histogram[0] -= counted.size - count
            return histogram
        if count < counted.size:
            want, got = want[counted], got[counted]
        return _errors(element, want, got, np.ones(1, np.int64), tolerance)

    tallies = [each for each in map_slices(tally, expected.size, _MEASURE_STEP) if each is not None]
    if not granules.any():
        return None
    if use_histogram:
        histogram = np.sum([each for each in tallies if isinstance(each, np.ndarray)], axis=0)
        pairs = np.flatnonzero(histogram)
        want, got = (pairs >> 8).astype(np.uint8), pairs.astype(np.uint8)
        errors = _errors(element, want, got, histogram[pairs], tolerance)
    else:
        errors = _merge([each for each in tallies if isinstance(each, Errors)])
    starts = np.flatnonzero(granules) * GRANULE
    first, last = (
        int(start + np.flatnonzero(expected[start:][:GRANULE] != actual[start:][:GRANULE])[end])
        for start, end in ((starts[0], 0), (starts[-1], -1))
    )
    return Metrics(errors, first, _locate(expected, actual, errors, first), last, granules)


def _errors(
    element: Element, expected: Array, actual: Array, weights: Array, tolerance: Tolerance | None
) -> Errors:
    with np.errstate(all="ignore"):
        all_actual, magnitudes = element.values(actual), np.abs(element.values(expected))
        weights = np.broadcast_to(weights, expected.shape)
        nan, inf = (int(weights[test(all_actual)].sum()) for test in (np.isnan, np.isinf))
        peak = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
        measured, differs = int(weights.sum()), np.flatnonzero(expected != actual)
        expected, actual, weights = expected[differs], actual[differs], weights[differs]

        want, got = element.values(expected), all_actual[differs]
        finite = np.isfinite(want) & np.isfinite(got)
        steps = element.steps(expected, actual) * finite
        error = (
            np.where(finite, np.abs(got - want), 0) if element.is_float else steps / element.scale
        )
        beyond = np.ones_like(finite)
        if tolerance:
            close = error <= tolerance.abs + tolerance.rel * np.abs(want)
            # The two zeros are 0 steps apart; a tolerance that allows no error tells them apart.
            loose = bool(tolerance.abs or tolerance.rel or tolerance.ulp)
            beyond = ~(finite & loose & (close | (steps <= np.uint64(tolerance.ulp))))
            beyond &= ~(np.isnan(want) & np.isnan(got) & tolerance.any_nan)
        badness = np.where(finite, error, np.inf)
        if beyond.any():
            badness[~beyond] = -1
        worst = (-2.0, 0, 0)
        if differs.size:
            at = int(badness.argmax())
            worst = (float(badness[at]) if beyond[at] else -1, int(expected[at]), int(actual[at]))
        digits = np.frexp(steps.astype(np.float64))[1].clip(max=ULP_BUCKETS - 1)
        return Errors(
            measured=measured,
            differing=int(weights.sum()),
            max_abs=float(error.max(initial=0)),
            max_ulp=int(steps.max(initial=0)),
            squared=float((error * error * weights).sum()),
            peak=1.0 if element.scale != 1 else peak,
            nan=nan,
            inf=inf,
            nonfinite=int(weights[~finite].sum()),
            newly_nonfinite=int(weights[np.isfinite(want) & ~finite].sum()),
            beyond_tolerance=int(weights[beyond].sum()),
            ulp_histogram=np.bincount(digits, weights * finite, ULP_BUCKETS).astype(np.int64),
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
        piece = slice(start, start + _MEASURE_STEP)
        if (hits := (expected[piece] == want) & (actual[piece] == got)).any():
            return start + int(hits.argmax())
        start = piece.stop
