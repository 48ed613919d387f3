"""Every row of `conclude`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_d4r.judge.conclude import Ending, conclude, is_whole
from pytest_d4r.judge.differences import MovementResult, OutputResult
from pytest_d4r.judge.result import Result, in_order
from pytest_d4r.judge.rules import Asked, Supply


def result(name="a", outcome="passed", verdict=None, state="identical", **fields):
    """Its verdict is its test's outcome, unless one is given."""
    plain = Result(id=name, source="/in/one", kernel="k", sequence=1, profile="cpu", rerun="")
    verdict = outcome if verdict is None else verdict
    return replace(plain, outcome=outcome, verdict=verdict, state=state, **fields)


GOOD = result()
BAD = result("b", "failed", state="regressed")
CRASHED = result("b", "failed", state="error")
OWN_CHECK = result("b", verdict="", state="")
GATED = result(direction="same", baseline_kernel_seconds=0)
NOT_COMPARED = result("b", "xfailed", state="regressed", direction="not compared")
ONLY_CANDIDATE_RAN = result(direction="closer")

CALL = result("c", calls=1)
OWN_CALL = result("c", verdict="", state="", calls=1)
COMPILED = result(state="compiled")
IN_PART = result(
    "b", "xfailed", state="error", direction="not compared", baseline_compile_seconds=0.0
)
KERNELS = {"kernels": 1}

LAUNCHES = Asked(anything="--d4r-capture", comparison="--d4r-capture")
REPORT = replace(LAUNCHES, verdicts="--d4r-json")
GATE = replace(LAUNCHES, verdicts="--d4r-against", gate=True)
NATIVE = replace(LAUNCHES, validation="--d4r-native")
IGNORE = replace(LAUNCHES, offsets=("--d4r-ignore=8",))
PAD = replace(LAUNCHES, supplies=(Supply("pad", "--d4r-pad", "no arena"),))
COMPILE = replace(LAUNCHES, compile_only=True)
INI = Asked(ini_sources=(Path("/in/one"),))
CAPTURES = replace(LAUNCHES, launches="--d4r-capture")
EDIT = Asked(edit="--d4r-ptx")
PRUNE = replace(INI, pruning=True)

UNPRUNED = "--d4r-prune removed nothing"
NONE_COMPARED = "launches were asked for and none was compared"
STOPPED = "the run was stopped before its end"
HIDDEN = "these launches failed, although their tests did not: b"
IDLE = "--d4r-ignore=8 has no effect"
NO_RUN = ["compile-only: no kernel ran"]
OWN_CHECKS = "the tests made their own checks"


def row(status, asked, results, problems=(), remarks=(), pytest_exits=0, **ending):
    return status, problems, remarks, (asked, results, Ending(status=pytest_exits, **ending))


ROWS = {
    "nothing asked, nothing run": row(0, Asked(), []),
    "all pass": row(0, REPORT, [GOOD], selected=1),
    "a failure that pytest missed": row(1, LAUNCHES, [GOOD, BAD]),
    "a failure": row(1, LAUNCHES, [GOOD, BAD], pytest_exits=1),
    "another test's failure": row(1, LAUNCHES, [GOOD], pytest_exits=1),
    "no tests, and nothing asked": row(5, Asked(), [], pytest_exits=5),
    "no tests, and launches asked for": row(5, LAUNCHES, [], [NONE_COMPARED], pytest_exits=5),
    "wrong use": row(
        4, LAUNCHES, [], ["bad option", "disk"], usage_error="bad option", troubles=("disk",)
    ),
    "a report was not written": row(1, REPORT, [GOOD], ["disk"], troubles=("disk",)),
    "stopped with a status of 0": row(1, Asked(), [GOOD], [STOPPED], is_complete=False),
    "stopped before any launch": row(1, LAUNCHES, [], [STOPPED], is_complete=False),
    "stopped, and none of ours": row(0, Asked(), [], is_complete=False),
    "interrupted": row(2, LAUNCHES, [BAD], is_complete=False, pytest_exits=2),
    "an option that no test uses": row(
        1, Asked(anything="--d4r-device"), [], ["--d4r-device was given, and no selected test"]
    ),
    "an option that a fixture uses": row(0, Asked(anything="--d4r-device"), [], used_fixtures=True),
    "launches asked for, and only fixtures used": row(
        1, LAUNCHES, [], [NONE_COMPARED], used_fixtures=True
    ),
    "all skipped": row(1, LAUNCHES, [result("a", "skipped", "", "")], [NONE_COMPARED]),
    "all empty": row(1, Asked(), [result("a", "skipped", state="empty")], [NONE_COMPARED]),
    "all known errors": row(1, LAUNCHES, [result("a", "xfailed", state="error")], [NONE_COMPARED]),
    "all unproven": row(1, LAUNCHES, [result("a", "xfailed", state="unproven")], [NONE_COMPARED]),
    "all known differences": row(0, LAUNCHES, [result("a", "xfailed", state="regressed")]),
    "the tests' own checks": row(0, LAUNCHES, [OWN_CHECK], remarks=[OWN_CHECKS]),
    "own checks beside ours": row(0, REPORT, [GOOD, OWN_CHECK]),
    "own checks, where verdicts were asked for": row(
        1, REPORT, [OWN_CHECK], ["--d4r-json was given, and no test compared"], [OWN_CHECKS]
    ),
    "a gate": row(0, GATE, [GATED]),
    "a gate that compared some": row(0, GATE, [GATED, NOT_COMPARED]),
    "a gate that compared none": row(1, GATE, [NOT_COMPARED], [NONE_COMPARED]),
    "a gate whose baseline ran nothing": row(
        1, GATE, [ONLY_CANDIDATE_RAN, NOT_COMPARED], ["ran no launch in common"]
    ),
    "a gate whose candidate mends everything": row(0, GATE, [ONLY_CANDIDATE_RAN]),
    "a gate with an unjudged launch": row(
        1, GATE, [GATED, OWN_CHECK], ["no test held these launches against the baseline: b"]
    ),
    "a gate with a launch judged by another test": row(
        0, GATE, [GATED, replace(OWN_CHECK, id="a")]
    ),
    "a gate with a launch judged in another profile": row(
        1, GATE, [GATED, replace(OWN_CHECK, id="a", profile="other")], ["no test held"]
    ),
    "a failure that its test swallowed": row(
        1, LAUNCHES, [replace(BAD, outcome="passed")], [HIDDEN]
    ),
    "a failure that its test skipped": row(
        1, LAUNCHES, [replace(BAD, outcome="skipped")], [HIDDEN]
    ),
    "a failure under an xfail mark": row(0, LAUNCHES, [replace(BAD, outcome="xfailed")]),
    "a failure under an xfail mark, in a gate": row(
        1, GATE, [replace(BAD, outcome="xfailed")], [HIDDEN]
    ),
    "a failure in a gate": row(1, GATE, [BAD]),
    "a module compiled": row(0, COMPILE, [COMPILED, result("b", "skipped")], remarks=NO_RUN),
    "no module compiled": row(1, COMPILE, [IN_PART], ["none compiled"], NO_RUN),
    "no module at all": row(1, COMPILE, [], ["none compiled"], NO_RUN),
    "a module compiled in part on both sides": row(
        0, COMPILE, [replace(IN_PART, totals=KERNELS, baseline_totals=KERNELS)], remarks=NO_RUN
    ),
    "one module in common": row(
        0, COMPILE, [replace(COMPILED, baseline_totals=KERNELS), IN_PART], remarks=NO_RUN
    ),
    "the baseline compiled nothing": row(
        1,
        COMPILE,
        [replace(COMPILED, baseline_compile_seconds=0.0)],
        ["no kernel in common"],
        NO_RUN,
    ),
    "one target compiled nothing": row(
        1, COMPILE, [COMPILED, replace(IN_PART, profile="typo")], ["none compiled for typo"], NO_RUN
    ),
    "no kernel in common": row(1, COMPILE, [COMPILED, IN_PART], ["no kernel in common"], NO_RUN),
    "compiled, where launches were asked for": row(1, LAUNCHES, [COMPILED], [NONE_COMPARED]),
    "pruning after a whole run": row(0, PRUNE, [GOOD], selected=1),
    "pruning, with launches deselected": row(1, PRUNE, [GOOD], [UNPRUNED], is_narrowed=True),
    "pruning, with a launch that did not run": row(
        1, PRUNE, [GOOD, GOOD], [UNPRUNED], ["did not run"], selected=2
    ),
    "pruning, with a capture left out": row(
        1, PRUNE, [result(source="/other")], [UNPRUNED], ["left out"]
    ),
    "pruning, with no launch": row(1, Asked(pruning=True), [], [UNPRUNED]),
    "calls alone": row(0, Asked(), [CALL, OWN_CALL]),
    "calls with the tests' own checks": row(0, Asked(), [OWN_CALL]),
    "calls, where captures were asked for": row(1, CAPTURES, [CALL], ["no launch of a capture"]),
    "calls, and no launch at all": row(1, CAPTURES, [], [NONE_COMPARED]),
    "calls beside a launch": row(0, CAPTURES, [CALL, GOOD]),
    "calls beside a launch that crashed": row(1, CAPTURES, [CALL, CRASHED], [NONE_COMPARED]),
    "calls beside a crash, with no captures asked for": row(1, Asked(), [CALL, CRASHED]),
    "an edit that no call ran": row(1, EDIT, [CALL], ["--d4r-ptx was given, and defines no"]),
    "an edit that a call ran": row(0, EDIT, [CALL, replace(CALL, is_edited=True)]),
    "an edit, and a launch": row(0, EDIT, [CALL, GOOD]),
    "a gate that compared no call": row(1, GATE, [OWN_CALL], ["no call of a", "no test held"]),
    "own checks of calls and of launches": row(
        1, REPORT, [OWN_CALL, OWN_CHECK], ["no test compared d4r_replay"], [OWN_CHECKS]
    ),
    "a call is no selected launch": row(0, IGNORE, [CALL], remarks=["1 of the 1"], selected=1),
    "pruning after calls alone": row(1, Asked(pruning=True), [CALL], [UNPRUNED]),
    "a call is not the ini file's capture": row(0, INI, [CALL], remarks=["was left out"]),
    "a native object ran": row(0, NATIVE, [GOOD, result("b", is_native=True)]),
    "no native object ran": row(1, NATIVE, [GOOD], ["--d4r-native was given, and no launch"]),
    "a native object crashed": row(
        1, NATIVE, [GOOD, replace(CRASHED, is_native=True)], ["--d4r-native was given"]
    ),
    "native objects, and no launch": row(1, NATIVE, [], [NONE_COMPARED]),
    "an offset in use": row(
        0, IGNORE, [GOOD, result("b", offsets=("--d4r-ignore=8",))], selected=2
    ),
    "an idle offset": row(
        4,
        replace(IGNORE, ini_sources=(Path("/other"),)),
        [GOOD],
        [IDLE, "disk"],
        ["was left out"],
        selected=1,
        troubles=("disk",),
    ),
    "an offset, with launches deselected": row(0, IGNORE, [GOOD], selected=1, is_narrowed=True),
    "an offset, with a launch unread": row(1, IGNORE, [GOOD, CRASHED], selected=2),
    "an offset, with a launch unproven": row(
        1, IGNORE, [GOOD, replace(CRASHED, state="unproven")], selected=2
    ),
    "an offset, and no launch": row(1, IGNORE, [], [NONE_COMPARED]),
    "an offset, with a launch that a mark skipped": row(
        0, IGNORE, [GOOD, result("b", "skipped", "", "")], selected=2
    ),
    "an offset, with a launch that was empty": row(
        4, IGNORE, [GOOD, result("b", "skipped", state="empty")], [IDLE], selected=2
    ),
    "an offset, with a test's own check": row(4, IGNORE, [GOOD, OWN_CHECK], [IDLE], selected=2),
    "a supply in use": row(0, PAD, [GOOD, result("b", supplies=("pad",))], selected=2),
    "an idle supply": row(4, PAD, [GOOD], ["--d4r-pad has no effect: no arena"], selected=1),
    "a supply, with launches deselected": row(
        0, PAD, [GOOD], remarks=["--d4r-pad had no effect on the"], selected=1, is_narrowed=True
    ),
    "a supply, with a selected launch unread": row(
        1, PAD, [GOOD, CRASHED], selected=2, is_narrowed=True
    ),
    "a supply, and calls alone": row(0, PAD, [CALL]),
    "a launch ran twice, and one never": row(
        0, IGNORE, [GOOD, GOOD], remarks=["1 of the 2 selected launches did not run"], selected=2
    ),
    "the ini file's capture ran": row(0, INI, [GOOD]),
    "a launch inside the ini file's folder ran": row(0, INI, [result(source="/in/one/x")]),
    "the capture around the ini file's launch ran": row(0, INI, [result(source="/in")]),
    "the ini file's capture was left out": row(
        0, INI, [], remarks=[f"{Path('/in/one')}, from the ini file, was left out"], selected=3
    ),
    "a failure, with a launch left out": row(
        1, LAUNCHES, [BAD], remarks=["2 of the 3 selected"], selected=3
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_conclusion_is_that_of_the_table(name):
    status, problems, remarks, arguments = ROWS[name]
    conclusion = conclude(*arguments)
    assert conclusion.status == status
    for lines, phrases in ((conclusion.problems, problems), (conclusion.remarks, remarks)):
        assert len(lines) == len(phrases), lines
        for line, phrase in zip(lines, phrases, strict=True):
            assert phrase in line


@pytest.mark.parametrize(("names", "shown"), [("abca", "a, b, c"), ("abcd", "a, b, c and 1 more")])
def test_a_long_list_of_launches_is_cut_short(names, shown):
    results = [replace(BAD, id=name, outcome="passed") for name in names]
    conclusion = conclude(LAUNCHES, results, Ending())
    (problem,) = conclusion.problems
    assert conclusion.status == 1
    assert problem.endswith(f": {shown}")


@pytest.mark.parametrize("ending", [Ending(is_complete=False), Ending(usage_error="bad option")])
def test_a_run_that_ended_early_is_not_whole(ending):
    assert not is_whole(PRUNE, [GOOD], ending)


def test_an_ending_starts_with_no_launch_selected():
    assert conclude(Asked(), [CALL], Ending()).remarks == ()


def output(psnr):
    return OutputResult(key="alloc-0", title="allocation 0", type="f32", places=(), psnr=psnr)


def test_a_result_survives_the_way_from_a_worker():
    moved = MovementResult("k", "t", rose=1, fell=2, level=3, unranked=4, dropped=5, place="here")
    sent = result(outputs=(output(3),), baseline_outputs=(output(4),), movements=(moved,))
    received = Result.from_plain(json.loads(json.dumps(sent.to_plain())))
    assert received.movements == (moved,)
    assert (received.outputs[0].psnr, received.baseline_outputs[0].psnr) == (3, 4)


def test_results_can_be_put_in_the_order_of_their_captures():
    ordered = [result(sequence=9), result(sequence=10), result(source="/in/two")]
    assert in_order(ordered[::-1]) == ordered
