"""One output on each side that a picture shows, and what kind of difference each element has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np

from pytest_d4r.judge.metrics import Grade, distances, grades
from pytest_d4r.judge.movement import Elements, rank
from pytest_d4r.judge.outputs import Comparison, Difference
from pytest_d4r.judge.parts import Part, Produced, SurfacePart, expected_raw, parts, unwritten
from pytest_d4r.model import Array, Launch

CANDIDATE = "candidate"
BASELINE = "baseline"
REPEAT = "repeat"


class Kind(IntEnum):
    """How an element stands to the capture, the mildest first. `kinds.js` has the same list."""

    SAME = 0
    ALLOWED = 1
    UNWRITTEN = 2  # so that the worst element is a written one, as in the failure's text
    ZERO_SIGN = 3
    PAYLOAD = 4
    UNTYPED = 5
    FINITE = 6
    NONFINITE = 7


class Move(IntEnum):
    """How an element stands to the other side's, the mildest first. So has `kinds.js`."""

    NONE = 0
    FELL = 1
    CHANGED = 2  # and is as far from the capture as it was, or cannot be ranked
    ROSE = 3


_KIND_OF_GRADE = np.zeros(len(Grade), np.uint8)
_KIND_OF_GRADE[Grade.NONE] = Kind.ALLOWED
_KIND_OF_GRADE[Grade.LEAST] = Kind.PAYLOAD
_KIND_OF_GRADE[Grade.FINITE] = Kind.FINITE
_KIND_OF_GRADE[Grade.INFINITE] = Kind.NONFINITE


class Replayed(Protocol):
    @property
    def launch(self) -> Launch: ...

    @property
    def produced(self) -> Produced: ...

    @property
    def comparison(self) -> Comparison: ...


@dataclass(frozen=True)
class PictureSubject:
    """Its arrays are flat, and `indexes` are always into them."""

    launch: Launch
    part: Part
    expected: Array
    sides: Mapping[str, Elements]
    differences: Mapping[str, Difference]  # of the sides that differ from the capture

    @property
    def other(self) -> str | None:
        """The name of the side that is not the candidate."""
        return next((name for name in self.sides if name != CANDIDATE), None)

    def differing(self, piece: slice) -> Array:
        """The indexes in `piece` at which any two of the capture and the sides disagree."""
        differs = self._written_by_one(piece)
        for side in self.sides.values():
            differs = differs | (side.bits[piece] != self.expected[piece])
        indexes: Array = piece.start + np.flatnonzero(differs)
        return indexes

    def kinds(self, name: str, indexes: Array) -> Array:
        side = self.sides[name]
        want = self.expected[indexes]
        got = side.bits[indexes]
        if element := self.part.element:
            kinds = _KIND_OF_GRADE[grades(element, want, got, self.part.tolerance)]
            least = np.flatnonzero(kinds == Kind.PAYLOAD)
            kinds[least[element.values(want[least]) == 0]] = Kind.ZERO_SIGN
        else:
            kinds = np.full(indexes.size, Kind.UNTYPED, np.uint8)
        kinds[want == got] = Kind.SAME
        if side.unwritten is not None:
            # Where the capture holds a zero, only the other side can show that a store is missing.
            is_missed = (want != got) | self._written_by_one(indexes)
            kinds[side.unwritten[indexes] & is_missed] = Kind.UNWRITTEN
        return kinds

    def errors(self, name: str, indexes: Array) -> Array:
        """Distances from the capture, and 0 where there is no finite one."""
        if not self.part.element:
            return np.zeros(indexes.size)
        got = self.sides[name].bits[indexes]
        errors = distances(self.part.element, self.expected[indexes], got)
        errors[~np.isfinite(errors)] = 0
        return errors

    def moves(self, indexes: Array) -> Array:
        moves = np.zeros(indexes.size, np.uint8)
        if not self.other:
            return moves
        old = self.sides[self.other]
        new = self.sides[CANDIDATE]
        changed = (old.bits[indexes] != new.bits[indexes]) | self._written_by_one(indexes)
        moves[changed] = Move.CHANGED
        if self.other == BASELINE and self.part.element:
            order, _ = rank(self.part, self.part.element, self.expected, old, new, indexes[changed])
            moves[changed] = np.select([order > 0, order < 0], [Move.ROSE, Move.FELL], Move.CHANGED)
        elif self.other == BASELINE and CANDIDATE not in self.differences:
            moves[changed] = Move.FELL  # bytes with no type are ranked only if all came right
        return moves

    def _written_by_one(self, where: slice | Array) -> Array:
        masks = [side.unwritten for side in self.sides.values() if side.unwritten is not None]
        if len(masks) < 2:
            return np.zeros(1, bool)
        differs: Array = masks[0][where] != masks[1][where]
        return differs


def subjects(replays: Mapping[str, Replayed]) -> Iterator[PictureSubject]:
    if CANDIDATE not in replays:
        return
    launch = replays[CANDIDATE].launch
    shown = [name for name in (BASELINE, CANDIDATE, REPEAT) if name in replays]
    for part in parts(launch):
        differences = {
            name: each
            for name in shown
            for each in replays[name].comparison.differences
            if each.part.key == part.key
        }
        # Finding what was written costs a replay, so it is asked only of sides that had that one.
        masks = {}
        if isinstance(part, SurfacePart) and not part.source.before:
            partly_written = [name for name, each in differences.items() if each.written]
            for name in shown if BASELINE in shown else partly_written:
                masks[name] = unwritten(part, replays[name].produced).reshape(-1)
        if not differences and not (masks and (masks[BASELINE] != masks[CANDIDATE]).any()):
            continue
        sides = {}
        for name in shown:
            bits = part.bits(part.raw(replays[name].produced.outputs))
            sides[name] = Elements(bits.reshape(-1), masks.get(name))
        expected = part.bits(expected_raw(part.source)).reshape(-1)
        yield PictureSubject(launch, part, expected, sides, differences)
