"""Plain loads that the race check has yet to record.

Only a later write of the same bytes can race with a load. Most loads never meet one, so they wait
here, and are recorded when such a write comes or when too many wait.
"""

from collections import deque

from pytest_d4r.devices.cpu.shadows import Shadow, Span
from pytest_d4r.devices.cpu.stamps import History, WholeAccess

_MOST_LOADS = 256  # each write looks through them all
_MOST_LANES = 4 << 20  # of 16 bytes each


class Backlog:
    """Of one launch."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._loads: deque[WholeAccess] = deque()
        self._lane_count = 0

    def add(self, load: WholeAccess) -> None:
        self._loads.append(load)
        self._lane_count += len(load.ids)
        while len(self._loads) > _MOST_LOADS or self._lane_count > _MOST_LANES:
            self._record(self._loads.popleft())

    def record_within(self, shadow: Shadow, span: Span) -> None:
        waiting = self._loads
        self._loads = deque()
        for load in waiting:
            if load.shadow is shadow and load.span.overlaps(span):
                self._record(load)
            else:
                self._loads.append(load)

    def drop_shared(self) -> None:
        self._loads = deque(each for each in self._loads if not each.shadow.region.is_shared)
        self._lane_count = sum(len(each.ids) for each in self._loads)

    def _record(self, load: WholeAccess) -> None:
        self._lane_count -= len(load.ids)
        for who in load.by_cell():
            self._history.record(who, time=load.time)
