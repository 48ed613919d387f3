"""For a command that has no results to conclude: options that no launch needs, found at its start.

A bisection may build for hours, so it cannot wait for its end to say that an option did nothing.
"""

from collections.abc import Collection, Iterator
from contextlib import closing

from pytest_d4r.errors import D4rError, MarkedError, UsageError
from pytest_d4r.model import Launch
from pytest_d4r.run.cases import Case, NothingExpected
from pytest_d4r.run.choice import DeviceChoice
from pytest_d4r.run.kinds import open_device
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.results import offset_options
from pytest_d4r.run.supplies import asked_offsets, asked_supplies, used_supplies


def refuse_idle_supplies(plan: Plan, typed: Collection[str]) -> None:
    """Reads launches only until each option has met one that needs it."""
    settings = plan.settings
    waiting = {
        supply.key: f"{supply.option} has no effect: {supply.why_idle}"
        for supply in asked_supplies(settings, typed, settings.facts, prefix="--")
    }
    for option in asked_offsets(settings.ignore, settings.tex):
        spelt = option.replace("--d4r-", "--", 1)
        waiting[option] = f"{spelt} has no effect: no launch has such an argument"
    if not waiting:
        return
    # The selected launches are the likeliest to need an option.
    cases = list(dict.fromkeys([*plan.cases, *plan.selection.everything]))
    for key in {key for case in cases for key in case.supplies()}:  # these need no launch
        waiting.pop(key, None)
    if not waiting:
        return
    try:
        for case, launch in _launches(cases):
            offsets = offset_options(launch, settings, is_captured=case.is_captured)
            for key in (*offsets, *used_supplies(plan.inputs, launch)):
                waiting.pop(key, None)
            if not waiting:
                return
    except D4rError:
        return  # that launch may be the one, and the command will say what is wrong with it
    raise UsageError(f"{next(iter(waiting.values()))}. Mend it or remove it.")


def _launches(cases: list[Case]) -> Iterator[tuple[Case, Launch]]:
    """On the CPU device, since the one under test may not be built yet."""
    with closing(open_device(DeviceChoice("cpu"))) as device:
        for case in cases:
            try:
                launch: Launch | None = case.load(device)
            except MarkedError:
                continue  # no option can make it run
            except NothingExpected as error:
                launch = error.launch
            assert launch
            yield case, launch
