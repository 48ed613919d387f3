"""Compares every surface and allocation of a replay with what was expected."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from pytest_d4r.compare.metrics import GRANULE, Errors, Metrics, measure
from pytest_d4r.compare.spans import spans
from pytest_d4r.launch import (
    ELEMENTS,
    Allocation,
    Array,
    Element,
    Launch,
    Outputs,
    Region,
    Surface,
    Tolerance,
)
from pytest_d4r.support.digests import digest
from pytest_d4r.support.equality import same_bytes
from pytest_d4r.support.threads import map_slices

SECOND_FILL = 0xA5
_BYTES = ELEMENTS["u8"]
_RANGES_SHOWN = 4


@dataclass(frozen=True)
class Written:
    """The part of a surface that the kernel wrote, where that is not all of it."""

    elements: int
    total: int
    mask: str


@dataclass(frozen=True)
class Difference:
    key: str
    title: str
    source: Surface | Allocation
    start: int  # byte offset in an allocation
    element: Element | None
    metrics: Metrics | None  # None if only unwritten texels differ
    tolerance: Tolerance | None
    actual: Array
    wrote_nothing: bool
    places: tuple[str, ...] = ()
    written: Written | None = None

    @property
    def errors(self) -> Errors | None:
        return self.metrics.errors if self.metrics else None

    @property
    def is_allowed(self) -> bool:
        beyond = self.errors.beyond_tolerance if self.errors else 0
        return self.tolerance is not None and not beyond and not self.written

    @cached_property
    def bits(self) -> str:
        return array_digest(self.actual)[:16]


@dataclass(frozen=True)
class Comparison:
    differences: tuple[Difference, ...]
    shows_change: bool  # whether the expected outputs differ from the inputs at all


def array_digest(array: Array) -> str:
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return digest(*map_slices(lambda piece: digest(flat[piece]), flat.size, 4 << 20))


def compare(launch: Launch, outputs: Outputs, refill: Callable[[int], Outputs]) -> Comparison:
    """`refill` replays over surfaces filled with a byte, to show which texels get written."""
    refilled = cache(lambda: refill(SECOND_FILL))
    differences = [_surface(each, outputs, refilled) for each in launch.surfaces]
    for allocation in launch.allocations:
        differences += _allocation(launch, allocation, outputs.allocations[allocation.index])
    found = tuple(filter(None, differences))
    return Comparison(found, bool(found) or any(_changes(launch)))


def _changes(launch: Launch) -> Iterator[bool]:
    for surface in launch.surfaces:
        if surface.expected and not surface.is_ignored:
            expected = _kept(surface, surface.expected.array)
            before = _kept(surface, surface.before.array) if surface.before else 0
            yield bool((not surface.before and expected[0].any()) or (expected != before).any())
    for allocation in sorted(launch.allocations, key=lambda each: each.size):
        for span in spans(allocation):
            if allocation.expected and not span.ignored:
                piece = slice(span.start, span.stop)
                yield not same_bytes(
                    allocation.expected.array[piece], allocation.before.array[piece]
                )


def kept_channels(surface: Surface) -> list[int]:
    return [c for c in range(surface.shape.channels) if c not in surface.ignored_channels]


def _kept(surface: Surface, raw: Array) -> Array:
    bits = surface.shape.texels(raw).view(surface.shape.format.element.bits)
    return bits.take(kept_channels(surface), -1) if surface.ignored_channels else bits


def _surface(
    surface: Surface, outputs: Outputs, refilled: Callable[[], Outputs]
) -> Difference | None:
    if surface.is_ignored:
        return None
    assert surface.expected, "the reader refuses a launch that lacks an expected output"
    raw, element = outputs.surfaces[surface.offset], surface.shape.format.element
    if same_bytes(surface.expected.array, raw):
        return None
    expected, actual = _kept(surface, surface.expected.array), _kept(surface, raw)
    if not (differs := expected != actual).any():
        return None
    written, indexes = None, None
    if not surface.before and (zeros := differs & (actual == 0)).any():
        fill = _kept(surface, np.full(surface.shape.size, SECOND_FILL, np.uint8))
        unwritten = (actual == 0) & (_kept(surface, refilled().surfaces[surface.offset]) == fill)
        if (unwritten & zeros).any():
            indexes = np.flatnonzero(~unwritten)
            written = Written(indexes.size, actual.size, digest(np.packbits(unwritten))[:16])
    want, got = (a.reshape(-1) if indexes is None else a.take(indexes) for a in (expected, actual))
    metrics = measure(element, want, got, tolerance=surface.tolerance)
    places = []
    if written:
        places.append(f"never written: {_extent(surface, differs & unwritten)}")
        differs &= ~unwritten
    if metrics:
        for label, at in (("first", metrics.first), ("worst", metrics.worst)):
            y, x, channel = np.unravel_index(at if indexes is None else indexes[at], actual.shape)
            place = f"x={x} y={y} channel {kept_channels(surface)[channel]}"
            places.append(_place(label, place, element, want[at], got[at]))
        places.append(f"where: {_extent(surface, differs)}")
    if surface.before:
        wrote_nothing = np.array_equal(actual, _kept(surface, surface.before.array))
    else:
        wrote_nothing = not (actual[0].any() or actual.any())
    return Difference(
        f"surface-{surface.offset}",
        f"surface {surface.offset} ({', '.join(filter(None, (surface.name, str(surface.shape))))})",
        surface,
        0,
        element,
        metrics,
        surface.tolerance,
        actual,
        wrote_nothing,
        tuple(places),
        written,
    )


def _extent(surface: Surface, mask: Array) -> str:
    plane = np.asarray(mask.any(axis=0))
    rows = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
    columns, channels = np.flatnonzero(plane.any(axis=1)), np.flatnonzero(plane.any(axis=0))
    names = ",".join(str(kept_channels(surface)[channel]) for channel in channels)
    return f"x {columns[0]}..{columns[-1]}, y {rows[0]}..{rows[-1]}, channels {names}"


def _allocation(launch: Launch, allocation: Allocation, raw: Array) -> Iterator[Difference]:
    assert allocation.expected, "the reader refuses a launch that lacks an expected output"
    if same_bytes(allocation.expected.array, raw[: allocation.size]):
        return
    laid = spans(allocation)
    for span in (span for span in laid if not span.ignored):
        element = span.element or _BYTES
        before, expected, actual = (
            data[span.start : span.stop].view(element.bits)
            for data in (allocation.before.array, allocation.expected.array, raw)
        )
        if not (metrics := measure(element, expected, actual, before, span.tolerance)):
            continue
        places = []
        for label, at in (("first", metrics.first), ("worst", metrics.worst)):
            byte = span.start + at * element.size
            place = f"byte {byte} ({_from_pointer(launch, allocation, byte)}element {at})"
            places.append(_place(label, place, element, expected[at], actual[at]))
            places += _operands(launch, allocation, byte)
        labels = [allocation.name, "the arena" if allocation is launch.arena else ""]
        labels += [f"from byte {span.start}"] if len(laid) > 1 else []
        labels += [span.element.name if span.element else "no type"]
        yield Difference(
            f"alloc-{allocation.index}" + (f"-at-{span.start}" if span.start else ""),
            f"allocation {allocation.index} ({', '.join(filter(None, labels))})",
            allocation,
            span.start,
            span.element,
            metrics,
            span.tolerance,
            actual,
            same_bytes(before.view(np.uint8), actual.view(np.uint8)),
            (*places, f"where: bytes {_ranges(span, element, metrics)}"),
        )


def _place(label: str, place: str, element: Element, expected: int, actual: int) -> str:
    want, got = element.show(int(expected)), element.show(int(actual))
    return f"{label} at {place}: expected {want}, got {got}"


def _from_pointer(launch: Launch, allocation: Allocation, byte: int) -> str:
    below = [p for p in launch.pointers if p.allocation == allocation.index and p.delta <= byte]
    nearest = max(below, key=lambda pointer: pointer.delta, default=None)
    return f"pointer {nearest.offset} + {byte - nearest.delta}, " if nearest else ""


def _operands(launch: Launch, output: Allocation, byte: int) -> list[str]:
    if not launch.lanes:
        return []
    lane, shown = byte * launch.lanes // output.size, []
    for allocation in launch.allocations:
        element = (allocation.regions[0].element if allocation.regions else None) or _BYTES
        if allocation is not output and not allocation.size % (launch.lanes * element.size):
            record = allocation.before.array.view(element.bits).reshape(launch.lanes, -1)[lane]
            values = ", ".join(element.show(int(bits)) for bits in record[:16])
            shown.append(f"{allocation.name or allocation.index} = {values}")
    return [f"  operands of thread {lane}: {'; '.join(shown)}"] if shown else []


def _ranges(span: Region, element: Element, metrics: Metrics) -> str:
    edges = np.flatnonzero(np.diff(metrics.granules, prepend=False, append=False)) * GRANULE
    edges[0], edges[-1] = metrics.first, metrics.last + 1
    ranges = (span.start + edges * element.size).reshape(-1, 2)
    text = ", ".join(f"{start}..{stop - 1}" for start, stop in ranges[:_RANGES_SHOWN])
    more = len(ranges) - _RANGES_SHOWN
    return f"{text} and {more} more ranges, up to {ranges[-1][1] - 1}" if more > 0 else text
