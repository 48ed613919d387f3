"""Errors as evidence: whose they are, and what kind."""

import re
from collections.abc import Iterable

from pytest_d4r.errors import D4rError, DeviceError, RaceError, UnprovenError
from pytest_d4r.judge.evidence import Fault, Origin
from pytest_d4r.judge.words import State

_KIND_LENGTH = 160
# A driver's error code tells one failure from another. Other numbers are lines, times and places.
_NUMBER = re.compile(r"(?<!error )(?<![\w.])(?:0x[0-9a-f]+|\d+(?:[,.]\d+)*)\b")
_PATH = re.compile(r"\S*[/\\][^\s:,]*")


def fault_of(error: D4rError, step: str, side: Origin, paths: Iterable[str] = ()) -> Fault:
    """`step` is compile or launch. `paths` are those that the message may hold."""
    message = str(error)
    if isinstance(error, RaceError):
        return Fault(Origin.INPUT, message, f"race: {gist(message, paths)}")
    if isinstance(error, DeviceError):
        return Fault(side, message, f"{step}: {gist(message, paths)}")
    state = State.UNPROVEN if isinstance(error, UnprovenError) else State.ERROR
    return Fault(Origin.INPUT, message, f"input: {gist(message, paths)}", state)


def gist(message: str, paths: Iterable[str]) -> str:
    """The first line, without what changes from one machine or one edit to the next."""
    line = message.partition("\n")[0]
    for path in sorted(filter(None, paths), key=len, reverse=True):
        line = line.replace(path, "/")
    line = _PATH.sub("FILE", line)
    return _NUMBER.sub("N", line)[:_KIND_LENGTH]
