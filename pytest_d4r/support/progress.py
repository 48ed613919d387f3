"""Lines that tell the user that long work goes on."""

import sys
from collections.abc import Callable

from pytest_d4r.support.text import printable

_sinks: list[Callable[[str], None]] = [lambda line: print(line, file=sys.stderr, flush=True)]


def show(line: str) -> None:
    _sinks[-1](printable(line))


def redirect(sink: Callable[[str], None]) -> Callable[[], None]:
    """pytest captures stderr, so the plugin brings a way to the terminal. Returns the way back."""
    _sinks.append(sink)
    return lambda: _sinks.remove(sink)
