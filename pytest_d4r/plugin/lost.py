"""The result of a launch whose xdist worker died before it could send one."""

from contextlib import suppress
from dataclasses import replace

from pytest_d4r.errors import D4rError
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import Outcome, State
from pytest_d4r.plugin.host import Host

_OF_THE_LOSS = ("test", "outcome", "verdict", "state", "reasons")


def lost_result(host: Host, test: str, cause: str) -> Result | None:
    """None for a test that has no launch."""
    parameters = test.partition("[")[2].removesuffix("]")
    lost = Result(
        id=parameters,
        source="",
        kernel="",
        sequence=0,
        profile="",
        rerun="",
        test=test,
        outcome=Outcome.FAIL.value,
        verdict=Outcome.FAIL.value,
        state=State.ERROR.value,
        reasons=(f"the launch was lost: {cause}. Was it killed for lack of memory?",),
    )
    with suppress(D4rError):  # with remote workers, the launches may not be on this machine
        return _identified(lost, host, parameters)
    return lost if test.startswith("d4r::") else None


def _identified(lost: Result, host: Host, parameters: str) -> Result | None:
    from pytest_d4r.run.rerun import rerun_command

    if host.compiles:
        known = host.compiles.unjudged(lost.test)
        failure = {name: getattr(lost, name) for name in _OF_THE_LOSS}
        return replace(known, **failure) if known else None
    named = [case for case in host.plan.cases if case.id in parameters]
    if not named:
        return None
    case = max(named, key=lambda each: len(each.id))
    lost = replace(
        lost, id=case.id, source=str(case.source), kernel=case.kernel, sequence=case.sequence
    )
    sets = [each for each in host.plan.switch_sets if each.name in parameters.replace(case.id, "")]
    switches = max(sets, key=lambda each: len(each.name), default=host.plan.switch_sets[0])
    with suppress(D4rError):
        device = host.session.candidate(switches)
        rerun = rerun_command(case, device, host.settings)
        return replace(lost, profile=device.profile, rerun=rerun)
    return lost
