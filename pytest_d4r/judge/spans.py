"""An allocation's overlapping regions as spans that do not overlap."""

from dataclasses import replace

from pytest_d4r.model import Allocation, Launch, Region


def spans(allocation: Allocation) -> list[Region]:
    """They cover every byte. Bytes left over at the ends of a typed span have no type."""
    laid = [Region(0, allocation.size)]
    for region in allocation.regions:
        before = [_clip(old, old.start, region.start) for old in laid]
        after = [_clip(old, region.stop, old.stop) for old in laid]
        whole = _clip(region, region.start, region.stop)
        laid = [span for span in (*before, whole, *after) if span.start < span.stop]
    filled, end = [], 0
    for span in laid:
        filled += [Region(end, span.start), span]
        end = span.stop
    return [span for span in (*filled, Region(end, allocation.size)) if span.start < span.stop]


def _clip(region: Region, start: int, stop: int) -> Region:
    size = region.element.size if region.element and not region.ignored else 1
    start, stop = max(start, region.start), min(stop, region.stop)
    start += -(start - region.start) % size
    return replace(region, start=start, stop=stop - (stop - start) % size)


def layout(launch: Launch) -> tuple[str, ...]:
    """The types and ignores that a comparison uses, as an envelope records them."""
    lines = [
        f"surface {surface.offset}: channels {sorted(surface.ignored_channels)} ignored"
        for surface in launch.surfaces
        if surface.ignored_channels
    ]
    for allocation in launch.allocations:
        for span in spans(allocation):
            if kind := "ignored" if span.ignored else span.element and span.element.name:
                lines.append(
                    f"allocation {allocation.index}: bytes {span.start}-{span.stop} {kind}"
                )
    return tuple(lines)
