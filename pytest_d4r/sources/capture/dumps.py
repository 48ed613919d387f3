"""The names under `dump/`, which carry each resource's kind and shape."""

import re
from dataclasses import dataclass

from pytest_d4r.errors import InputError
from pytest_d4r.model import FORMATS, ImageShape
from pytest_d4r.model.texels import CUBE_FACES
from pytest_d4r.support import limits
from pytest_d4r.support.text import counted

NAME_LENGTH = 127  # where the bridge cuts kernel names
_DUMP = re.compile(
    r"launch-(?P<sequence>\d{1,18})-(?P<kernel>.+)-arg(?P<offset>\d{1,9})-(?:"
    r"(?P<image>texture|surface)-"
    r"(?P<width>\d{1,18})x(?P<height>\d{1,18})x(?P<channels>\d{1,9})-fmt(?P<format>\d{1,9})"
    r"|buffer-base0x(?P<base>[0-9a-fA-F]{1,16})\+0x(?P<delta>[0-9a-fA-F]{1,16})-fmt-1"
    r")\.bin",
    re.ASCII,
)


@dataclass(frozen=True)
class Dump:
    name: str
    kind: str
    offset: int
    image: tuple[int, ...] = ()  # width, height, channels, format
    base: int = 0
    delta: int = 0


def index_dumps(names: list[str]) -> dict[tuple[int, str], list[Dump]]:
    """By sequence number and (cut) kernel name."""
    index: dict[tuple[int, str], list[Dump]] = {}
    for match in filter(None, map(_DUMP.fullmatch, sorted(names))):
        launch = (int(match["sequence"]), match["kernel"][:NAME_LENGTH])
        index.setdefault(launch, []).append(_dump(match))
    return index


def _dump(match: re.Match[str]) -> Dump:
    name = f"dump/{match[0]}"
    offset = int(match["offset"])
    if kind := match["image"]:
        numbers = match.group("width", "height", "channels", "format")
        return Dump(name, kind, offset, image=tuple(map(int, numbers)))
    return Dump(name, "buffer", offset, base=int(match["base"], 16), delta=int(match["delta"], 16))


def image_shape(
    width: int,
    height: int,
    channels: int,
    code: int,
    place: str,
    *,
    geometry: str = "2d",
    slices: int = 1,
) -> ImageShape:
    """`height` is that of one slice."""
    if code not in FORMATS:
        raise InputError(f"{place}: unknown texel format {code}. Known: {sorted(FORMATS)}")
    if geometry != "1d":  # which may be linear memory, of any length
        longest = max(width, height, slices)
        limits.check(longest, limits.IMAGE_SIDE, f"{place}: the side of the image")
    channels = FORMATS[code].channels or channels
    if not (width and height) or channels not in (1, 2, 4):
        raise InputError(f"{place}: {width}x{height}x{channels} is not the shape of an image")
    shape = ImageShape(
        width, height * slices, channels, FORMATS[code], geometry=geometry, slices=slices
    )
    if not slices or not _has_its_geometry(shape):
        raise InputError(
            f"{place}: a {geometry} image cannot have {counted(slices, 'slice')} "
            f"of {width}x{height}"
        )
    limits.check(shape.size, limits.ALLOCATION_BYTES, f"{place}: the size of the image")
    return shape


def _has_its_geometry(shape: ImageShape) -> bool:
    if shape.geometry in ("1d", "a1d") and shape.slice_height != 1:
        return False
    if shape.is_cube:
        is_square = shape.width == shape.slice_height
        layers, spare_faces = divmod(shape.slices, CUBE_FACES)
        return is_square and not spare_faces and (shape.is_layered or layers == 1)
    return shape.slices == 1 or shape.geometry not in ("1d", "2d")
