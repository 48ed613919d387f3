"""`d4r.toml`: what a capture's own files lack."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from pytest_d4r.model import ELEMENTS, Element, Sampler, Tolerance
from pytest_d4r.model.launch import ADDRESS_MODES, FILTERS, NORMALIZED_COORDINATES, READ_AS_INTEGER
from pytest_d4r.support.tables import Table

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
