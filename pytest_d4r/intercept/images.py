"""A process's arrays, textures and surfaces."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from pytest_d4r.devices.driver import api
from pytest_d4r.intercept.driver import NotFollowed
from pytest_d4r.model import FORMATS, ImageShape, Sampler, TexelFormat

ARRAY_2D = "<QQiI"  # CUDA_ARRAY_DESCRIPTOR
ARRAY_3D = "<QQQiII"  # CUDA_ARRAY3D_DESCRIPTOR
RESOURCE = "<i4xQiIQQQ"  # CUDA_RESOURCE_DESC, with the longest member of its union
_LAYERED = 1
_CUBE_MAP = 4


class Storage(IntEnum):
    """`CUresourcetype`."""

    ARRAY = 0
    MIPMAPS = 1
    LINEAR = 2
    PITCHED = 3


class ImageSource(NamedTuple):
    """The fields of `RESOURCE`. An array has only the first two."""

    storage: int
    place: int  # an array's handle, or an address
    format: int = 0
    channels: int = 0
    width: int = 0  # of linear memory, in bytes
    height: int = 0
    pitch: int = 0


@dataclass(eq=False)
class ImageObject:
    """An object, or a module's reference. What cannot be kept is refused only when it is used."""

    resource: ImageSource
    sampler: api.CUDA_TEXTURE_DESC | None = None  # a surface has none
    has_view: bool = False
    reference: str = ""

    @property
    def array(self) -> int | None:
        """None if it lies in ordinary memory."""
        if self.resource.storage == Storage.MIPMAPS:
            raise NotFollowed("it uses a texture with mipmaps, which a capture cannot hold")
        if self.has_view:
            raise NotFollowed("it uses a texture with a resource view, which a capture cannot hold")
        return self.resource.place if self.resource.storage == Storage.ARRAY else None

    def window(self) -> tuple[ImageShape, int, int]:
        """The shape, the address and the pitch of a texture in ordinary memory."""
        storage, address, code, channels, width, height, pitch = self.resource
        if storage == Storage.PITCHED:
            return ImageShape(width, height, channels, _format(code)), address, pitch
        texel = ImageShape(1, 1, channels, _format(code))
        texels = width // texel.texel_bytes
        return ImageShape.of_array((texels, 0, 0), channels, texel.format), address, 0

    def sampling(self) -> Sampler:
        fields = self.sampler
        assert fields
        u, v, w = fields.addressMode
        return Sampler(
            address=(u, v),
            address_w=w,
            filter=fields.filterMode,
            flags=fields.flags,
            anisotropy=fields.maxAnisotropy,
            mip_filter=fields.mipmapFilterMode,
            border=tuple(fields.borderColor),
        )


def array_shape(descriptor: tuple[int, ...]) -> ImageShape:
    """From the fields of `ARRAY_3D`."""
    width, height, depth, code, channels, flags = descriptor
    return ImageShape.of_array(
        (width, height, depth),
        channels,
        _format(code),
        is_layered=bool(flags & _LAYERED),
        is_cube=bool(flags & _CUBE_MAP),
    )


def _format(code: int) -> TexelFormat:
    if code not in FORMATS:
        raise NotFollowed(f"it uses an image of format {code:#x}, which a capture cannot hold")
    return FORMATS[code]
