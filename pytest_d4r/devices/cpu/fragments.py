"""How a warp's registers hold a matrix."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.lanes import WARP, WHOLE_WARP
from pytest_d4r.model import Array

BITS = {
    "b1": 1,
    "s4": 4,
    "u4": 4,
    "s8": 8,
    "u8": 8,
    "e4m3": 8,
    "e5m2": 8,
    "f16": 16,
    "bf16": 16,
    "tf32": 32,
    "f32": 32,
    "s32": 32,
    "f64": 64,
}


@dataclass(frozen=True)
class Fragment:
    """The matrix is cut into tiles of 8 rows. Four lanes share a row, and each has `run` of it."""

    type: str
    rows: int
    columns: int
    run: int
    transposed: bool = False  # B is laid out as its transpose
    paired: bool = True  # two tiles, one above the other, come before the next columns
    copies: int = 1  # how often the registers hold the whole matrix

    @property
    def register(self) -> str:
        return "b64" if self.type == "f64" else "b32"

    @property
    def per_register(self) -> int:
        return max(32 // BITS[self.type], 1)

    @property
    def kind(self) -> str:
        """Its type as an operand of a `Rule`."""
        per_lane = self.rows * self.columns // WARP
        return f"{self.register}*{per_lane // self.per_register * self.copies}"

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @cached_property
    def places(self) -> Array:
        """For (register, lane, element), the index into the flattened matrix."""
        group = 16 if self.paired and self.rows >= 16 else 8
        tiles = [
            (top + down, left)
            for top in range(0, self.rows, group)
            for left in range(0, self.columns, 4 * self.run)
            for down in range(0, group, 8)
        ]
        lane = np.arange(WARP)
        flat = []
        for top, left in tiles:
            row = top + lane // 4
            for step in range(self.run):
                column = left + (lane % 4) * self.run + step
                if self.transposed:
                    flat.append(column * self.rows + row)
                else:
                    flat.append(row * self.columns + column)
        return np.array(flat).reshape(-1, self.per_register, WARP).transpose(0, 2, 1)

    @cached_property
    def sources(self) -> tuple[Array, Array]:
        """For each element of the matrix: its word among the warp's, and its lowest bit there."""
        words, parts = np.divmod(np.argsort(self.places.reshape(-1)), self.per_register)
        return words, (parts * BITS[self.type]).astype(np.uint32)

    def matrix(self, lanes: Lanes, registers: list[Array]) -> Array:
        """The elements' bits as (rows, columns, warps)."""
        require_whole_warps(lanes)
        warps = lanes.count // WARP
        bits = BITS[self.type]
        word, shift = self.sources
        words = np.empty((len(self.places), WARP, warps), registers[0].dtype)
        # Registers past the first copy are left unread.
        for target, register in zip(words, registers, strict=False):
            target[...] = lanes.by_warp(register).T
        words = words.reshape(-1, warps).take(word, axis=0, mode="clip")
        if self.per_register > 1:
            words >>= shift[:, None]
            if bits == 16:
                words = words.astype(np.uint16)
            else:
                words = words.astype(np.uint8) & ((1 << bits) - 1)
        return words.reshape(*self.shape, warps)

    def registers(self, matrix: Array) -> list[Array]:
        """The inverse of `matrix`."""
        parts = matrix.reshape(self.places.size, -1)[self.places]
        words = parts[:, :, 0].astype(f"u{int(self.register[1:]) // 8}", copy=False)
        for part in range(1, self.per_register):
            words |= parts[:, :, part].astype(np.uint32) << (BITS[self.type] * part)
        return [each.T.reshape(-1) for each in words] * self.copies


def require_whole_warps(lanes: Lanes) -> None:
    if not lanes.are_whole_warps:
        raise lanes.fault(
            lanes.present != WHOLE_WARP, "this instruction needs all 32 threads of the warp"
        )
