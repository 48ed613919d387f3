"""Writes launches in the bridge layout, which d4r's own tools read too."""

from dataclasses import asdict
from typing import Any

from pytest_d4r.model import (
    FIRST_INDIRECT,
    Allocation,
    Blob,
    ImageShape,
    Launch,
    Region,
    Texture,
    Tolerance,
)
from pytest_d4r.model.needs import needs
from pytest_d4r.sources.capture.d4r_layout import NAME_LENGTH
from pytest_d4r.sources.capture.folder import word
from pytest_d4r.sources.capture.own_layout import Put
from pytest_d4r.support.files import safe_name
from pytest_d4r.zluda.fatbins import as_file


def fits_bridge(launch: Launch) -> bool:
    """Whether the bridge layout holds all of it. That has no place for what no argument names."""
    named = {pointer.allocation for pointer in launch.pointers}
    images = launch.textures + launch.surfaces
    return (
        not (needs(launch) or launch.unproven)
        and all(each.index in named and not each.may_gain_pointers for each in launch.allocations)
        and all(offset < FIRST_INDIRECT for image in images for offset in image.offsets)
    )


class BridgeWriter:
    """Each launch's `expected` data becomes its dump."""

    def __init__(self, put: Put) -> None:
        self._put = put
        self._log: list[str] = []
        self._modules: dict[str, str] = {}
        self._facts: dict[str, dict[str, Any]] = {}

    def add(self, launch: Launch, label: str = "") -> None:
        folder = f"replay/replay-{launch.sequence:06}-{_cut(launch.kernel)}"
        self._write(f"{folder}/args.bin", launch.args)
        self._write(f"{folder}/manifest.txt", _manifest(launch).encode())
        for allocation in launch.allocations:
            first = min(
                (p for p in launch.pointers if p.allocation == allocation.index),
                key=lambda pointer: pointer.offset,
            )
            self._blob(f"{folder}/alloc-{allocation.index}.bin", allocation.before)
            kind = f"buffer-base{allocation.base:#x}+{first.delta:#x}-fmt-1"
            self._dump(launch, first.offset, kind, allocation.expected)
        for texture in launch.textures:
            self._log.append(_creation_line(texture, word(launch.args, texture.offsets[0])))
            for offset in texture.offsets:
                self._dump(launch, offset, _image_kind("texture", texture.shape), texture.data)
        for surface in launch.surfaces:
            self._blob(f"{folder}/surface-{surface.offset}.bin", surface.before)
            for offset in surface.offsets:
                self._dump(launch, offset, _image_kind("surface", surface.shape), surface.expected)
        self._log.append(f"launch[{launch.sequence}] {launch.kernel} synchronize result=0")
        self._facts[str(launch.sequence)] = _launch_facts(launch, label, self._module(launch))

    def finish(self) -> dict[str, dict[str, Any]]:
        """Writes the log. Returns what d4r.toml must say of the launches, by their numbers."""
        if self._log:
            log = "".join(f"[d4r nvcuda] {line}\n" for line in self._log)
            self._write("run/run.log", log.encode())
        return self._facts

    def _module(self, launch: Launch) -> str:
        key = launch.module.builds_digest
        if key not in self._modules:
            suffix, contents = as_file(launch.module)
            self._modules[key] = f"modules/module-{len(self._modules):04}{suffix}"
            self._write(self._modules[key], contents)
        return self._modules[key]

    def _dump(self, launch: Launch, offset: int, kind: str, blob: Blob | None) -> None:
        stem = f"launch-{launch.sequence:03}-{_cut(launch.kernel)}-arg{offset:03}"
        self._blob(f"dump/{stem}-{kind}.bin", blob)

    def _blob(self, name: str, blob: Blob | None) -> None:
        if blob:
            self._put(name, blob)

    def _write(self, name: str, data: bytes) -> None:
        self._put(name, Blob.of(data))


def _cut(kernel: str) -> str:
    return safe_name(kernel, NAME_LENGTH)


def _image_kind(kind: str, shape: ImageShape) -> str:
    return f"{kind}-{shape.width}x{shape.height}x{shape.channels}-fmt{shape.format.code}"


def _manifest(launch: Launch) -> str:
    rows = {offset: f"texture {offset}" for each in launch.textures for offset in each.offsets}
    rows |= {offset: f"surface {offset}" for each in launch.surfaces for offset in each.offsets}
    undeclared = {allocation.index: allocation for allocation in launch.allocations}
    for pointer in sorted(launch.pointers, key=lambda pointer: pointer.offset):
        row = f"pointer {pointer.offset} {pointer.allocation} {pointer.delta}"
        if allocation := undeclared.pop(pointer.allocation, None):
            row = f"alloc {allocation.index} {allocation.base:#x} {allocation.size}\n{row}"
        rows[pointer.offset] = row
    shape = " ".join(map(str, (*launch.grid, *launch.block, launch.shared_bytes)))
    head = [f"kernel {launch.kernel}", f"launch {shape}", f"args {len(launch.args)}"]
    return "\n".join([*head, *(rows[offset] for offset in sorted(rows)), ""])


def _creation_line(texture: Texture, handle: int) -> str:
    sampler = texture.sampler
    return (
        f"cuTexObjectCreate resource=0x0 type=0 array={handle:#x} texture=0x0 "
        f"addr={sampler.address[0]},{sampler.address[1]} filter={sampler.filter} "
        f"flags={sampler.flags:#x} aniso={sampler.anisotropy} mipfilter={sampler.mip_filter} "
        f"view=(nil) result=0 object={handle:#x}"
    )


def _launch_facts(launch: Launch, label: str, module: str) -> dict[str, Any]:
    facts = {
        "label": label,
        "module": module,
        "lanes": launch.lanes,
        "notes": launch.notes,
        "ignore": [f"{s.offset}:{c}" for s in launch.surfaces for c in sorted(s.ignored_channels)],
        "regions": [
            _region(each, region) for each in launch.allocations for region in each.regions
        ],
        "tolerances": {
            str(each.offset): _tolerance(each.tolerance)
            for each in launch.surfaces
            if each.tolerance
        },
    }
    return {key: value for key, value in facts.items() if value}


def _region(allocation: Allocation, region: Region) -> dict[str, Any]:
    optional = {
        "name": allocation.name,
        "start": region.start,
        "bytes": region.stop != allocation.size and region.stop - region.start,
        "type": region.element and region.element.name,
        "ignore": region.ignored,
        "tolerance": region.tolerance and _tolerance(region.tolerance),
    }
    return {"allocation": allocation.index} | {k: v for k, v in optional.items() if v}


def _tolerance(tolerance: Tolerance) -> dict[str, Any]:
    return {key: value for key, value in asdict(tolerance).items() if value} or {"ulp": 0}
