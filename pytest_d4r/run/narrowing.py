"""The options that select only some of the launches, as values."""

import re
from dataclasses import dataclass

from pytest_d4r.errors import UsageError

_NUMBER = "([1-9][0-9]{0,8})"


@dataclass(frozen=True)
class Frames:
    first: int
    last: int | None  # None for no end

    @classmethod
    def parse(cls, text: str) -> "Frames":
        match = re.fullmatch(rf"{_NUMBER}(?:(-|:|\.\.){_NUMBER}?)?", text)
        if not match:
            raise UsageError(f"--d4r-frame takes N, N-M or N-, counted from 1, not {text!r}")
        first, dash, last = match.groups()
        if not dash:
            return cls(int(first), int(first))
        return cls(int(first), int(last) if last else None)

    def __contains__(self, frame: int) -> bool:
        return self.first <= frame and (self.last is None or frame <= self.last)

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last or ''}"


@dataclass(frozen=True)
class Shard:
    number: int  # from 1
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(f"{_NUMBER}/{_NUMBER}", text)
        if not match or int(match[1]) > int(match[2]):
            raise UsageError(f"--d4r-shard takes I/N with I from 1 to N, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def share_of(self, total: int) -> slice:
        return slice((self.number - 1) * total // self.count, self.number * total // self.count)

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"


@dataclass(frozen=True)
class Narrowing:
    kernels: tuple[str, ...] = ()
    frames: Frames | None = None
    shard: Shard | None = None

    def __bool__(self) -> bool:
        return bool(self.kernels or self.frames or self.shard)
