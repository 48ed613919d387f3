"""The parts of a launch's outputs that are compared one by one: surfaces, and spans of memory."""

from dataclasses import dataclass

from pytest_d4r.judge.spans import spans
from pytest_d4r.model import (
    ELEMENTS,
    Allocation,
    Array,
    Element,
    Launch,
    Outputs,
    Region,
    Surface,
    Tolerance,
)

BYTES = ELEMENTS["u8"]  # how memory with no type is counted


@dataclass(frozen=True)
class SurfacePart:
    """The channels of a surface that are not ignored."""

    source: Surface

    @property
    def key(self) -> str:
        return f"surface-{self.source.offset}"

    @property
    def title(self) -> str:
        labels = filter(None, (self.source.name, str(self.source.shape)))
        return f"surface {self.source.offset} ({', '.join(labels)})"

    @property
    def element(self) -> Element:
        return self.source.shape.format.element

    @property
    def tolerance(self) -> Tolerance | None:
        return self.source.tolerance

    @property
    def channels(self) -> list[int]:
        every = range(self.source.shape.channels)
        return [channel for channel in every if channel not in self.source.ignored_channels]

    def raw(self, outputs: Outputs) -> Array:
        return outputs.surfaces[self.source.offset]

    def bits(self, raw: Array) -> Array:
        """From the whole surface's bytes to (height, width, channels) bit patterns."""
        bits = self.source.shape.texels(raw).view(self.element.bits)
        if self.source.ignored_channels:
            return bits.take(self.channels, axis=-1)
        return bits

    def place(self, index: int) -> str:
        texel, channel = divmod(index, len(self.channels))
        row, x = divmod(texel, self.source.shape.width)
        return f"{self.source.shape.place(x, row)} channel {self.channels[channel]}"


@dataclass(frozen=True)
class MemoryPart:
    """A span of an allocation that has one type, or none."""

    launch: Launch
    source: Allocation
    span: Region

    @property
    def key(self) -> str:
        key = f"alloc-{self.source.index}"
        return f"{key}-at-{self.span.start}" if self.span.start else key

    @property
    def title(self) -> str:
        labels = [self.source.name] if self.source.name else []
        if self.source.symbol:
            labels = [f"the variable {self.source.name or self.source.symbol}"]
        if self.source is self.launch.arena and self.source.name != "arena":
            labels.append("the arena")
        if self.span.stop - self.span.start < self.source.size:
            labels.append(f"from byte {self.span.start}")
        labels.append(self.element.name if self.element else "no type")
        return f"allocation {self.source.index} ({', '.join(labels)})"

    @property
    def element(self) -> Element | None:
        return self.span.element

    @property
    def tolerance(self) -> Tolerance | None:
        return self.span.tolerance

    def raw(self, outputs: Outputs) -> Array:
        return outputs.allocations[self.source.index][: self.source.size]

    def bits(self, raw: Array) -> Array:
        """From the whole allocation's bytes to this span's bit patterns."""
        return raw[self.span.start : self.span.stop].view((self.element or BYTES).bits)

    def byte(self, index: int) -> int:
        return self.span.start + index * (self.element or BYTES).size

    def place(self, index: int) -> str:
        byte = self.byte(index)
        below = [
            pointer
            for pointer in self.launch.pointers
            if pointer.allocation == self.source.index and pointer.delta <= byte
        ]
        if not below:
            return f"byte {byte} (element {index})"
        nearest = max(below, key=lambda pointer: pointer.delta)
        return f"byte {byte} (pointer {nearest.offset} + {byte - nearest.delta}, element {index})"


Part = SurfacePart | MemoryPart


def parts(launch: Launch) -> list[Part]:
    """Together they cover every byte that is not ignored."""
    found: list[Part] = [SurfacePart(each) for each in launch.surfaces if not each.is_ignored]
    for allocation in launch.allocations:
        compared = [span for span in spans(allocation) if not span.ignored]
        found += [MemoryPart(launch, allocation, span) for span in compared]
    return found


def expected_raw(source: Surface | Allocation) -> Array:
    assert source.expected, "the reader refuses a launch that lacks an expected output"
    return source.expected.array
