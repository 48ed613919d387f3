"""The blessed limits of one launch's differences, and their text."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import tomli_w

from pytest_d4r.compare.outputs import Comparison, Difference, array_digest
from pytest_d4r.compare.spans import layout
from pytest_d4r.launch import Launch
from pytest_d4r.support.digests import digest
from pytest_d4r.support.tables import Table

_VERSION = 1
_CEILINGS = {
    "max_abs": "largest absolute error",
    "max_ulp": "largest ULP error",
    "share": "share that differs",
    "nan": "NaN count",
    "inf": "infinity count",
    "nonfinite": "count of non-finite mismatches",
}


@dataclass(frozen=True)
class Bounds:
    """For one output. With no `limits`, only the very same `bits` pass."""

    bits: str
    limits: Mapping[str, float]
    mask: str = ""

    @classmethod
    def of(cls, difference: Difference) -> "Bounds":
        limits: dict[str, float] = {}
        if difference.element:
            errors = difference.errors
            limits = {name: getattr(errors, name, 0) for name in _CEILINGS}
            limits["psnr"] = errors.psnr if errors else math.inf
        return cls(difference.bits, limits, difference.written.mask if difference.written else "")

    def widened(self) -> "Bounds":
        """To four digits, so that the file reads well and does not hang on a last bit."""
        limits = dict(self.limits)
        for name, value in limits.items():
            if isinstance(value, float) and math.isfinite(value):
                rounding = ROUND_FLOOR if name == "psnr" else ROUND_CEILING
                limits[name] = float(Context(4, rounding).create_decimal(repr(value)))
        return Bounds(self.bits, limits, self.mask)

    def breaches(self, now: "Bounds") -> Iterator[str]:
        if now.mask != self.mask:
            yield "other texels are written than when it was blessed"
        if not (self.limits and now.limits):
            if now.bits != self.bits:
                yield "it has no element type, so its bits are pinned, and they changed"
            return
        for name, label in _CEILINGS.items():
            if now.limits[name] > self.limits[name]:
                yield f"{label} {now.limits[name]:.6g} is above the blessed {self.limits[name]:.6g}"
        if now.limits["psnr"] < self.limits["psnr"]:
            yield f"PSNR {now.limits['psnr']:.2f} dB is below the blessed {self.limits['psnr']} dB"


@dataclass(frozen=True)
class Envelope:
    kernel: str
    sequence: int
    profile: str
    layout: tuple[str, ...]
    outputs: Mapping[str, Bounds]

    @classmethod
    def around(cls, launch: Launch, comparison: Comparison, profile: str) -> "Envelope | None":
        """None if there is nothing to bless."""
        outputs = {
            each.key: Bounds.of(each).widened()
            for each in comparison.differences
            if not each.is_allowed
        }
        return (
            cls(launch.kernel, launch.sequence, profile, layout(launch), outputs)
            if outputs
            else None
        )

    def to_text(self) -> str:
        outputs = {
            key: {**bounds.limits, "bits": bounds.bits}
            | ({"mask": bounds.mask} if bounds.mask else {})
            for key, bounds in self.outputs.items()
        }
        # `count` shows a file that was cut off between two outputs.
        document = {"version": _VERSION, **asdict(self), "count": len(outputs), "outputs": outputs}
        return tomli_w.dumps(document)

    @classmethod
    def from_text(cls, text: str, source: str) -> "Envelope":
        root = Table.parse(text, source)
        root.check_version(_VERSION)
        root.only("version", "kernel", "sequence", "profile", "layout", "count", "outputs")
        tables = root.table("outputs")
        outputs = {key: _bounds(tables.table(key)) for key in tables}
        if root.integer("count") != len(outputs):
            raise root.error("count", f"there are {len(outputs)} outputs. Is the file cut off?")
        names = root.text("kernel"), root.integer("sequence"), root.text("profile")
        return cls(*names, root.texts("layout"), outputs)


def _bounds(table: Table) -> Bounds:
    names = (*_CEILINGS, "psnr")
    table.only(*names, "bits", "mask")
    limits = {name: table.number(name) for name in names} if set(names) & set(table) else {}
    for name, value in limits.items():
        if math.isnan(value):
            raise table.error(name, "a limit of nan would let everything through")
    return Bounds(table.text("bits"), limits, table.text("mask", ""))


def launch_digest(launch: Launch, *, with_expected: bool = True) -> str:
    """Of the inputs and expected outputs. Not of the module, addresses, handles or paths."""
    images = launch.textures + launch.surfaces
    handles = {offset: 0 for image in images for offset in image.offsets}
    facts = (
        (launch.kernel, launch.grid, launch.block, launch.shared_bytes),
        sorted((p.offset, p.allocation, p.delta) for p in launch.pointers),
        [(i.offsets, i.shape.width, i.shape.channels, i.shape.format.code) for i in images],
        [(t.sampler.address, t.sampler.filter, t.sampler.flags) for t in launch.textures],
    )
    written = launch.allocations + launch.surfaces
    blobs = [texture.data for texture in launch.textures] + [each.before for each in written]
    blobs += [each.expected for each in written] if with_expected else []
    return digest(
        repr(facts),
        launch.bound_args({each.index: 0 for each in launch.allocations}, handles),
        *(array_digest(blob.array) if blob else "" for blob in blobs),
    )
