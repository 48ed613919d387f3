"""What is known of one test when it is done. Plain data, so that it travels between processes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pytest_d4r.judge.differences import MovementResult, OutputResult
from pytest_d4r.judge.words import Direction, Outcome, State


@dataclass(frozen=True)
class CodeResult:
    """One kernel whose machine code differs between the baseline and the candidate."""

    kernel: str
    old: Mapping[str, int]  # instructions, vgprs, sgprs, spills, scratch and shared
    new: Mapping[str, int]
    diff: str  # of the assembly


_NESTED: dict[str, type] = {
    "outputs": OutputResult,
    "baseline_outputs": OutputResult,
    "movements": MovementResult,
    "code": CodeResult,
}


@dataclass(frozen=True)
class Result:
    id: str
    source: str
    kernel: str
    sequence: int
    profile: str
    rerun: str
    test: str = ""
    outcome: str = ""  # pytest's, which a test's own asserts and marks have a say in
    verdict: str = ""  # the outcome that `outcome` gave; empty if the test asked for none
    state: str = ""
    direction: str = ""
    tag: str = ""
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    outputs: tuple[OutputResult, ...] = ()
    baseline_outputs: tuple[OutputResult, ...] = ()
    movements: tuple[MovementResult, ...] = ()
    pin: Mapping[str, Any] | None = None  # how it failed, as a known failure records that
    offsets: tuple[str, ...] = ()  # the options that name an argument of this launch
    supplies: tuple[str, ...] = ()  # the key of each `Supply` that this launch needs
    is_native: bool = False  # whether a native object stood in for the kernel
    compile_seconds: float = 0
    kernel_seconds: float = 0
    baseline_kernel_seconds: float | None = None
    median_kernel_seconds: float | None = None  # under --d4r-time; `kernel_seconds` is the least
    envelope: str | None = None  # its file's name, if it may have one; None if none was sought
    limits: tuple[tuple[str, ...], ...] = ()  # that an update changed: output, limit, old and new
    calls: int = 0  # of a test that used `d4r_kernel`, whose worst call this is
    is_edited: bool = False  # whether --d4r-ptx served one of those calls
    # The rest is for a compile-only run.
    target: str = ""
    code: tuple[CodeResult, ...] = ()
    totals: Mapping[str, int] = field(default_factory=dict)  # of the kernels that both compiled
    baseline_totals: Mapping[str, int] = field(default_factory=dict)
    baseline_compile_seconds: float | None = None

    def to_plain(self) -> dict[str, Any]:
        # Not `asdict`, whose deep copy costs more than all else that is done with a result.
        nested = {name: msgspec.to_builtins(getattr(self, name)) for name in _NESTED}
        return vars(self) | nested

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Result":
        nested = {
            name: tuple(kind(**each) for each in plain[name]) for name, kind in _NESTED.items()
        }
        return cls(**{**plain, **nested})

    @property
    def psnr(self) -> float:
        return min((output.psnr for output in self.outputs), default=math.inf)

    @property
    def has_failed(self) -> bool:
        return self.outcome == Outcome.FAIL

    @property
    def was_compared(self) -> bool:
        """Whether its outputs were held against the capture's, and against any baseline's."""
        uncompared = ("", State.ERROR, State.UNPROVEN, State.EMPTY, State.COMPILED)
        return self.state not in uncompared and self.direction != Direction.NOT_COMPARED


def in_order(results: Iterable[Result]) -> list[Result]:
    """As the captures have them, whichever worker or shard ran each."""
    return sorted(results, key=lambda result: (result.source, result.sequence, result.test))
