"""What a test can pass to a kernel beside numbers and arrays."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

import numpy as np

from pytest_d4r.model import Array

AddressMode: TypeAlias = Literal["clamp", "wrap", "mirror", "border"]


@dataclass(frozen=True, eq=False)
class Texture:
    """A texture object over an array of (height, width) or (height, width, channels)."""

    texels: Array
    _: KW_ONLY
    address: AddressMode | tuple[AddressMode, AddressMode] = "clamp"
    filter: Literal["point", "linear"] = "point"
    normalized: bool = True  # whether coordinates run from 0 to 1
    read_as_integer: bool = False


@dataclass(frozen=True, eq=False)
class Surface:
    """A surface object over an array of the same shapes, which is updated in place."""

    texels: Array


class Struct:
    """A struct by value, laid out as in C. Its numbers are NumPy scalars, such as `np.int32(3)`."""

    def __init__(self, *fields: "Field", align: int = 1) -> None:
        self.fields = fields
        self.align = align

    def __repr__(self) -> str:
        return f"Struct({', '.join(map(repr, self.fields))})"


Field: TypeAlias = Array | np.generic | Struct | Texture | Surface | None
Value: TypeAlias = Field | int | float
