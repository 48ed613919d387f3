"""Lines that tell the user that long work goes on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_sinks: list[Callable[[str], None]] = [lambda line: print(line, file=sys.stderr, flush=True)]


def show(line: str) -> None:
    _sinks[-1](line)


@contextmanager
def shown_by(sink: Callable[[str], None]) -> Iterator[None]:
    """pytest captures stderr, so the plugin brings a way to the terminal."""
    _sinks.append(sink)
    try:
        yield
    finally:
        _sinks.remove(sink)
