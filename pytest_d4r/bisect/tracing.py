"""Runs one launch on two sides with a share of its instructions traced, in bounded memory."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.protocol import parameter_layout
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import (
    FIRST_INDIRECT,
    Allocation,
    Array,
    Blob,
    Launch,
    Module,
    Outputs,
    Pointer,
)
from pytest_d4r.ptx.instrument import SPARE_WORDS, header_words, instrument
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.probes import Probe
from pytest_d4r.ptx.syntax import align_up
from pytest_d4r.run.side import Side

TRACE_WORDS = 8 << 20  # for each side
_GOOD = 0  # the order of the sides here, and of a probe's sites
_BAD = 1
_NO_HANDLES = np.array([0xD4D4_0000, 0xD4D4_0001], np.uint32)  # by side
_ALL_BLOCKS = 2**32 - 1
_POINTER_BYTES = 8


class TracedSide(NamedTuple):
    name: str
    device: Side
    launch: Launch  # with this side's module


class Trace(NamedTuple):
    """One row for each thread."""

    counts: Array  # words that hold whole records
    handles: Array
    records: Array

    def cut_to(self, room: int) -> "Trace":
        return self._replace(counts=np.minimum(self.counts, room))


@dataclass(frozen=True)
class TracedBlocks:
    """As many consecutive blocks as fit into one trace."""

    first: int
    count: int
    good: Trace
    bad: Trace


class _Controls(NamedTuple):
    """The arguments that an instrumented kernel takes after the address of its trace."""

    first_block: int
    blocks: int
    room: int  # words for each thread's records. With none, the kernel just runs.


def handle_offsets(launch: Launch) -> list[int]:
    return [image.offsets[0] for image in launch.textures + launch.surfaces]


class Tracer:
    def __init__(self, sides: tuple[TracedSide, TracedSide], probes: Mapping[int, Probe]) -> None:
        self.probes = probes
        self.is_cut_short = False  # whether one block alone outgrew the trace
        self._sides = sides
        self._launch = sides[_GOOD].launch
        self._handles = handle_offsets(self._launch)
        self._block_threads = prod(self._launch.block)
        self._overhead = header_words(self._handles) + SPARE_WORDS
        self._modules = [self._instrumented(_GOOD), self._instrumented(_BAD)]

    def blocks_from(self, first_block: int) -> Iterator[TracedBlocks]:
        total = prod(self._launch.grid)
        most_room = TRACE_WORDS // self._block_threads - self._overhead
        room = sum(probe.words for probe in self.probes.values())  # enough if nothing loops
        while first_block < total:
            room = min(room, most_room)
            block_words = self._block_threads * (room + self._overhead)
            blocks = min(TRACE_WORDS // block_words, total - first_block)
            controls = _Controls(first_block, blocks, room)
            good = self._trace(_GOOD, controls)
            bad = self._trace(_BAD, controls)
            needed = int(max(good.counts.max(), bad.counts.max()))
            if needed > room:
                if room < most_room:  # try again, with more room for fewer blocks
                    room = needed
                    continue
                self.is_cut_short = True
            yield TracedBlocks(first_block, blocks, good.cut_to(room), bad.cut_to(room))
            first_block += blocks

    def outputs(self) -> tuple[Outputs, Outputs]:
        """Of the whole grid, running the traced modules."""
        controls = _Controls(first_block=0, blocks=_ALL_BLOCKS, room=0)
        good, _ = self._run(_GOOD, controls)
        bad, _ = self._run(_BAD, controls)
        return good, bad

    def _instrumented(self, side: int) -> Module:
        module = self._sides[side].launch.module
        text = instrument(
            parse(module), self._launch.kernel, side, probes=self.probes, handles=self._handles
        )
        return Module(text, f"{module.origin} (traced)")

    def _trace(self, side: int, controls: _Controls) -> Trace:
        _, words = self._run(side, controls)
        header = header_words(self._handles)
        # The kernel notes only its arguments. Any other image gets a handle that nothing names.
        is_indirect = np.array(self._handles) >= FIRST_INDIRECT
        handles = np.where(is_indirect, _NO_HANDLES[side], words[:, 1:header])
        return Trace(counts=words[:, 0], handles=handles, records=words[:, header:])

    def _run(self, side: int, controls: _Controls) -> tuple[Outputs, Array]:
        """The kernel's own outputs, and the words of its trace."""
        name, device, launch = self._sides[side]
        rows = controls.blocks * self._block_threads if controls.room else 1
        index = 1 + max((allocation.index for allocation in launch.allocations), default=0)
        trace = Allocation(index, 0, Blob.of(bytes(4 * rows * (controls.room + self._overhead))))
        traced = replace(_with_trace(launch, trace, controls), module=self._modules[side])
        try:
            outputs = device.run(traced)
        except DeviceError as error:
            raise DeviceError(f"the traced kernel fails on {name}: {error}") from None
        allocations = dict(outputs.allocations)
        words = allocations.pop(index).view(np.uint32).reshape(rows, -1)
        return replace(outputs, allocations=allocations), words


def _with_trace(launch: Launch, trace: Allocation, controls: _Controls) -> Launch:
    """With the arguments that `instrument` adds after the kernel's own."""
    layout = parameter_layout(launch)
    last_offset, last_size = layout[-1] if layout else (0, 0)
    own_args = launch.args[: last_offset + last_size]
    pointer_offset = align_up(last_offset + last_size, _POINTER_BYTES)
    args = own_args.ljust(pointer_offset + _POINTER_BYTES, b"\0") + struct.pack("<3I", *controls)
    return replace(
        launch,
        args=args,
        allocations=(*_padded_allocations(launch), trace),
        pointers=(*launch.pointers, Pointer(pointer_offset, trace.index, 0)),
        pad=0,
    )


def _padded_allocations(launch: Launch) -> Iterator[Allocation]:
    """The trace may be the largest allocation, which would otherwise get the arena's pad."""
    for allocation in launch.allocations:
        if launch.pad and allocation is launch.arena:
            padded = allocation.before.array.tobytes() + bytes(launch.pad)
            yield replace(allocation, before=Blob.of(padded), expected=None)
        else:
            yield allocation
