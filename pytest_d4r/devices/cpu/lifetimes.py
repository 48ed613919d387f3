"""Which registers can be dropped, and when. It keeps the working set of a long kernel in cache."""

from collections import defaultdict
from collections.abc import Iterable

from pytest_d4r.devices.cpu.flow import Segment, Step


class Lifetimes:
    """A register is temporary if it is set and then used between two labels, and nowhere else."""

    def __init__(self) -> None:
        self._stretch = 0
        self._home: dict[int, int] = {}
        self._lasting: set[int] = set()
        self._last_use: dict[int, Step | Segment] = {}
        self._spans: dict[int, list[int]] = {}
        self._time = 0

    def pass_label(self) -> None:
        self._stretch += 1

    def keep(self, slots: Iterable[int]) -> None:
        self._lasting.update(slots)

    def use(self, reads: list[int], writes: list[int], user: Step | Segment) -> None:
        """`user` is the step, or the segment that follows a way out."""
        home, stretch = self._home, self._stretch
        self._time += 1
        for slot in reads:
            if home.get(slot) != stretch:
                self._lasting.add(slot)
            else:
                self._last_use[slot] = user
                self._spans[slot][1] = self._time
        for slot in writes:
            if home.setdefault(slot, stretch) != stretch:
                self._lasting.add(slot)
            self._last_use[slot] = user
            self._spans.setdefault(slot, [self._time, 0])[1] = self._time

    def place_frees(self) -> int:
        """Returns the most registers that hold a value at once."""
        changes: dict[int, int] = defaultdict(int)
        for slot, user in self._last_use.items():
            if slot not in self._lasting:
                if isinstance(user, Step):
                    user.frees += (slot,)
                else:
                    user.frees.append(slot)
                first, last = self._spans[slot]
                changes[first] += 1
                changes[last + 1] -= 1
        live = most = 0
        for time in sorted(changes):
            live += changes[time]
            most = max(most, live)
        return most + len(self._lasting)
