"""Textures and surfaces in a launch's terms."""

from pytest_d4r.errors import UsageError
from pytest_d4r.model import FORMATS, Array, ImageShape, Sampler
from pytest_d4r.model.launch import ADDRESS_MODES, FILTERS, NORMALIZED_COORDINATES, READ_AS_INTEGER
from pytest_d4r.sources.call.arrays import check_array, element_of
from pytest_d4r.sources.call.values import Texture
from pytest_d4r.support.text import suggest

_FORMATS = {each.element: each for each in FORMATS.values() if each.channels is None}


def shape_of(texels: Array) -> ImageShape:
    check_array(texels)
    channels = texels.shape[2] if texels.ndim == 3 else 1
    if texels.ndim not in (2, 3) or not texels.size or channels not in (1, 2, 4):
        raise UsageError(
            f"has the shape {texels.shape}. An image is (height, width), or (height, width, "
            "channels) with 1, 2 or 4 channels"
        )
    element = element_of(texels.dtype)
    if element not in _FORMATS or texels.dtype.kind == "c":
        raise UsageError(
            f"has the type {texels.dtype}. An image holds float16, float32, or integers of up to "
            "32 bits"
        )
    height, width = texels.shape[:2]
    return ImageShape(width, height, channels, _FORMATS[element])


def sampler_of(texture: Texture) -> Sampler:
    address = texture.address
    pair = (address, address) if isinstance(address, str) else address
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"has address={address!r}. Give one mode, or a pair for x and y")
    across, down = pair
    flags = NORMALIZED_COORDINATES if texture.normalized else 0
    if texture.read_as_integer:
        flags |= READ_AS_INTEGER
    modes = (_code(across, ADDRESS_MODES, "address"), _code(down, ADDRESS_MODES, "address"))
    return Sampler(modes, _code(texture.filter, FILTERS, "filter"), flags)


def _code(word: str, codes: dict[str, int], key: str) -> int:
    if word not in codes:
        raise UsageError(f"has {key}={word!r}. {suggest(str(word), codes)}")
    return codes[word]
