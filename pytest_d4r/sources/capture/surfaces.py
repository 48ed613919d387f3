"""The bridge dumps a surface only after a launch, so a launch that reads one lacks an input."""

from dataclasses import replace

from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.model import Blob, Launch, Surface
from pytest_d4r.ptx.handles import ImageRead, image_reads
from pytest_d4r.sources.capture.folder import is_recorded
from pytest_d4r.sources.capture.reader import STAND_IN

_THROUGH_TEXTURES = ("tex", "tld4")


def check_surface_reads(launch: Launch, *, zero_stand_ins: bool) -> Launch:
    """For a captured launch that has its module. Raises `UnprovenError`, or may add notes."""
    unknown = [surface for surface in launch.surfaces if surface.before is None]
    # Our own recordings ran from zeros wherever they hold no earlier contents.
    if not unknown or is_recorded(launch.provenance):
        return launch
    try:
        reads = image_reads(launch.module, launch.kernel)
    except InputError as error:  # a driver may take PTX that we cannot parse
        return _noted(launch, [f"whether it reads a surface was not checked: {error}"])
    gaps: dict[int, str] = {}
    notes = []
    for read in reads:
        where = f"`{read.family}` at {launch.module.origin}:{read.line}"
        for surface in unknown:
            if read.offsets.intersection(surface.offsets):
                gaps[surface.offset] = f"{where} reads the surface at offset {surface.offset}"
            elif not read.is_traced and _needs_a_surface(read, launch):
                gaps.setdefault(
                    surface.offset,
                    f"{where} has a handle that cannot be traced to an argument, so it may read "
                    f"the surface at offset {surface.offset}",
                )
        if not read.is_traced and not _needs_a_surface(read, launch):
            notes.append(f"{where} was taken to read a texture: its handle cannot be traced")
    if gaps and not zero_stand_ins:
        lacking = [surface for surface in unknown if surface.offset in gaps]
        raise UnprovenError("\n".join(_gap(gaps[each.offset], each) for each in lacking))
    stand_ins = [
        f"surface {offset} is read, and starts as a {STAND_IN} of zeros" for offset in gaps
    ]
    surfaces = tuple(
        replace(each, before=Blob.of(bytes(each.shape.size))) if each.offset in gaps else each
        for each in launch.surfaces
    )
    return _noted(replace(launch, surfaces=surfaces), [*stand_ins, *notes[:1]])


def has_stand_ins(launch: Launch) -> bool:
    """Each one leaves a note."""
    return any(STAND_IN in note for note in launch.notes)


def _needs_a_surface(read: ImageRead, launch: Launch) -> bool:
    return read.family not in _THROUGH_TEXTURES or not launch.textures


def _gap(cause: str, surface: Surface) -> str:
    return (
        f"{cause}, and the capture holds only what that surface held afterwards. Put its earlier "
        f"contents ({surface.shape}, rows packed tight) beside the launch's args.bin as "
        f"surface-{surface.offset}.bin, or allow zeros (right on a first frame, or if the kernel "
        "reads only what it wrote) with --d4r-zero-stand-ins."
    )


def _noted(launch: Launch, notes: list[str]) -> Launch:
    return replace(launch, notes=(*launch.notes, *notes)) if notes else launch
