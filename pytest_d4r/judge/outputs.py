"""Compares every surface and allocation of a replay with what was expected."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_d4r.judge import places
from pytest_d4r.judge.changes import is_as_before, same_bits, shows_a_change
from pytest_d4r.judge.ignored import ignored_notes
from pytest_d4r.judge.masks import Produced, mask_digest, unwritten
from pytest_d4r.judge.metrics import Errors, measure, nonfinite_mismatches
from pytest_d4r.judge.parts import BYTES, MemoryPart, Part, SurfacePart, expected_raw, parts
from pytest_d4r.judge.spans import layout
from pytest_d4r.model import Array, Launch
from pytest_d4r.support.digests import digest
from pytest_d4r.support.threads import map_slices

_DIGEST_STEP = 4 << 20  # part of every stored digest, so it can never change


@dataclass(frozen=True)
class Written:
    """The part of a surface that the kernel wrote, where that is not all of it."""

    elements: int
    total: int
    mask: str


@dataclass(frozen=True)
class Difference:
    part: Part
    actual: Array
    errors: Errors | None  # None if only unwritten texels differ
    wrote_nothing: bool
    places: tuple[str, ...]
    written: Written | None = None

    @property
    def is_beyond_tolerance(self) -> bool:
        """Whether it breaks a tolerance that was declared."""
        return bool(self.part.tolerance and self.errors and self.errors.beyond_tolerance)

    @property
    def is_allowed(self) -> bool:
        return bool(self.part.tolerance) and not self.is_beyond_tolerance and not self.written

    @cached_property
    def bits(self) -> str:
        return array_digest(self.actual)[:16]

    @cached_property
    def nonfinite_bits(self) -> str:
        """Of the places and values of the non-finite mismatches, but for NaNs' payloads."""
        element = self.part.element
        if not (element and self.errors and self.errors.infinite):
            return ""
        expected = self.part.bits(expected_raw(self.part.source)).reshape(-1)
        actual = self.actual.reshape(-1)
        indexes = nonfinite_mismatches(element, expected, actual)
        values = element.values(actual[indexes])
        values[np.isnan(values)] = np.nan
        return digest(indexes.astype("<i8"), values)[:16]


@dataclass(frozen=True)
class Comparison:
    differences: tuple[Difference, ...]
    is_empty: bool  # nothing differs, and the capture shows no change that is compared
    layout: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    @property
    def unallowed(self) -> list[Difference]:
        return [each for each in self.differences if not each.is_allowed]


def array_digest(array: Array) -> str:
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return digest(*map_slices(lambda piece: digest(flat[piece]), flat.size, _DIGEST_STEP))


def compare(launch: Launch, produced: Produced) -> Comparison:
    compared = parts(launch)
    differences = []
    for part in compared:
        if produced.outputs.is_as_expected(part.source):
            continue
        if isinstance(part, SurfacePart):
            difference = _compare_surface(part, produced)
        else:
            difference = _compare_memory(part, produced)
        if difference:
            differences.append(difference)
    is_empty = not differences and not shows_a_change(compared)
    ignored = ignored_notes(launch, produced.outputs)
    return Comparison(tuple(differences), is_empty, layout(launch), ignored)


def _compare_surface(part: SurfacePart, produced: Produced) -> Difference | None:
    expected = part.bits(expected_raw(part.source))
    actual = part.bits(part.raw(produced.outputs))
    if same_bits(expected, actual):
        return None
    differs = expected != actual
    lines = []
    written = None
    indexes = None  # of the elements that are measured, if those are not all
    if not part.source.before and (differs & (actual == 0)).any():
        untouched = unwritten(part, produced)
        if (differs & untouched).any():
            indexes = np.flatnonzero(~untouched)
            written = Written(indexes.size, actual.size, mask_digest(untouched))
            lines.append(f"never written: {places.extent(part, differs & untouched)}")
            differs &= ~untouched
    want = expected.reshape(-1) if indexes is None else expected.take(indexes)
    got = actual.reshape(-1) if indexes is None else actual.take(indexes)
    metrics = measure(part.element, want, got, tolerance=part.tolerance)
    if metrics:
        for label, at in (("first", metrics.first), ("worst", metrics.worst)):
            index = at if indexes is None else int(indexes[at])
            lines.append(
                f"{label} at {places.values_at(part, index, expected=expected, got=actual)}"
            )
        lines.append(f"where: {places.extent(part, differs)}")
    errors = metrics.errors if metrics else None
    return Difference(part, actual, errors, is_as_before(part, actual), tuple(lines), written)


def _compare_memory(part: MemoryPart, produced: Produced) -> Difference | None:
    expected = part.bits(expected_raw(part.source))
    actual = part.bits(part.raw(produced.outputs))
    if same_bits(expected, actual):
        return None
    before = part.bits(part.source.before.array)
    metrics = measure(part.element or BYTES, expected, actual, before, part.tolerance)
    assert metrics, "the bits differ"
    lines = []
    for label, index in (("first", metrics.first), ("worst", metrics.worst)):
        lines.append(f"{label} at {places.values_at(part, index, expected=expected, got=actual)}")
        lines += places.operands(part, index)
    lines.append(f"where: bytes {places.byte_ranges(part, metrics)}")
    return Difference(part, actual, metrics.errors, is_as_before(part, actual), tuple(lines))
