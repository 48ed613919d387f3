"""Whether a candidate is worse than a baseline, by the gate's rule."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from pytest_d4r.compare.direction import direction
from pytest_d4r.errors import DeviceError, InputError, UnprovenError, UsageError
from pytest_d4r.replay.cases import Case
from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.replay.replay import replay
from pytest_d4r.support import progress


class Regression(NamedTuple):
    case: Case
    reason: str


def regressions(
    cases: Iterable[Case], baseline: OpenDevice, candidate: OpenDevice
) -> Iterator[Regression]:
    for case in cases:
        try:
            launch = case.load(baseline)
            old = replay(launch, baseline).comparison
        except (DeviceError, InputError, UnprovenError) as error:
            progress.show(
                f"{case.id} is left out, as it fails on the good side: {str(error).splitlines()[0]}"
            )
            continue
        try:
            moved, reasons = direction(old, replay(launch, candidate).comparison)
        except DeviceError as error:
            yield Regression(case, f"new error: {str(error).splitlines()[0]}")
        else:
            if moved.blocks:
                yield Regression(case, reasons[0])


class Judge:
    """Finds the launches that the bad side breaks, and from then on replays only those."""

    def __init__(self, cases: list[Case], good: OpenDevice, bad: OpenDevice) -> None:
        self._good = good
        with closing(bad):
            self.failing = [each.case for each in regressions(cases, good, bad)]
        if not self.failing:
            raise UsageError(
                f"the bad side is no worse than the good side in any of the {len(cases)} launches, "
                "so there is nothing to bisect. Are the two swapped?"
            )
        progress.show(f"{len(self.failing)} of {len(cases)} launches fail on the bad side")

    def first_regression(self, candidate: OpenDevice) -> Regression | None:
        with closing(candidate):
            return next(regressions(self.failing, self._good, candidate), None)
