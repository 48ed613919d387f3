"""The only place that says whether a run did what was asked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_d4r.judge.result import Result
from pytest_d4r.judge.rules import Asked, Supply
from pytest_d4r.judge.words import Direction, Outcome, State
from pytest_d4r.support.text import counted

# pytest's exit statuses.
PASSED = 0
FAILED = 1
WRONG_USE = 4
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Ending:
    """What is known of a run beside its results."""

    status: int = PASSED  # as pytest would exit
    is_complete: bool = True
    used_fixtures: bool = False
    selected: int = 0  # launches that the options select, once for each switch set
    is_narrowed: bool = False  # whether an option selects only some of the launches
    usage_error: str = ""
    troubles: tuple[str, ...] = ()  # such as a file that could not be written


@dataclass(frozen=True)
class Conclusion:
    status: int
    problems: tuple[str, ...] = ()  # each one fails the run
    remarks: tuple[str, ...] = ()


def conclude(asked: Asked, results: Sequence[Result], ending: Ending) -> Conclusion:
    if ending.usage_error:
        return Conclusion(WRONG_USE, (ending.usage_error, *ending.troubles))
    problems = (*ending.troubles, *_problems(asked, results, ending))
    remarks = tuple(_remarks(asked, results, ending))
    if idle := tuple(_idle_options(asked, results, ending)):
        return Conclusion(WRONG_USE, (*idle, *problems), remarks)
    has_failed = bool(problems) or any(result.has_failed for result in results)
    if has_failed and ending.status == PASSED:
        return Conclusion(FAILED, problems, remarks)
    return Conclusion(ending.status, problems, remarks)


def is_whole(asked: Asked, results: Sequence[Result], ending: Ending) -> bool:
    """Whether every launch that the project has was run, so that the rest may be taken as gone."""
    if ending.is_narrowed or ending.usage_error or not ending.is_complete:
        return False
    results = _without_calls(results)
    ran = len(set(map(_launch, results)))
    return bool(results) and ran >= ending.selected and not _left_out_sources(asked, results)


def _problems(asked: Asked, results: Sequence[Result], ending: Ending) -> Iterator[str]:
    if not ending.is_complete:
        if ending.status == PASSED and (results or asked.comparison):
            yield "the run was stopped before its end: nothing is proved of what did not run"
        return
    if unmet := _unmet_request(asked, results, ending):
        yield unmet
    if asked.validation and results and not any(r.is_native and r.was_compared for r in results):
        yield f"{asked.validation} was given, and no launch that runs a native object was compared"
    if asked.pruning and not is_whole(asked, results, ending):
        yield "--d4r-prune removed nothing, as this run left some launches out"
    # Outside a gate, a user's xfail mark is their own list of known failures.
    accepted = (Outcome.FAIL,) if asked.gate else (Outcome.FAIL, Outcome.XFAIL)
    if hidden := [r for r in results if r.verdict == Outcome.FAIL and r.outcome not in accepted]:
        yield f"these launches failed, although their tests did not: {_names(hidden)}"
    if asked.gate:
        judged = {_launch(result) for result in results if result.verdict}
        if unjudged := [result for result in results if _launch(result) not in judged]:
            yield f"no test held these launches against the baseline: {_names(unjudged)}"


def _unmet_request(asked: Asked, results: Sequence[Result], ending: Ending) -> str:
    if asked.compile_only:
        return _unmet_compiles(results)
    if results and all(result.calls for result in results):
        if asked.launches:
            return f"{asked.launches} was given, and no launch of a capture or a recipe ran"
        if asked.edit and not any(result.is_edited for result in results):
            return f"{asked.edit} was given, and defines no kernel that a test called"
    elif asked.launches:
        results = _without_calls(results)
    by_us = [result for result in results if result.was_compared]
    if not (results or asked.comparison):
        if asked.anything and not ending.used_fixtures:
            return f"{asked.anything} was given, and no selected test uses pytest-d4r"
        return ""
    if not (by_us or any(map(_passed_own_check, results))):
        return "launches were asked for and none was compared: nothing is proved"
    if asked.verdicts and not by_us:
        if all(result.calls for result in results):
            return f"{asked.verdicts} was given, and no call of a kernel was compared"
        return f"{asked.verdicts} was given, and no test compared d4r_replay with d4r_tolerance"
    ran_on_both = any(result.baseline_kernel_seconds is not None for result in results)
    if not ran_on_both and any(r.direction == Direction.NOT_COMPARED for r in results):
        return "the baseline and the candidate ran no launch in common: nothing is proved"
    return ""


def _unmet_compiles(results: Sequence[Result]) -> str:
    """Each target and switch set must prove something, or a mistyped one would pass."""
    if not results:
        return "modules were asked for and none compiled: nothing is proved"
    for profile in dict.fromkeys(result.profile for result in results):
        own = [result for result in results if result.profile == profile]
        if not any(r.state == State.COMPILED or r.totals.get("kernels") for r in own):
            return f"modules were asked for and none compiled for {profile}: nothing is proved"
        has_baseline = any(result.baseline_compile_seconds is not None for result in own)
        if has_baseline and not any(result.baseline_totals.get("kernels") for result in own):
            return (
                f"the baseline and the candidate compiled no kernel in common for {profile}: "
                "nothing is proved"
            )
    return ""


def _idle_options(asked: Asked, results: Sequence[Result], ending: Ending) -> Iterator[str]:
    """Only a run that read every launch can tell that an option serves none."""
    if ending.is_narrowed or not _read_all(results, ending):
        return
    used = {option for result in results for option in result.offsets}
    for option in asked.offsets:
        if option not in used:
            yield f"{option} has no effect: no launch has such an argument. Mend it or remove it."
    for supply in _idle_supplies(asked, results, ending):
        yield f"{supply.option} has no effect: {supply.why_idle}. Mend it or remove it."


def _read_all(results: Sequence[Result], ending: Ending) -> bool:
    read = set(map(_launch, filter(_was_read, _without_calls(results))))
    return bool(results) and len(read) >= ending.selected


def _was_read(result: Result) -> bool:
    was_skipped = result.outcome == Outcome.SKIP and not result.state  # as by a mark
    return not was_skipped and result.state not in (State.ERROR, State.UNPROVEN)


def _idle_supplies(asked: Asked, results: Sequence[Result], ending: Ending) -> list[Supply]:
    """A run of calls alone may be one test of many, as a rerun is, so it shows none."""
    if not ending.selected:
        return []
    used = {key for result in results for key in result.supplies}
    return [supply for supply in asked.supplies if supply.key not in used]


def _remarks(asked: Asked, results: Sequence[Result], ending: Ending) -> Iterator[str]:
    if asked.compile_only:
        yield "compile-only: no kernel ran, and no output was compared"
    launches = _without_calls(results)
    for named in _left_out_sources(asked, launches):
        yield f"{named}, from the ini file, was left out: none of its launches ran"
    if ending.is_narrowed and _read_all(results, ending):
        for supply in _idle_supplies(asked, results, ending):
            yield f"{supply.option} had no effect on the selected launches"
    left_out = ending.selected - len(set(map(_launch, launches)))
    if results and left_out > 0:
        yield f"{left_out:,} of the {counted(ending.selected, 'selected launch')} did not run"
    if any(map(_passed_own_check, launches)) and not any(result.verdict for result in results):
        yield "no launch was compared with its capture here: the tests made their own checks"


def _left_out_sources(asked: Asked, results: Sequence[Result]) -> list[Path]:
    sources = {Path(result.source) for result in results}
    return [
        named
        for named in asked.ini_sources
        if not any(each.is_relative_to(named) or named.is_relative_to(each) for each in sources)
    ]


def _without_calls(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if not result.calls]


def _passed_own_check(result: Result) -> bool:
    return not result.verdict and result.outcome == Outcome.PASS


def _launch(result: Result) -> tuple[str, str]:
    return result.id, result.profile


def _names(results: Sequence[Result]) -> str:
    names = list(dict.fromkeys(result.id for result in results))
    shown = ", ".join(names[:_NAMES_SHOWN])
    more = len(names) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
