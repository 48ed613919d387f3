"""`d4r.toml`: what a capture's own files lack, and how it applies to a launch.

Tables are keyed by a kernel pattern or a launch's number. `facts_for` merges those that match, and
`annotate` turns the result into the launch's element types, ignores and tolerances.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from pytest_d4r.model import (
    ELEMENTS,
    Allocation,
    Element,
    Launch,
    Region,
    Sampler,
    Surface,
    Tolerance,
)
from pytest_d4r.model.launch import ADDRESS_MODES, FILTERS, NORMALIZED_COORDINATES, READ_AS_INTEGER
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import counted

FACTS_NAME = "d4r.toml"
FACTS_VERSION = 1
SAMPLER_KEYS = ("address", "filter", "normalized", "read_as_integer", "border")
_LAUNCH_KEYS = (
    "type",
    "ignore",
    "regions",
    "samplers",
    "pitches",
    "tolerances",
    "module",
    "label",
    "lanes",
    "notes",
)
_IGNORE = re.compile(r"([0-9]{1,9})(?::([0-3]))?")


@dataclass(frozen=True)
class Ignore:
    offset: int
    channel: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Ignore | None":
        match = _IGNORE.fullmatch(text.strip())
        if not match:
            return None
        offset, channel = match.groups()
        return cls(int(offset), int(channel) if channel else None)


@dataclass(frozen=True)
class RegionFact:
    """In the arena, unless it names a pointer's offset or an allocation."""

    where: Table
    pointer: int | None
    allocation: int | None
    start: int
    size: int | None
    element: Element | None
    ignored: bool
    tolerance: Tolerance | None
    name: str


@dataclass(frozen=True)
class LaunchFacts:
    element: Element | None = None
    ignores: tuple[Ignore, ...] = ()
    regions: tuple[RegionFact, ...] = ()
    samplers: Mapping[int, Sampler] = field(default_factory=dict)
    pitches: Mapping[int, int] = field(default_factory=dict)
    tolerances: Mapping[int, Tolerance] = field(default_factory=dict)
    module: str = ""
    label: str = ""
    lanes: int = 0
    notes: tuple[str, ...] = ()

    def sampler_of(self, offsets: Iterable[int]) -> Sampler | None:
        """Several arguments may hold one texture, and the first with a stated sampler counts."""
        return next((self.samplers[offset] for offset in offsets if offset in self.samplers), None)

    def __or__(self, later: "LaunchFacts") -> "LaunchFacts":
        """Lists and tables add up. Of any other fact, the later one wins if it is stated."""
        merged: dict[str, Any] = {}
        for name in (each.name for each in fields(self)):
            old = getattr(self, name)
            new = getattr(later, name)
            if isinstance(old, tuple):
                merged[name] = old + new
            elif isinstance(old, dict):
                merged[name] = {**old, **new}
            else:
                merged[name] = new or old
        return LaunchFacts(**merged)


@dataclass(frozen=True)
class Facts:
    kernels: Mapping[str, LaunchFacts] = field(default_factory=dict)
    launches: Mapping[int, LaunchFacts] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    provenance: tuple[tuple[str, str], ...] = ()

    def bear_on(self, kernel: str, sequence: int) -> bool:
        """Places for modules bear on any launch."""
        has_table = sequence in self.launches or any(
            fnmatchcase(kernel, pattern) for pattern in self.kernels
        )
        return has_table or bool(self.modules)


_FP8_ARENA = LaunchFacts(ELEMENTS["e4m3"])
BUILT_IN = Facts({"cuda_dldn_*": _FP8_ARENA, "rr2_*": _FP8_ARENA})


def facts_for(kernel: str, sequence: int, sources: Iterable[Facts]) -> LaunchFacts:
    """Later sources, and later tables in one source, win."""
    merged = LaunchFacts()
    for source in sources:
        for pattern, facts in source.kernels.items():
            if fnmatchcase(kernel, pattern):
                merged |= facts
        if sequence in source.launches:
            merged |= source.launches[sequence]
    return merged


def parse_facts(root: Table) -> Facts:
    root.check_version(FACTS_VERSION, default=1)
    root.only("version", "modules", "provenance", "kernels", "launches")
    kernels = root.table("kernels")
    launches = root.table("launches")
    provenance = root.table("provenance")
    return Facts(
        kernels={pattern: _launch_facts(kernels.table(pattern)) for pattern in kernels},
        launches={
            number: _launch_facts(launches.table(key)) for number, key in _numbered(launches)
        },
        modules=root.texts("modules"),
        provenance=tuple((key, provenance.text(key)) for key in provenance),
    )


def parse_sampler(table: Table) -> Sampler:
    modes = table.array("address")
    address = [modes.choice(axis, ADDRESS_MODES) for axis in modes] or [ADDRESS_MODES["clamp"]]
    if len(address) > 3:
        raise table.error("address", "takes one mode, or one for each axis")
    if len(address) == 1:
        address *= 2
    flags = NORMALIZED_COORDINATES if table.flag("normalized", True) else 0
    if table.flag("read_as_integer"):
        flags |= READ_AS_INTEGER
    return Sampler(
        address=(address[0], address[1]),
        filter=table.choice("filter", FILTERS, "point"),
        flags=flags,
        address_w=address[2] if len(address) == 3 else None,
        border=_border(table),
    )


def _border(table: Table) -> tuple[float, float, float, float]:
    items = table.array("border")
    if len(items.data) > 4:
        raise table.error("border", "takes up to four numbers, one for each channel")
    given = [items.number(f"[{channel}]", 0) for channel in range(4)]
    with np.errstate(over="ignore"):  # the driver holds them as 32-bit floats
        red, green, blue, alpha = (float(np.float32(number)) for number in given)
    return red, green, blue, alpha


def parse_tolerance(table: Table) -> Tolerance:
    table.only("abs", "rel", "ulp", "any_nan")
    for key in ("abs", "rel"):
        if not 0 <= table.number(key, 0) < float("inf"):
            raise table.error(key, "must be finite and not negative")
    return Tolerance(
        abs=table.number("abs", 0),
        rel=table.number("rel", 0),
        ulp=table.integer("ulp", 0),
        any_nan=table.flag("any_nan"),
    )


def optional_tolerance(table: Table) -> Tolerance | None:
    return parse_tolerance(table.table("tolerance")) if "tolerance" in table else None


def optional_element(table: Table) -> Element | None:
    return table.choice("type", ELEMENTS) if "type" in table else None


def _numbered(table: Table) -> list[tuple[int, str]]:
    for key in table:
        if not re.fullmatch(r"[0-9]{1,18}", key):
            raise table.error(key, "this key must be a number")
    return [(int(key), key) for key in table]


def _launch_facts(table: Table) -> LaunchFacts:
    table.only(*_LAUNCH_KEYS)
    samplers = table.table("samplers")
    pitches = table.table("pitches")
    tolerances = table.table("tolerances")
    ignores = table.array("ignore")
    return LaunchFacts(
        element=optional_element(table),
        ignores=tuple(_ignore(ignores, key) for key in ignores),
        regions=tuple(map(_region, table.tables("regions"))),
        samplers={
            offset: parse_sampler(samplers.table(key).only(*SAMPLER_KEYS))
            for offset, key in _numbered(samplers)
        },
        pitches={offset: pitches.integer(key, least=1) for offset, key in _numbered(pitches)},
        tolerances={
            offset: parse_tolerance(tolerances.table(key)) for offset, key in _numbered(tolerances)
        },
        module=table.text("module", ""),
        label=table.text("label", ""),
        lanes=table.integer("lanes", 0),
        notes=table.texts("notes"),
    )


def _ignore(items: Table, key: str) -> Ignore:
    if ignore := Ignore.parse(str(items.value(key))):
        return ignore
    raise items.error(key, 'must be OFFSET or OFFSET:CHANNEL, as in "112:3"')


def _region(table: Table) -> RegionFact:
    table.only("pointer", "allocation", "start", "bytes", "type", "ignore", "tolerance", "name")
    pointer = _optional_integer(table, "pointer")
    allocation = _optional_integer(table, "allocation")
    size = _optional_integer(table, "bytes")
    if pointer is not None and allocation is not None:
        raise table.error("pointer", "give `pointer` or `allocation`, not both")
    if "type" not in table and ("tolerance" in table or not table.flag("ignore")):
        raise table.error("type", "missing. A region needs a `type`, or `ignore = true`.")
    return RegionFact(
        where=table,
        pointer=pointer,
        allocation=allocation,
        start=table.integer("start", 0),
        size=size,
        element=optional_element(table),
        ignored=table.flag("ignore"),
        tolerance=optional_tolerance(table),
        name=table.text("name", ""),
    )


def _optional_integer(table: Table, key: str) -> int | None:
    return table.integer(key) if key in table else None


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
        region = _placed(fact, origin, allocation)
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


def _placed(fact: RegionFact, origin: int, allocation: Allocation) -> Region:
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
