"""Reads a launch's outputs back, and checks each byte on the host. It lives in the worker."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.driver.transfers import Transfers, pieces, row_pieces
from pytest_d4r.model import Array, Blob, ImageShape
from pytest_d4r.model.blobs import BLOCK_BYTES, Digests, block_digest
from pytest_d4r.ptx.syntax import align_up
from pytest_d4r.support.threads import in_background, map_slices, same_bytes

_COPY_BYTES = 16 * BLOCK_BYTES  # threads check one copy while the next is on its way
_SHARE_BYTES = 2 * BLOCK_BYTES
_WORTH_A_THREAD = 256 << 10


class _Finding(NamedTuple):
    is_expected: bool
    digests: Digests = ()


@dataclass
class Download:
    """One output. It is complete once `Downloads.finish` has returned."""

    target: Array  # gets the bytes, unless they are the expected ones
    expected: Blob | None
    is_expected: bool = False
    digests: Digests = ()  # of the blocks as they came back, if the check went by digests
    spared: list[slice] = field(default_factory=list)  # found right so far, and so not copied


class _Share(NamedTuple):
    download: Download
    place: slice
    staged: Array
    finding: "Future[_Finding] | _Finding"


class Downloads:
    """Outputs wait side by side in the staging buffer, which nothing else may use meanwhile."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._used = 0
        self._waiting: list[_Share] = []
        self._all: list[Download] = []

    def of_memory(self, target: Array, source: int, expected: Blob | None) -> Download:
        download = self._begin(target, expected)
        for start, size in pieces(target.size, _COPY_BYTES):
            staged = self._room(size)
            self._transfers.read(staged, source + start)
            self._check(download, start, staged)
        return download

    def of_image(
        self, target: Array, array: int, shape: ImageShape, expected: Blob | None
    ) -> Download:
        room = self._transfers.staging.size
        # A later copy's rows would not start where a block does, so the client compares those.
        download = self._begin(target, expected if shape.size <= room else None)
        for row, rows in row_pieces(shape, room):
            staged = self._room(rows * shape.row_bytes)
            self._transfers.copy_rows(array, shape, row, rows, staged, is_upload=False)
            self._check(download, row * shape.row_bytes, staged)
        return download

    def finish(self) -> None:
        self._clear_staging()
        for download in self._all:
            if not download.is_expected:
                _fill_in(download)

    def _begin(self, target: Array, expected: Blob | None) -> Download:
        if expected and expected.size != target.size:
            expected = None  # the pad follows it
        self._all.append(Download(target, expected, is_expected=bool(expected)))
        return self._all[-1]

    def _room(self, size: int) -> Array:
        staging = self._transfers.staging
        if self._used + size > staging.size:
            self._clear_staging()
        start = self._used
        self._used = align_up(start + size, 4096)
        return staging[start : start + size]

    def _check(self, download: Download, start: int, staged: Array) -> None:
        for at, size in pieces(staged.size, _SHARE_BYTES):
            share = staged[at : at + size]
            check = partial(_compare, share, download.expected, start + at)
            is_long = download.expected and size >= _WORTH_A_THREAD
            finding = in_background(check) if is_long else check()
            place = slice(start + at, start + at + size)
            self._waiting.append(_Share(download, place, share, finding))

    def _clear_staging(self) -> None:
        for share in self._waiting:
            finding = share.finding
            if isinstance(finding, Future):
                finding = finding.result()
            share.download.is_expected &= finding.is_expected
            share.download.digests += finding.digests
        differing = []
        for share in self._waiting:
            if share.download.is_expected:
                share.download.spared.append(share.place)
            else:
                differing.append(share)

        def drain(some: slice) -> None:
            for share in differing[some]:
                np.copyto(share.download.target[share.place], share.staged)

        if sum(share.staged.size for share in differing) < _SHARE_BYTES:
            drain(slice(None))
        else:
            map_slices(drain, len(differing), 1)
        self._waiting = []
        self._used = 0


def _compare(data: Array, expected: Blob | None, start: int) -> _Finding:
    """With the expected bytes from `start` on, where a block begins."""
    if not expected:
        return _Finding(is_expected=False)
    if not expected.digests:
        return _Finding(same_bytes(data, expected.array[start : start + data.size]))
    digests = tuple(block_digest(data[at : at + size]) for at, size in pieces(data.size))
    first = start // BLOCK_BYTES
    return _Finding(digests == expected.digests[first : first + len(digests)], digests)


def _fill_in(download: Download) -> None:
    """An output that was right for one whole staging buffer may differ in the next."""

    def read(one: slice) -> None:
        assert download.expected
        place = download.spared[one.start]
        download.expected.read_into(download.target[place], place.start)

    map_slices(read, len(download.spared), 1)
