"""Launches written as lists of bit patterns, and a test double of a device that returns such lists.

A side has one list for each output. In a surface's list, `UNWRITTEN` keeps what was there.
"""

import tomllib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import tomli_w

from pytest_d4r.judge.envelopes import envelope_to_plain, read_envelope
from pytest_d4r.judge.evidence import Evidence, Replay, Trial
from pytest_d4r.judge.known_failures import KnownFailures, pin_of, pin_to_plain
from pytest_d4r.judge.movement import movements
from pytest_d4r.judge.outputs import compare
from pytest_d4r.judge.parts import SECOND_FILL, Produced
from pytest_d4r.judge.rules import Rules
from pytest_d4r.model import (
    ELEMENTS,
    FORMATS,
    Allocation,
    Blob,
    ImageShape,
    Launch,
    Module,
    Outputs,
    Region,
    Surface,
    Tolerance,
)
from pytest_d4r.support.schema import Place
from tests.judge.oracle import TYPES, UNWRITTEN, Allowance

PACKED_WIDTHS = (10, 10, 10, 2)


@dataclass
class Span:
    """A part of an allocation. A `type` of None is for bytes with no type."""

    type: str | None
    expected: list
    before: list | None = None  # zeros
    allowance: Allowance | None = None
    is_ignored: bool = False
    allocation: int = 0
    hides_stores = False

    def __post_init__(self):
        self.before = self.before or [0] * len(self.expected)

    def compared(self):
        return [] if self.is_ignored else range(len(self.expected))

    def width_of(self, index):
        return TYPES[self.type or "u8"].width

    def encode(self, values):
        size = self.width_of(0) // 8
        return b"".join(each.to_bytes(size, "little") for each in values)


@dataclass
class Image:
    code: int  # of its format
    expected: list
    width: int
    channels: int = 1
    before: list | None = None  # unknown
    allowance: Allowance | None = None
    ignored_channels: frozenset = frozenset()

    @property
    def type(self):
        return FORMATS[self.code].element.name

    @property
    def hides_stores(self):
        """Whether only a second replay can tell a stored zero from no store."""
        return self.before is None

    def compared(self):
        every = range(len(self.expected))
        return [index for index in every if index % self.channels not in self.ignored_channels]

    def width_of(self, index):
        return PACKED_WIDTHS[index % 4] if self.type == "unorm10" else TYPES[self.type].width

    def encode(self, values, fill=0):
        fills = int.from_bytes(bytes([fill]) * (8 * len(values)), "little")
        packed = 0
        shift = 0
        for index, bits in enumerate(values):
            width = self.width_of(index)
            if bits is UNWRITTEN:
                bits = (fills >> shift) % 2**width
            packed |= bits << shift
            shift += width
        return packed.to_bytes(shift // 8, "little")


def _tolerance(output):
    return Tolerance(**output.allowance._asdict()) if output.allowance else None


def _array(data):
    return np.frombuffer(bytearray(data), np.uint8)


def launch_of(**fields):
    return Launch(Module("", "a test"), "kernel", (1, 1, 1), (1, 1, 1), **fields)


def produced_of(allocations=(), surfaces=()):
    """From arrays by index and by offset. It stores every texel."""
    outputs = Outputs(
        allocations={key: data.view(np.uint8) for key, data in dict(allocations).items()},
        surfaces={key: data.view(np.uint8) for key, data in dict(surfaces).items()},
    )
    return Produced(outputs, lambda: outputs)


@dataclass
class Scene:
    outputs: list
    keys: list = field(default_factory=list, repr=False)  # the outputs' names in files

    def __post_init__(self):
        ends = {}
        for number, output in enumerate(self.outputs):
            if isinstance(output, Image):
                self.keys.append(f"surface-{8 * number}")
                continue
            start = ends.get(output.allocation, 0)
            ends[output.allocation] = start + len(output.encode(output.expected))
            suffix = f"-at-{start}" if start else ""
            self.keys.append(f"alloc-{output.allocation}{suffix}")

    @property
    def right(self):
        return [list(output.expected) for output in self.outputs]

    def _memory(self, side):
        memory = {}
        for output, values in zip(self.outputs, side, strict=True):
            if isinstance(output, Span):
                earlier = memory.get(output.allocation, b"")
                memory[output.allocation] = earlier + output.encode(values)
        return memory

    def _regions(self, allocation):
        start = 0
        for span in self.outputs:
            if isinstance(span, Span) and span.allocation == allocation:
                stop = start + len(span.encode(span.expected))
                yield Region(
                    start,
                    stop,
                    element=ELEMENTS.get(span.type),
                    ignored=span.is_ignored,
                    tolerance=_tolerance(span),
                )
                start = stop

    @cached_property
    def launch(self):
        before = self._memory([output.before for output in self.outputs])
        allocations = [
            Allocation(
                index,
                base=4096 * index,
                before=Blob.of(before[index]),
                expected=Blob.of(expected),
                regions=tuple(self._regions(index)),
            )
            for index, expected in self._memory(self.right).items()
        ]
        surfaces = []
        for number, image in enumerate(self.outputs):
            if isinstance(image, Image):
                height = len(image.expected) // (image.width * image.channels)
                surface = Surface(
                    offsets=(8 * number,),
                    shape=ImageShape(image.width, height, image.channels, FORMATS[image.code]),
                    expected=Blob.of(image.encode(image.expected)),
                    before=Blob.of(image.encode(image.before)) if image.before else None,
                    ignored_channels=image.ignored_channels,
                    tolerance=_tolerance(image),
                )
                surfaces.append(surface)
        return launch_of(allocations=tuple(allocations), surfaces=tuple(surfaces))

    def produced(self, side):
        def run(fill):
            allocations = {index: _array(data) for index, data in self._memory(side).items()}
            surfaces = {
                8 * number: _array(image.encode(side[number], fill))
                for number, image in enumerate(self.outputs)
                if isinstance(image, Image)
            }
            return Outputs(allocations=allocations, surfaces=surfaces)

        return Produced(run(0), lambda: run(SECOND_FILL))

    def compare(self, side):
        return compare(self.launch, self.produced(side))

    def movements(self, old, new):
        return movements(self.launch, self.produced(old), self.produced(new))

    def trial(self, side):
        produced = self.produced(side)
        replay = Replay(self.launch, produced, compare(self.launch, produced))
        return Trial(launch=self.launch, outputs=produced.outputs, replay=replay)

    def evidence(self, new, old=None, *, envelope=None, known=None, **rules):
        return Evidence(
            candidate=self.trial(new),
            baseline=self.trial(old) if old else None,
            movements=self.movements(old, new) if old else (),
            envelope=envelope,
            known=known,
            rules=Rules(**rules),
        )


def stored_envelope(envelope):
    """It as the product reads it from its file, and the file's tables."""
    text = tomli_w.dumps({"version": 3, **envelope_to_plain(envelope)})
    return read_envelope(text, "a test"), tomllib.loads(text)


def stored_failure(evidence):
    """The known failure that pins it, as the product reads it from its file, and its tables."""
    entry = {"reason": "a bug", **pin_to_plain(pin_of(evidence))}
    text = tomli_w.dumps({"version": 3, "profiles": {"cpu": {"launch": entry}}})
    known = KnownFailures.parse(tomllib.loads(text), Place("a test")).find("cpu", "launch")
    return known, tomllib.loads(text)["profiles"]["cpu"]["launch"]
