"""What some blocks of a launch have read and written of the memory that all blocks share."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu import compiled
from pytest_d4r.devices.cpu.rules import select
from pytest_d4r.model import Array
from pytest_d4r.support.threads import map_slices

_LINE = 32  # bytes; no aligned access straddles two lines
_PAGE = 4096
_LONGEST_PATCH = 64 * _PAGE  # so that a gap in one does not slow the copying of much else
_PATCHES_FOR_A_THREAD = 4


class Patch(NamedTuple):
    array: int
    start: int
    data: Array
    is_written: Array | None  # a bit for each byte, or None if all are


class Changes(NamedTuple):
    """A footprint, small enough to be sent. Lines are bits, for each array."""

    lines_read: list[Array]
    lines_written: list[Array]
    patches: list[Patch]


class Footprint:
    """Of `arrays`, which are bytes. Accesses to any other array are passed over."""

    def __init__(self, arrays: Sequence[Array], *, is_for_sending: bool) -> None:
        """One that only receives changes needs to know no more than the lines that were written."""
        self._arrays = arrays
        self._is_for_sending = is_for_sending
        self._numbers = {id(each): number for number, each in enumerate(arrays)}
        self._lines_read = [np.zeros(_lines_in(each.size), bool) for each in arrays]
        self._lines_written = [np.zeros(len(each), bool) for each in self._lines_read]
        self._bytes_written = [np.zeros(each.size, bool) for each in arrays if is_for_sending]

    def read(self, array: Array, indices: Array, size: int) -> None:
        """`indices` count in units of `size` bytes."""
        if self._is_for_sending and (number := self._numbers.get(id(array))) is not None:
            _mark_lines(self._lines_read[number], indices, size)

    def read_span(self, array: Array, start: int, stop: int) -> None:
        if self._is_for_sending and (number := self._numbers.get(id(array))) is not None:
            self._lines_read[number][start // _LINE : _lines_in(stop)] = True

    def wrote(self, array: Array, indices: Array, size: int) -> None:
        if (number := self._numbers.get(id(array))) is None:
            return
        _mark_lines(self._lines_written[number], indices, size)
        if self._is_for_sending:
            _mark_bytes(self._bytes_written[number], indices, size)

    def changes(self) -> Changes:
        lines_written = list(map(np.packbits, self._lines_written))
        patches = [
            self._patch(number, span)
            for number, lines in enumerate(lines_written)
            for span in _runs_of_pages(lines)
        ]
        return Changes(
            lines_read=list(map(np.packbits, self._lines_read)),
            lines_written=lines_written,
            patches=patches,
        )

    def _patch(self, number: int, span: slice) -> Patch:
        written = self._bytes_written[number][span]
        return Patch(
            array=number,
            start=span.start,
            data=self._arrays[number][span],
            is_written=None if written.all() else np.packbits(written),
        )

    @cached_property
    def _written_so_far(self) -> list[Array]:
        """As bits: the lines written here before the first `adopt`, and those adopted since."""
        return list(map(np.packbits, self._lines_written))

    def adopt(self, changes: Changes) -> bool:
        """Applies what later blocks did to a copy, unless they read a line that is written here.

        No more blocks may run here between one call and the next.
        """
        for written, read in zip(self._written_so_far, changes.lines_read, strict=True):
            if (written & read).any():
                return False
        for written, theirs in zip(self._written_so_far, changes.lines_written, strict=True):
            written |= theirs
        # A share's patches do not overlap, and the cores of the workers that have ended are idle.
        patches = changes.patches
        map_slices(lambda some: self._apply(patches[some]), len(patches), _PATCHES_FOR_A_THREAD)
        return True

    def _apply(self, patches: Sequence[Patch]) -> None:
        for patch in patches:
            target = self._arrays[patch.array][patch.start :][: len(patch.data)]
            if patch.is_written is None:
                target[:] = patch.data
            else:
                is_written = np.unpackbits(patch.is_written, count=len(target))
                target[:] = select(is_written, patch.data, target)


class ByteMasks:
    """Hears of accesses as a `Footprint` does, and keeps a flag for each byte of `arrays`."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._loaded = {id(each): np.zeros(each.size, bool) for each in arrays}
        self._stored = {id(each): np.zeros(each.size, bool) for each in arrays}

    def read(self, array: Array, indices: Array, size: int) -> None:
        if id(array) in self._loaded:
            _mark_bytes(self.loaded(array), indices, size)

    def read_span(self, array: Array, start: int, stop: int) -> None:
        if id(array) in self._loaded:
            self.loaded(array)[start:stop] = True

    def wrote(self, array: Array, indices: Array, size: int) -> None:
        if id(array) in self._stored:
            _mark_bytes(self.stored(array), indices, size)

    def loaded(self, array: Array) -> Array:
        return self._loaded[id(array)]

    def stored(self, array: Array) -> Array:
        return self._stored[id(array)]


def _mark_lines(lines: Array, indices: Array, size: int) -> None:
    per_line = _LINE // size
    if loops := compiled.loops():
        loops.mark(lines, indices, shift=per_line.bit_length() - 1, width=1)
    else:
        lines[indices // per_line] = True


def _mark_bytes(flags: Array, indices: Array, size: int) -> None:
    if loops := compiled.loops():
        loops.mark(flags, indices, shift=0, width=size)
    else:
        unit = f"u{size}" if size <= 8 else f"V{size}"
        flags.view(unit)[indices] = np.ones(size, bool).view(unit)


def _lines_in(size: int) -> int:
    return (size + _LINE - 1) // _LINE


def _runs_of_pages(lines: Array) -> Iterator[slice]:
    """As bytes: stretches in which every page has one of the lines, which are bits."""
    pages = np.zeros(len(lines) * 8 * _LINE // _PAGE + 1, bool)
    pages[np.flatnonzero(lines != 0) // (_PAGE // _LINE // 8)] = True
    edges = np.flatnonzero(np.diff(pages, prepend=False, append=False)) * _PAGE
    for first, stop in edges.reshape(-1, 2).tolist():
        for start in range(first, stop, _LONGEST_PATCH):
            yield slice(start, min(start + _LONGEST_PATCH, stop))
