"""Applies element types, ignores and tolerances to a launch."""

from dataclasses import replace

from pytest_d4r.capture.facts import LaunchFacts, RegionFact
from pytest_d4r.launch import Allocation, Launch, Region, Surface


def annotate(launch: Launch, facts: LaunchFacts) -> Launch:
    return replace(
        launch,
        allocations=tuple(_allocation(launch, each, facts) for each in launch.allocations),
        surfaces=tuple(_surface(each, facts) for each in launch.surfaces),
        lanes=facts.lanes or launch.lanes,
        notes=launch.notes + facts.notes,
    )


def _allocation(launch: Launch, allocation: Allocation, facts: LaunchFacts) -> Allocation:
    deltas = {p.offset: p.delta for p in launch.pointers if p.allocation == allocation.index}
    regions, name = list(allocation.regions), allocation.name
    if facts.element and allocation is launch.arena:
        regions.insert(0, Region(0, allocation.size, facts.element))
    for fact in facts.regions:
        if fact.pointer is not None:
            applies = fact.pointer in deltas
        elif fact.allocation is not None:
            applies = fact.allocation == allocation.index
        else:
            applies = allocation is launch.arena
        if applies:
            origin = 0 if fact.pointer is None else deltas[fact.pointer]
            regions.append(_region(fact, origin, allocation))
            name = fact.name or name
    if any(ignore.offset in deltas and ignore.channel is None for ignore in facts.ignores):
        regions.append(Region(0, allocation.size, ignored=True))
    return replace(allocation, regions=tuple(regions), name=name)


def _region(fact: RegionFact, origin: int, allocation: Allocation) -> Region:
    start = origin + fact.start
    stop = allocation.size if fact.size is None else start + fact.size
    if not start <= stop <= allocation.size:
        raise fact.where.error(
            "",
            f"bytes {start} to {stop} are not inside allocation {allocation.index} "
            f"({allocation.size} bytes). Mend the region, or narrow the kernel pattern.",
        )
    return Region(start, stop, fact.element, fact.ignored, fact.tolerance)


def _surface(surface: Surface, facts: LaunchFacts) -> Surface:
    ignored = surface.ignored_channels | {
        channel
        for ignore in facts.ignores
        for channel in range(surface.shape.channels)
        if ignore.offset in surface.offsets and ignore.channel in (None, channel)
    }
    tolerance = facts.tolerances.get(surface.offset, surface.tolerance)
    return replace(surface, ignored_channels=ignored, tolerance=tolerance)
