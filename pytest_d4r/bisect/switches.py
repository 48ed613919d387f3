"""The smallest change from a good set of switches toward a bad one that still fails."""

from contextlib import closing
from functools import cache
from itertools import combinations

from pytest_d4r.bisect.answer import Answer
from pytest_d4r.bisect.judge import Judge, Regression
from pytest_d4r.errors import UsageError
from pytest_d4r.replay.devices import OpenDevice, open_device
from pytest_d4r.replay.rig import Rig
from pytest_d4r.replay.trial import rerun_command
from pytest_d4r.support import progress
from pytest_d4r.zluda.switches import Switches, switch_sets

_TRIED_IN_FULL = 2  # every change of up to this many switches


def bisect_switches(rig: Rig, good: str, bad: str) -> Answer:
    before, after = (dict(switch_sets([text], rig.settings.root)[0].values) for text in (good, bad))
    changed = tuple(sorted(key for key in before | after if before.get(key) != after.get(key)))
    if not changed:
        raise UsageError("--good and --bad are the same switches")

    def applied(keys: tuple[str, ...]) -> Switches:
        kept = {k: v for k, v in before.items() if k not in keys}
        return Switches(tuple(sorted((kept | {k: after[k] for k in keys if k in after}).items())))

    def opened(keys: tuple[str, ...]) -> OpenDevice:
        return open_device(rig.settings, applied(keys))

    with closing(opened(())) as baseline:
        judge = Judge(rig.selection.cases, baseline, opened(changed))

        @cache
        def fails(keys: tuple[str, ...]) -> Regression | None:
            found = judge.first_regression(opened(keys)) if keys else None
            progress.show(f"{'bad' if found else 'good'}: {applied(keys)}")
            return found

        needed = changed
        for key in changed:
            if fails(fewer := tuple(other for other in needed if other != key)):
                needed = fewer
        # No switch can now be left out, yet other ones may do with fewer.
        smaller = (
            keys
            for n in range(1, min(len(needed), _TRIED_IN_FULL + 1))
            for keys in combinations(changed, n)
        )
        needed = next(filter(fails, smaller), needed)
        if not (found := fails(needed)):
            return Answer(
                False,
                [
                    "the bad set failed once and then passed. Look for a flaky launch with "
                    "--d4r-repeat."
                ],
            )
    words = " and ".join(
        f"{key}={after[key]}" if key in after else f"unsetting {key}" for key in needed
    )
    lines = [
        f"the smallest change that fails is {words}{' together' * (len(needed) > 1)}",
        f"{found.case.id}: {found.reason}",
    ]
    with closing(opened(needed)) as device:
        facts = {"changes": {key: after.get(key) for key in needed}, "launch": found.case.id}
        return Answer(True, lines, rerun_command(found.case, device, rig.settings), facts)
