"""How an image instruction's coordinates are laid out."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.rules import Opcode
from pytest_d4r.model import Array, ImageShape

LAYER_MASK = 0xFFFF  # the bits of a layer's number that count


class Geometry(NamedTuple):
    name: str
    axes: int
    is_layered: bool = False  # the layer comes first

    @property
    def is_cube(self) -> bool:
        return self.name.endswith("cube")

    @property
    def used(self) -> int:
        """How many coordinates count."""
        return self.axes + 1 if self.is_layered else self.axes

    @property
    def written(self) -> int:
        """How many the instruction has."""
        return padded(self.used)

    def split(self, coordinates: Sequence[Array]) -> tuple[Array | None, list[Array]]:
        """The layer, and the place in it."""
        if self.is_layered:
            return coordinates[0], list(coordinates[1 : self.used])
        return None, list(coordinates[: self.used])

    def require(self, lanes: Lanes, shape: ImageShape, actual: str) -> None:
        """A 1D instruction can also take the first row of a 2D array."""
        if actual != self.name and (self.name, actual) != ("1d", "2d"):
            raise lanes.common_fault(f"the instruction is for a {self.name} image, and has {shape}")


_GEOMETRIES = {
    each.name: each
    for each in (
        Geometry("1d", 1),
        Geometry("2d", 2),
        Geometry("3d", 3),
        Geometry("cube", 3),
        Geometry("a1d", 1, is_layered=True),
        Geometry("a2d", 2, is_layered=True),
        Geometry("acube", 3, is_layered=True),
    )
}


def take_geometry(op: Opcode, *, cubes: bool) -> Geometry:
    names = [name for name, each in _GEOMETRIES.items() if cubes or not each.is_cube]
    return _GEOMETRIES[op.choose(names)]


def padded(count: int) -> int:
    """PTX has no vectors of three."""
    return 4 if count == 3 else count
