"""Our own layout: a folder for each launch, whose `launch.json` says all there is to say.

docs/formats.md lists its keys. `launch.json` is written last, so a launch without one was cut off.
"""

import json
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import tomli_w

from pytest_d4r.errors import InputError
from pytest_d4r.model import (
    Allocation,
    Blob,
    Handle,
    ImageShape,
    Launch,
    Module,
    Pointer,
    Region,
    Sampler,
    Surface,
    Texture,
    Window,
)
from pytest_d4r.model.consistency import inconsistencies
from pytest_d4r.model.texels import GEOMETRIES
from pytest_d4r.sources.capture.d4r_layout import NAME_LENGTH, check_shape, image_shape
from pytest_d4r.sources.capture.facts import (
    FACTS_NAME,
    FACTS_VERSION,
    optional_element,
    optional_tolerance,
)
from pytest_d4r.sources.capture.store import Store, read_text
from pytest_d4r.support import limits
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import counted

MANIFEST = "launch.json"
VERSION = 1
_AGAIN = "Copy or record the capture again."
_MODULE_NAME = re.compile(r"modules/[\w-][\w.-]*", re.ASCII)
_LAUNCH_KEYS = (
    *("version", "sequence", "kernel", "label", "module", "grid", "block", "shared_bytes", "args"),
    *("pointers", "allocations", "textures", "surfaces", "lanes", "notes", "unproven"),
)
_ALLOCATION_KEYS = (
    *("index", "base", "bytes", "name", "symbol", "regions"),
    *("pointers", "handles", "may_gain_pointers"),
)
_IMAGE_KEYS = ("offsets", "shape", "reference")

Plain = dict[str, Any]
LAUNCHES = "launches"
Put = Callable[[str, Blob], None]


def module_name(module: Module) -> str:
    return f"modules/{module.digest[:16]}.ptx" if module.ptx else ""


def data_files(launch: Launch) -> dict[str, Blob]:
    """By their names in the launch's folder."""
    files: dict[str, Blob | None] = {}
    for allocation in launch.allocations:
        files[before_name(allocation.index)] = allocation.before
        files[f"alloc-{allocation.index}.after.bin"] = allocation.expected
    for texture in launch.textures:
        files[f"texture-{texture.offset}.bin"] = None if texture.window else texture.data
    for surface in launch.surfaces:
        files[f"surface-{surface.offset}.before.bin"] = surface.before
        files[f"surface-{surface.offset}.after.bin"] = surface.expected
    return {name: blob for name, blob in files.items() if blob is not None}


def before_name(index: int) -> str:
    return f"alloc-{index}.before.bin"


def launch_json(launch: Launch, label: str) -> bytes:
    required = {
        "version": VERSION,
        "sequence": launch.sequence,
        "kernel": launch.kernel,
        "grid": launch.grid,
        "block": launch.block,
        "args": launch.args.hex(),
        "pointers": _pointer_rows(launch.pointers),
        "allocations": [_plain_allocation(each) for each in launch.allocations],
        "textures": [_plain_texture(each) for each in launch.textures],
        "surfaces": [_plain_surface(each) for each in launch.surfaces],
    }
    plain = required | _those_set(
        label=label,
        module=module_name(launch.module),
        shared_bytes=launch.shared_bytes,
        lanes=launch.lanes,
        notes=launch.notes,
        unproven=launch.unproven,
    )
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in plain.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _those_set(**values: Any) -> Plain:
    return {key: value for key, value in values.items() if value}


def _pointer_rows(pointers: tuple[Pointer, ...]) -> list[list[int]]:
    return [[each.offset, each.allocation, each.delta] for each in pointers]


def _plain_allocation(allocation: Allocation) -> Plain:
    required = {"index": allocation.index, "base": allocation.base, "bytes": allocation.size}
    return required | _those_set(
        name=allocation.name,
        symbol=allocation.symbol,
        regions=[_plain_region(each) for each in allocation.regions],
        pointers=_pointer_rows(allocation.pointers),
        handles=[[each.offset, each.image] for each in allocation.handles],
        may_gain_pointers=allocation.may_gain_pointers,
    )


def _plain_region(region: Region) -> Plain:
    return {"start": region.start, "stop": region.stop} | _those_set(
        type=region.element and region.element.name,
        ignore=region.ignored,
        tolerance=region.tolerance and asdict(region.tolerance),
    )


def _plain_image(image: Texture | Surface) -> Plain:
    shape = image.shape
    plain_shape = {
        "geometry": shape.geometry,
        "width": shape.width,
        "height": shape.slice_height,
        "slices": shape.slices,
        "channels": shape.channels,
        "format": shape.format.code,
    }
    return {"offsets": image.offsets, "shape": plain_shape} | _those_set(reference=image.reference)


def _plain_texture(texture: Texture) -> Plain:
    sampler = texture.sampler
    plain_sampler = {
        "address": sampler.address if sampler.address_w is None else sampler.address_modes,
        "filter": sampler.filter,
        "flags": sampler.flags,
        "anisotropy": sampler.anisotropy,
        "mip_filter": sampler.mip_filter,
        # As bits, since JSON has no NaN or infinity.
        "border": struct.unpack("<4I", struct.pack("<4f", *sampler.border)),
    }
    window = texture.window and asdict(texture.window)
    return _plain_image(texture) | _those_set(sampler=plain_sampler, window=window)


def _plain_surface(surface: Surface) -> Plain:
    required = _plain_image(surface) | {"has_before": surface.before is not None}
    return required | _those_set(
        name=surface.name,
        ignored_channels=sorted(surface.ignored_channels),
        tolerance=surface.tolerance and asdict(surface.tolerance),
    )


def manifest_of(store: Store, folder: str) -> Table:
    place = store.place(f"{folder}/{MANIFEST}")
    text = read_text(store, f"{folder}/{MANIFEST}")
    if text is None:
        raise InputError(
            f"{place} is missing, so the capture was cut off during this launch. "
            "Delete the launch's folder, or record the capture again."
        )
    try:
        manifest = Table({"": json.loads(text)}, place).table("")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is damaged ({error}). {_AGAIN}") from None
    manifest.check_version(VERSION)
    manifest.only(*_LAUNCH_KEYS)
    if "module" in manifest and not _MODULE_NAME.fullmatch(manifest.text("module")):
        raise manifest.error("module", "must name a file in the capture's modules/ folder")
    return manifest


def allocation_sizes(manifest: Table) -> dict[int, int]:
    return {each.integer("index"): each.integer("bytes") for each in manifest.tables("allocations")}


def parse_launch(manifest: Table, store: Store, folder: str) -> Launch:
    """Without its module. An output whose file is missing has no `expected`."""
    for key in ("pointers", "allocations", "textures", "surfaces"):
        manifest.value(key)  # required, as a lost key would read as an empty list
    files = _Files(store, folder)
    launch = Launch(
        module=Module("", ""),
        kernel=manifest.text("kernel"),
        grid=_sides(manifest, "grid"),
        block=_sides(manifest, "block"),
        shared_bytes=manifest.integer("shared_bytes", 0),
        args=_args(manifest),
        allocations=tuple(_allocation(each, files) for each in manifest.tables("allocations")),
        pointers=tuple(Pointer(*row) for row in _rows(manifest, "pointers", 3)),
        textures=tuple(_texture(each, files) for each in manifest.tables("textures")),
        surfaces=tuple(_surface(each, files) for each in manifest.tables("surfaces")),
        sequence=manifest.integer("sequence"),
        lanes=manifest.integer("lanes", 0),
        notes=manifest.texts("notes"),
        unproven=manifest.text("unproven", ""),
    )
    if launch.unproven and not launch.allocations:
        return launch  # it may be no more than a name and a reason
    check_shape(launch.grid, launch.block, launch.shared_bytes, manifest.source)
    for problem in inconsistencies(launch):
        raise manifest.error("", f"{problem}. {_AGAIN}")
    # A manifest that lost an entry would leave an output uncompared.
    for name in sorted(set(store.names(folder)) - files.asked):
        if name.endswith(".bin") and not name.startswith("."):
            raise manifest.error("", f"does not account for {name}. {_AGAIN}")
    return launch


class _Files:
    """Those of one launch."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self.asked: set[str] = set()

    def optional(self, name: str, size: int) -> Blob | None:
        self.asked.add(name)
        blob = self._store.blob(f"{self._folder}/{name}")
        if blob is not None and blob.size != size:
            raise self._error(name, f"has {counted(blob.size, 'byte')} and should have {size:,}")
        return blob

    def required(self, name: str, size: int) -> Blob:
        blob = self.optional(name, size)
        if blob is None:
            raise self._error(name, "is missing")
        return blob

    def _error(self, name: str, problem: str) -> InputError:
        place = self._store.place(f"{self._folder}/{name}")
        return InputError(f"{place} {problem}. {_AGAIN}")


def _integers(table: Table, key: str, counts: range, most: int = 2**32 - 1) -> list[int]:
    items = table.array(key)
    if len(items.data) not in counts:
        raise table.error(key, f"cannot have {counted(len(items.data), 'number')}")
    return [items.integer(index, most=most) for index in items]


def _sides(table: Table, key: str) -> tuple[int, int, int]:
    x, y, z = _integers(table, key, range(3, 4))
    return x, y, z


def _args(manifest: Table) -> bytes:
    try:
        args = bytes.fromhex(manifest.text("args"))
    except ValueError:
        raise manifest.error("args", "must be bytes in hexadecimal") from None
    limits.check(len(args), limits.ARGUMENT_BYTES, f"{manifest.source}: the size of the arguments")
    return args


def _rows(table: Table, key: str, length: int) -> list[list[int]]:
    """Checked by hand, as a table of pointers can be long."""
    rows = table.value(key, [])
    if not isinstance(rows, list) or not all(_is_row(row, length) for row in rows):
        raise table.error(key, f"must be a list of rows of {length} whole numbers")
    return rows


def _is_row(row: object, length: int) -> bool:
    if not isinstance(row, list) or len(row) != length:
        return False
    return all(type(each) is int and each >= 0 for each in row)


def _allocation(table: Table, files: _Files) -> Allocation:
    table.only(*_ALLOCATION_KEYS)
    index = table.integer("index", most=2**31)
    size = table.integer("bytes", most=limits.ALLOCATION_BYTES)
    return Allocation(
        index=index,
        base=table.integer("base", most=2**64 - 1 - size),
        before=files.required(before_name(index), size),
        expected=files.optional(f"alloc-{index}.after.bin", size),
        regions=tuple(_region(each, size) for each in table.tables("regions")),
        name=table.text("name", ""),
        symbol=table.text("symbol", ""),
        pointers=tuple(Pointer(*row) for row in _rows(table, "pointers", 3)),
        handles=tuple(Handle(*row) for row in _rows(table, "handles", 2)),
        may_gain_pointers=table.flag("may_gain_pointers"),
    )


def _region(table: Table, size: int) -> Region:
    table.only("start", "stop", "type", "ignore", "tolerance")
    start = table.integer("start", most=size)
    return Region(
        start=start,
        stop=table.integer("stop", least=start, most=size),
        element=optional_element(table),
        ignored=table.flag("ignore"),
        tolerance=optional_tolerance(table),
    )


def _offsets(image: Table) -> tuple[int, ...]:
    return tuple(_integers(image, "offsets", range(1, limits.ARGUMENT_BYTES)))


def _shape(image: Table) -> ImageShape:
    table = image.table("shape").only("geometry", "width", "height", "slices", "channels", "format")
    return image_shape(
        table.integer("width"),
        table.integer("height"),
        table.integer("channels"),
        table.integer("format"),
        f"{table.source}: {table.place}",
        geometry=table.choice("geometry", {name: name for name in GEOMETRIES}),
        slices=table.integer("slices"),
    )


def _texture(table: Table, files: _Files) -> Texture:
    table.only(*_IMAGE_KEYS, "sampler", "window")
    offsets = _offsets(table)
    shape = _shape(table)
    if "window" in table:
        place = table.table("window").only("allocation", "delta", "pitch")
        window = Window(
            allocation=place.integer("allocation"),
            delta=place.integer("delta"),
            pitch=place.integer("pitch"),
        )
        data = Blob.of(b"")
    else:
        window = None
        data = files.required(f"texture-{offsets[0]}.bin", shape.size)
    return Texture(
        offsets=offsets,
        shape=shape,
        data=data,
        sampler=_sampler(table.table("sampler")),
        window=window,
        reference=table.text("reference", ""),
    )


def _sampler(table: Table) -> Sampler:
    table.only("address", "filter", "flags", "anisotropy", "mip_filter", "border")
    u, v, *third = _integers(table, "address", range(2, 4), most=3)
    border_bits = _integers(table, "border", range(4, 5))
    return Sampler(
        address=(u, v),
        filter=table.integer("filter", most=1),
        flags=table.integer("flags", most=2**32 - 1),
        anisotropy=table.integer("anisotropy", most=2**32 - 1),
        mip_filter=table.integer("mip_filter", most=1),
        address_w=third[0] if third else None,
        border=struct.unpack("<4f", struct.pack("<4I", *border_bits)),
    )


def _surface(table: Table, files: _Files) -> Surface:
    table.only(*_IMAGE_KEYS, "has_before", "name", "ignored_channels", "tolerance")
    offsets = _offsets(table)
    shape = _shape(table)
    before = None
    if table.flag("has_before"):
        before = files.required(f"surface-{offsets[0]}.before.bin", shape.size)
    ignored = _integers(table, "ignored_channels", range(5), most=shape.channels - 1)
    return Surface(
        offsets=offsets,
        shape=shape,
        expected=files.optional(f"surface-{offsets[0]}.after.bin", shape.size),
        before=before,
        ignored_channels=frozenset(ignored),
        tolerance=optional_tolerance(table),
        name=table.text("name", ""),
        reference=table.text("reference", ""),
    )


class LaunchWriter:
    """Nothing is kept for the end: a launch is whole once `add` has returned."""

    def __init__(self, put: Put) -> None:
        self._put = put
        self._modules: set[str] = set()
        self._labels: dict[int, str] = {}

    def describe(
        self, provenance: Mapping[str, str], launches: Mapping[str, Any] | None = None
    ) -> None:
        """`launches` has the facts of those in the bridge layout, which has no place for them."""
        facts: dict[str, Any] = {"version": FACTS_VERSION, "provenance": dict(provenance)}
        if launches:
            facts["launches"] = launches
        self._put(FACTS_NAME, Blob.of(tomli_w.dumps(facts).encode()))

    def add(self, launch: Launch, label: str = "") -> None:
        module = module_name(launch.module)
        if module and module not in self._modules:
            self._put(module, Blob.of(launch.module.image))
            self._modules.add(module)
        for name, blob in data_files(launch).items():
            self._put(f"{folder_of(launch)}/{name}", blob)
        self._labels[launch.sequence] = label
        self.mark(launch, launch.unproven)

    def mark(self, launch: Launch, reason: str) -> None:
        """Says why a launch that was added is unproven, or with "" that it is not."""
        label = self._labels.get(launch.sequence, "")
        text = launch_json(replace(launch, unproven=reason), label)
        self._put(f"{folder_of(launch)}/{MANIFEST}", Blob.of(text))


def folder_of(launch: Launch) -> str:
    return f"{LAUNCHES}/{launch.sequence:06}-{safe_name(launch.kernel, NAME_LENGTH)}"


def read_launch(store: Store, folder: str) -> Launch:
    """As it was written: with its own module and its mark, and with no fact of the user's."""
    manifest = manifest_of(store, folder)
    launch = parse_launch(manifest, store, folder)
    name = manifest.text("module", "")
    if not name:
        return launch
    blob = store.blob(name, limits.MODULE_BYTES)
    if blob is None:
        raise InputError(f"{store.place(name)} is missing. Copy or record the capture again.")
    ptx = blob.array.tobytes().decode("utf-8", "surrogateescape")
    return replace(launch, module=Module(ptx, store.place(name)))
