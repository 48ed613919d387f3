"""All that is known of one launch when its verdict is reached."""

from dataclasses import dataclass, field
from enum import Enum, auto

from pytest_d4r.judge.code import Kernels
from pytest_d4r.judge.envelopes import Envelope
from pytest_d4r.judge.movement import Movement
from pytest_d4r.judge.outputs import Comparison
from pytest_d4r.judge.rules import Rules
from pytest_d4r.judge.words import State


class Origin(Enum):
    INPUT = auto()  # a capture, a recipe, an envelope or an option
    CANDIDATE = auto()
    BASELINE = auto()


@dataclass(frozen=True)
class Fault:
    """Why there are no outputs to trust."""

    origin: Origin
    message: str
    kind: str = ""  # the step and the message's first line, without its paths and numbers
    state: State = State.ERROR  # or UNPROVEN, or FLAKY


@dataclass(frozen=True)
class Baseline:
    fault: Fault | None = None
    comparison: Comparison | None = None  # with the capture
    movements: tuple[Movement, ...] = ()  # from it to the candidate
    kernel_seconds: float = 0  # 0 if it was not timed
    code: Kernels = field(default_factory=dict)  # in a compile-only run


@dataclass(frozen=True)
class KnownFailure:
    """How a launch is known to fail. An entry of version 1 pins at most its `state`."""

    reason: str
    state: State | None = None
    error: str = ""  # how the fault's `kind` starts
    envelope: Envelope | None = None


@dataclass(frozen=True)
class Evidence:
    """A replay has a `comparison` or a `fault`. A compile has `code`, and may have a fault too."""

    comparison: Comparison | None = None
    fault: Fault | None = None
    kernel_seconds: float = 0  # 0 if it was not timed
    baseline: Baseline | None = None  # None too if the two sides are the same
    envelope: Envelope | None = None
    known: KnownFailure | None = None
    code: Kernels | None = None  # the kernels that compiled
    rules: Rules = field(default_factory=Rules)
