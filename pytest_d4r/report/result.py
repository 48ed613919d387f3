"""What is known of one item when it is done. Plain data, so that it travels between processes."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from pytest_d4r.compare.direction import Direction
from pytest_d4r.compare.outputs import Difference
from pytest_d4r.compare.verdict import State

_DIRECTIONS = [each.value for each in Direction]
_STATES = [each.value for each in State]


@dataclass(frozen=True)
class OutputResult:
    key: str
    title: str
    type: str | None
    places: tuple[str, ...]
    differing: int = 0
    measured: int = 0
    max_abs: float = 0
    max_ulp: int = 0
    psnr: float = math.inf
    nan: int = 0
    inf: int = 0
    nonfinite: int = 0
    written: int | None = None  # with `total`, for a partly written surface
    total: int | None = None

    @classmethod
    def of(cls, difference: Difference) -> "OutputResult":
        names = ["differing", "measured"]
        if difference.element:
            names += ["max_abs", "max_ulp", "psnr", "nan", "inf", "nonfinite"]
        numbers = {name: getattr(difference.errors, name) for name in names if difference.errors}
        if written := difference.written:
            numbers |= {"written": written.elements, "total": written.total}
        type_name = difference.element.name if difference.element else None
        return cls(difference.key, difference.title, type_name, difference.places, **numbers)


@dataclass(frozen=True)
class Result:
    id: str
    source: str
    kernel: str
    sequence: int
    profile: str
    rerun: str
    state: str = ""  # empty if the test asked for no verdict
    direction: str = ""
    outcome: str = ""  # pytest's: passed, failed, skipped or xfailed
    test: str = ""
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    outputs: tuple[OutputResult, ...] = ()
    compile_seconds: float = 0
    kernel_seconds: float = 0
    baseline_kernel_seconds: float | None = None

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Result":
        return cls(**{**plain, "outputs": tuple(OutputResult(**each) for each in plain["outputs"])})

    @property
    def psnr(self) -> float:
        return min((output.psnr for output in self.outputs), default=math.inf)

    @property
    def severity(self) -> tuple[bool, int, int, float, str]:
        """Sorts the worst first."""
        moved = _DIRECTIONS.index(self.direction) if self.direction else 0
        return self.outcome != "failed", moved, _STATES.index(self.state), self.psnr, self.id

    @property
    def was_compared(self) -> bool:
        if self.direction == Direction.NOT_COMPARED:
            return False
        if not self.state:
            return self.outcome == "passed"  # the user's own check
        return self.state not in (State.ERROR, State.UNPROVEN, State.EMPTY)

    def properties(self) -> list[tuple[str, object]]:
        """For JUnit."""
        own = ("state", "direction", "profile", "compile_seconds", "kernel_seconds")
        pairs = [(f"d4r.{name}", getattr(self, name)) for name in own if getattr(self, name) != ""]
        for output in self.outputs:
            for name in ("differing", "measured", "max_abs", "max_ulp", "psnr", "nonfinite"):
                pairs.append((f"d4r.{output.key}.{name}", getattr(output, name)))
        return pairs
