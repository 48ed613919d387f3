"""A candidate against a baseline, known failures, repeats and the reports."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests import doubles, samples
from tests.helpers import PYTEST, d4r, flip_bit, processes_in, run_pytest, wait_until

CAPTURE = "--d4r-capture=capture"
_RACY_STORES = "st.global.u32 [small+4], i;"


@pytest.fixture
def build(host_driver, tmp_path):
    return lambda name, fault: doubles.build_zluda_like(tmp_path / name, host_driver, fault)


def test_moving_away_blocks_and_an_unchanged_failure_does_not(capture, zluda, build):
    wrong = build("wrong", "mul.rn.f32=>mul.rz.f32")
    run_pytest(CAPTURE, f"--d4r-zluda={wrong}", f"--d4r-against={zluda}").expect(1, "4 further")
    run_pytest(CAPTURE, f"--d4r-zluda={zluda}", f"--d4r-against={wrong}").expect(0, "4 closer")
    alike = build("alike", "mul.rn.f32 =>mul.rz.f32 ")
    done = run_pytest(CAPTURE, f"--d4r-zluda={wrong}", f"--d4r-against={alike}")
    done.expect(0, "4 regressed", "4 same")


def test_a_new_error_blocks_and_so_does_comparing_nothing(capture, build):
    broken = build("broken", "small+4=>small+64")
    run_pytest(CAPTURE, f"--d4r-zluda={broken}", "--d4r-against=cpu", "--d4r-frame=2").expect(
        1, "1 new error"
    )
    also_broken = build("also", "small+4=>small+68")
    words = f"--d4r-zluda={broken}", f"--d4r-against={also_broken}", "--d4r-frame=2"
    run_pytest(CAPTURE, *words).expect(1, "1 not compared", "nothing is proved")


def test_a_slower_kernel_fails_only_with_a_limit(capture, zluda, build):
    slow = build("slow", ".version=>// slow // slow\\n.version")
    words = CAPTURE, f"--d4r-zluda={slow}", f"--d4r-against={zluda}", "--d4r-frame=2"
    (result,) = run_pytest(*words).expect(0).report["results"]
    assert result["kernel_seconds"] >= 0.1  # the double sleeps that long
    run_pytest(*words, "--d4r-max-slowdown=1.01").expect(1, "over the limit of 1.01x")


def test_known_failures_are_xfail_until_they_pass(capture):
    flip_bit(samples.dump(capture, 999, 16), 0)
    Path("run.json").write_text(json.dumps(run_pytest(CAPTURE, "--d4r-device=cpu").report))
    d4r("known-failures", "run.json", "capture/known.toml").expect(2, "lies in the input")
    d4r("known-failures", "run.json", "known.toml").expect(0, "1 added")
    words = CAPTURE, "--d4r-device=cpu", "--d4r-known-failures=known.toml"
    run_pytest(*words).expect(0, "1 xfailed")
    flip_bit(samples.dump(capture, 999, 16), 0)
    Path("run.json").write_text(
        json.dumps(run_pytest(*words).expect(1, "listed as failing").report)
    )
    d4r("known-failures", "run.json", "known.toml").expect(0, "1 dropped")


def test_bits_that_depend_on_the_process_are_flaky(capture, zluda, monkeypatch):
    words = CAPTURE, f"--d4r-zluda={zluda}", "--d4r-frame=2", "--d4r-repeat=2"
    run_pytest(*words).expect(0)
    monkeypatch.setenv("DOUBLE_FLAKY", "1")
    run_pytest(*words).expect(1, "flaky: 2 replays in fresh workers gave 2 results")


def test_reports_are_whole_under_n(capture):
    flip_bit(samples.dump(capture, 1000, 16), 0)
    done = run_pytest(CAPTURE, "--d4r-device=cpu", "-n2", "--d4r-markdown=out.md").expect(1)
    assert (done.report["version"], done.report["complete"], list(done.states)) == (
        1,
        True,
        [998, 999, 1000, 1001],
    )
    assert "d4r failed: 1 regressed, 3 identical" in Path("out.md").read_text()


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_reports_are_whole_after_ctrl_c(capture, zluda, workers):
    Path("one.ptx").write_text(
        samples.HEAD + samples.KERNEL.replace("NAME", "mix_kernel") + "// slow\n" * 1000
    )
    words = [
        CAPTURE,
        f"--d4r-zluda={zluda}",
        "--d4r-ptx=one.ptx",
        "--d4r-json=out.json",
        "--d4r-html=out.html",
        "-v",
    ]
    with subprocess.Popen(
        [*PYTEST, *words, workers], stdout=subprocess.PIPE, text=True, preexec_fn=hear_interrupts
    ) as process:
        next(line for line in process.stdout if "PASSED" in line)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=60)
    report = json.loads(Path("out.json").read_text())
    assert (process.returncode, report["complete"], len(report["results"])) == (2, False, 1)
    assert "d4r interrupted" in Path("out.html").read_text()
    wait_until(lambda: not processes_in(Path.cwd()))


def hear_interrupts():
    """As in a terminal of its own. A background job inherits SIGINT as ignored."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)


def test_an_improvement_does_not_pay_for_a_new_fault_until_it_is_blessed(capture, build):
    old = build("old", "mul.rn.f32=>mul.rz.f32")
    new = build("new", "mul.rn.f32=>mul.rp.f32")
    words = CAPTURE, f"--d4r-zluda={new}", f"--d4r-against={old}", "--d4r-frame=2"
    done = run_pytest(*words).expect(1, "1 mixed", "came closer", "baseline:  ", "candidate: ")
    assert all(each["rose"] and each["fell"] for each in done.report["results"][0]["movements"])
    run_pytest(*words, "--snapshot-update").expect(0, "1 snapshot generated")
    run_pytest(*words).expect(0, "1 mixed; 1 of those blessed")


def test_on_one_device_the_baseline_runs_the_captures_module(capture):
    edited = samples.edited_module("mul.rn.f32", "mul.rz.f32")
    words = CAPTURE, "--d4r-device=cpu", "--d4r-against=cpu", edited
    done = run_pytest(*words).expect(1, "2 further, 2 same")
    assert done.failed == [998, 1001]


def test_a_build_against_a_copy_of_itself_is_judged_against_the_capture(capture, build):
    wrong = build("wrong", "mul.rn.f32=>mul.rz.f32")
    shutil.copytree(wrong.parent, "copy")
    words = CAPTURE, f"--d4r-zluda={wrong}", "--d4r-against=copy", "--d4r-frame=2"
    run_pytest(*words).expect(1, "both sides are the same", "1 regressed")


def test_a_damaged_capture_fails_under_a_gate(capture, zluda):
    samples.dump(capture, 1001, 16).write_bytes(b"cut")
    words = CAPTURE, f"--d4r-zluda={zluda}", "--d4r-against=cpu", "--d4r-kernel=blend"
    assert run_pytest(*words).expect(1).failed == [1001]


def test_a_dropped_store_of_zeros_fails_a_gate_until_its_mask_is_blessed(capture):
    def storing_zeros(guard, name):
        old = "sust.b.2d.b32.zero"
        return samples.edited_module(old, f"mov.b32 bits, 0; {guard} {old}", name)

    storing_zeros("", capture / "modules" / "sample.ptx")
    for sequence in (998, 1001):
        samples.dump(capture, sequence, 16).write_bytes(bytes(128))
    dropping = storing_zeros("setp.lt.u32 first, y, 3; @first", "edited.ptx")
    words = CAPTURE, "--d4r-device=cpu", "--d4r-against=cpu", "--d4r-frame=2"
    run_pytest(*words, dropping).expect(1, "8 elements that the baseline wrote are no longer")
    run_pytest(*words, dropping, "--snapshot-update").expect(0)
    run_pytest(*words, dropping).expect(0, "1 of those blessed")
    storing_zeros("setp.lt.u32 first, y, 2; @first", "edited.ptx")
    run_pytest(*words, dropping).expect(1, "16 elements")


def test_a_known_failure_covers_nothing_worse_and_its_file_keeps_its_comments(capture):
    def update(edited):
        Path("run.json").write_text(json.dumps(run_pytest(*words, edited).report))
        return d4r("known-failures", "run.json", "known.toml")

    words = CAPTURE, "--d4r-device=cpu", "--d4r-kernel=blend"
    known = "--d4r-known-failures=known.toml"
    Path("known.toml").write_text(
        "# Ask before you add one.\nversion = 1\n[profiles.cpu]\n"
        'capture-000998-blend_kernel = "rounds toward zero"  # since the new pass\n'
    )
    rounded = samples.edited_module("mul.rn.f32", "mul.rz.f32")
    run_pytest(*words, rounded, known).expect(1, "2 failed", "not pinned")
    update(rounded).expect(0, "1 added, 0 dropped, 1 pinned")
    for kept in ("# Ask before you add one.", "# since the new pass", "rounds toward zero"):
        assert kept in Path("known.toml").read_text()
    assert "not pinned" not in run_pytest(*words, rounded, known).expect(0, "2 known to fail").text
    worse = samples.edited_module("add.rn.f32", "sub.rn.f32")
    run_pytest(*words, worse, known).expect(1, "2 failed", "is above the listed")
    stray = samples.edited_module("[small+4], 7", "[small+16], 7")
    run_pytest(*words, stray, known).expect(1, "its verdict was regressed, and is error")


def test_a_race_fails_on_any_device_and_under_any_baseline(capture, zluda):
    racy = samples.edited_module("@first st.global.u32 [small+4], 7;", _RACY_STORES)
    words = CAPTURE, racy, "--d4r-frame=2", "--d4r-races"
    run_pytest(*words, "--d4r-device=cpu").expect(1, "1 error", "race")
    run_pytest(*words, f"--d4r-zluda={zluda}", "--d4r-against=cpu").expect(1, "1 error", "race")
