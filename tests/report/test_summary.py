"""The table at the end of a run, in a terminal and in Markdown."""

import re
from dataclasses import replace

import numpy as np

from pytest_d4r.report.documents import Report, to_markdown
from pytest_d4r.report.text import summary
from tests.report import runs
from tests.report.runs import result

RIGHT = np.array([-1.7e38, 1, 1, 1], np.float32)
STEP = np.array([0, 2**-23, 2**-23, 2**-23], np.float32)


def wrong(name, candidate, kernel=None, **sides):
    found, _ = runs.of_memory(name, "f32", RIGHT, candidate=np.float32(candidate), **sides)
    return replace(found, kernel=kernel or name)


def stopped(name, state, reason, kernel="kernel"):
    return result(name, outcome="failed", state=state, reasons=(reason,), kernel=kernel)


def table(*results):
    """Without its empty cells, or the line of counts."""
    return [re.split(r"  +", line) for line in summary(results)[:-1]]


def marked(count):
    reason = "/tmp/run/{0:06}/launch.json: k{0} reads {0:,} bytes at 0x{0:x} that were not saved"
    return [stopped(f"m{n:04}", "unproven", reason.format(n), f"k{n}") for n in range(count)]


def test_an_outlier_does_not_put_garbage_below_rounding():
    assert table(wrong("harmless", RIGHT + STEP), wrong("broken", [-1.7e38, 0.5, 0.5, 0.5])) == [
        ["verdict", "launch", "differ", "share", "off by", "max ULP"],
        ["regressed", "broken", "3", "75%", "50%", "8,388,608"],
        ["regressed", "harmless", "3", "75%", "1.2e-07", "1"],
    ]


def test_a_gate_shows_the_movement_and_not_the_distance():
    far = np.float32([-1.7e38, 0.5, 0.5, 0.5])
    nudged = wrong("nudged", [-1.7e38, 0.5 - 2**-20, 0.75, 1], baseline=far)
    assert table(nudged, wrong("nan", [-1.7e38, np.nan, 1, 1], baseline=RIGHT)) == [
        ["verdict", "launch", "worse", "share", "by", "better"],
        ["mixed (regressed)", "nan", "1", "25%", "non-finite"],
        ["mixed (regressed)", "nudged", "1", "25%", "9.5e-07", "2"],
    ]


def test_marked_launches_take_one_row_after_the_wrong_one():
    _, first, second = table(*marked(1200), wrong("z", RIGHT + STEP))
    assert first[1] == "z"
    assert second[:2] == ["unproven", "m0000 and 1,199 more"]
    assert second[2].endswith("k0 reads 0 bytes at 0x0 that were not saved")


def test_errors_fold_only_if_they_read_alike():
    crashes = [
        stopped(f"{kind}-{n}", "error", f"module-{n}.ptx:{n}: `sad.{kind}` faulted\nmore of {kind}")
        for kind in ("s32", "s64")
        for n in range(3)
    ]
    assert [row[1] for row in table(*crashes)[1:]] == ["s32-0 and 2 more", "s64-0 and 2 more"]


def test_the_frames_of_one_kernel_fold_into_the_worst_and_a_nan_stands_apart():
    frames = [wrong(f"f{n}", RIGHT + n * STEP, "blur") for n in range(1, 20)]
    others = wrong("nan", [np.nan, 1, 1, 1], "blur"), wrong("other", RIGHT + STEP)
    assert [row[1] for row in table(*frames, *others)[1:]] == ["nan", "f19 and 18 more", "other"]


def test_markdown_gives_each_reason_one_row_and_one_message():
    results = [*marked(150), wrong("z", RIGHT + STEP)]
    markdown = to_markdown(Report(results, (), 1, is_complete=True))
    assert re.findall(r"^\| \w+ \| (.*?) \|", markdown, re.MULTILINE)[1:] == [
        "z",
        "m0000 and 149 more",
    ]
    assert re.findall(r"^\*\*(.*)\*\*$", markdown, re.MULTILINE) == ["z", "m0000"]
