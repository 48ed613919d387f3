"""Applies element types, ignores and tolerances to a launch."""

from dataclasses import replace

from pytest_d4r.model import Allocation, Launch, Region, Surface
from pytest_d4r.sources.capture.facts import LaunchFacts, RegionFact
from pytest_d4r.support.text import counted


def annotate(launch: Launch, facts: LaunchFacts) -> Launch:
    return replace(
        launch,
        allocations=tuple(_allocation(launch, each, facts) for each in launch.allocations),
        surfaces=tuple(_surface(each, facts) for each in launch.surfaces),
        lanes=facts.lanes or launch.lanes,
        notes=launch.notes + facts.notes + _notes_on_shared_pointers(launch, facts),
    )


def _allocation(launch: Launch, allocation: Allocation, facts: LaunchFacts) -> Allocation:
    pointers = [pointer for pointer in launch.pointers if pointer.allocation == allocation.index]
    deltas = {pointer.offset: pointer.delta for pointer in pointers}
    ignored = _ignored_pointers(facts)
    regions = list(allocation.regions)
    name = allocation.name
    claimed = []  # the regions whose size shows that they are a compared pointer's data
    if facts.element and allocation is launch.arena:
        regions.insert(0, Region(0, allocation.size, facts.element))
    for fact in facts.regions:
        if not _applies(fact, launch, allocation, deltas):
            continue
        origin = 0 if fact.pointer is None else deltas[fact.pointer]
        region = _region(fact, origin, allocation)
        if fact.pointer is not None and fact.size is None and fact.ignored:
            others = [delta for offset, delta in deltas.items() if offset != fact.pointer]
            region = replace(region, stop=max(_reach(origin, others, allocation), region.start))
        elif fact.pointer not in (None, *ignored) and fact.size is not None:
            claimed.append(region)
        regions.append(region)
        name = fact.name or name
    regions += _behind_ignored_pointers(allocation, deltas, ignored, claimed)
    return replace(allocation, regions=tuple(regions), name=name)


def _behind_ignored_pointers(
    allocation: Allocation, deltas: dict[int, int], ignored: set[int], claimed: list[Region]
) -> list[Region]:
    """Ignoring one pointer must not hide the data of another in the same allocation."""
    starts = [delta for offset, delta in deltas.items() if offset in ignored]
    compared = [delta for offset, delta in deltas.items() if offset not in ignored]
    if starts and not compared:
        return [Region(0, allocation.size, ignored=True)]
    regions = []
    for start in starts:
        regions += _unclaimed(start, _reach(start, compared, allocation), claimed)
    return regions


def _ignored_pointers(facts: LaunchFacts) -> set[int]:
    return {ignore.offset for ignore in facts.ignores if ignore.channel is None}


def _applies(
    fact: RegionFact, launch: Launch, allocation: Allocation, deltas: dict[int, int]
) -> bool:
    if fact.pointer is not None:
        return fact.pointer in deltas
    if fact.allocation is not None:
        return fact.allocation == allocation.index
    return allocation is launch.arena


def _reach(start: int, others: list[int], allocation: Allocation) -> int:
    """A capture gives a pointer no size, so its data is taken to end where another's starts."""
    return min([allocation.size, *(delta for delta in others if delta >= start)])


def _unclaimed(start: int, stop: int, claimed: list[Region]) -> list[Region]:
    """Ignored regions for the bytes from `start` to `stop` that lie in none of `claimed`."""
    regions = []
    for region in sorted(claimed, key=lambda each: each.start):
        regions.append(Region(start, min(region.start, stop), ignored=True))
        start = max(start, region.stop)
    regions.append(Region(start, stop, ignored=True))
    return [region for region in regions if region.start < region.stop]


def _notes_on_shared_pointers(launch: Launch, facts: LaunchFacts) -> tuple[str, ...]:
    ignored = _ignored_pointers(facts)
    compared = {
        (pointer.allocation, pointer.delta): pointer
        for pointer in launch.pointers
        if pointer.offset not in ignored
    }
    return tuple(
        f"pointer {pointer.offset} is not ignored, as pointer {twin.offset} has the same address"
        for pointer in launch.pointers
        if pointer.offset in ignored and (twin := compared.get((pointer.allocation, pointer.delta)))
    )


def _region(fact: RegionFact, origin: int, allocation: Allocation) -> Region:
    start = origin + fact.start
    stop = allocation.size if fact.size is None else start + fact.size
    if not start <= stop <= allocation.size:
        raise fact.where.error(
            "",
            f"bytes {start} to {stop} are not inside allocation {allocation.index} "
            f"({counted(allocation.size, 'byte')}). Mend the region, or narrow the kernel pattern.",
        )
    return Region(start, stop, fact.element, ignored=fact.ignored, tolerance=fact.tolerance)


def _surface(surface: Surface, facts: LaunchFacts) -> Surface:
    ignored = surface.ignored_channels | {
        channel
        for ignore in facts.ignores
        for channel in range(surface.shape.channels)
        if ignore.offset in surface.offsets and ignore.channel in (None, channel)
    }
    tolerance = facts.tolerances.get(surface.offset, surface.tolerance)
    return replace(surface, ignored_channels=ignored, tolerance=tolerance)
