"""The values that every other package passes around."""

from pytest_d4r.launch.blobs import Array, Blob
from pytest_d4r.launch.elements import ELEMENTS, Element
from pytest_d4r.launch.model import (
    Allocation,
    Launch,
    Module,
    Outputs,
    Pointer,
    Region,
    Sampler,
    Surface,
    Texture,
    Tolerance,
)
from pytest_d4r.launch.texels import FORMATS, ImageShape, TexelFormat

__all__ = [
    "ELEMENTS",
    "FORMATS",
    "Allocation",
    "Array",
    "Blob",
    "Element",
    "ImageShape",
    "Launch",
    "Module",
    "Outputs",
    "Pointer",
    "Region",
    "Sampler",
    "Surface",
    "TexelFormat",
    "Texture",
    "Tolerance",
]
