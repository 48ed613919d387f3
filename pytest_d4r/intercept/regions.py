"""Gives a launch's memory the element types of the arguments that point into it."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from pytest_d4r.intercept.kernel_facts import KernelFacts
from pytest_d4r.model import ELEMENTS, Allocation, Element, Pointer, Region

_Starts = dict[int, Element | None]  # where pointers point in an allocation, and at what


def with_types(
    allocations: list[Allocation], arguments: tuple[Pointer, ...], facts: KernelFacts
) -> list[Allocation]:
    """A type holds from where its pointer points up to where a pointer of another type does."""
    starts: dict[int, _Starts] = defaultdict(dict)

    def claim(pointer: Pointer, element: Element | None) -> None:
        claimed = starts[pointer.allocation]
        claimed[pointer.delta] = claimed.get(pointer.delta) or element

    for each in allocations:
        if each.symbol:
            starts[each.index][0] = ELEMENTS.get(facts.variables[each.symbol].type)
    tables = []
    for pointer in arguments:
        pointee = facts.pointees.get(pointer.offset)
        claim(pointer, pointee.element if pointee and not pointee.is_in_table else None)
        if pointee and pointee.is_in_table:
            tables.append((pointer, pointee.element))
    for table, element in tables:
        holder = allocations[table.allocation]
        later = (start for start in starts[holder.index] if start > table.delta)
        end = min(later, default=holder.size)
        for stored in holder.pointers:
            if table.delta <= stored.offset < end:
                claim(stored, element)
    return [replace(each, regions=_regions(starts[each.index], each.size)) for each in allocations]


def _regions(starts: _Starts, size: int) -> tuple[Region, ...]:
    regions: list[Region] = []
    for start, end in pairwise([*sorted(starts), size]):
        element = starts[start]
        if not element or end - start < element.size:
            continue
        stop = end - (end - start) % element.size
        if regions and regions[-1].stop == start and regions[-1].element == element:
            regions[-1] = replace(regions[-1], stop=stop)
        else:
            regions.append(Region(start, stop, element))
    return tuple(regions)
