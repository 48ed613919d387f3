"""The words in which results are given. Each list has the worst first."""

from enum import StrEnum


class Outcome(StrEnum):
    """What becomes of a test, in pytest's spelling."""

    FAIL = "failed"
    XFAIL = "xfailed"
    SKIP = "skipped"
    PASS = "passed"


class State(StrEnum):
    """How a replay stands to its capture."""

    ERROR = "error"
    UNPROVEN = "unproven"
    FLAKY = "flaky"
    REGRESSED = "regressed"
    DRIFTED = "drifted"
    WITHIN = "within"
    ALLOWED = "allowed"
    EMPTY = "empty"
    IDENTICAL = "identical"
    COMPILED = "compiled"  # in a compile-only run, which compares no output


class Direction(StrEnum):
    """How a candidate stands to its baseline."""

    FURTHER = "further"
    MIXED = "mixed"
    NEW_ERROR = "new error"
    SLOWER = "slower"
    GREW = "grew"
    NOT_COMPARED = "not compared"
    CLOSER = "closer"
    CHANGED = "changed"  # other machine code
    SAME = "same"


FAILING_STATES = (State.ERROR, State.UNPROVEN, State.FLAKY, State.REGRESSED)
