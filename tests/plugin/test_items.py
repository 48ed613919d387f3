"""Launches as test items."""

import shlex
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from tests import samples
from tests.helpers import PYTEST, contents, flip_bit, run, run_pytest

CPU = "--d4r-device=cpu"
CAPTURE = "--d4r-capture=capture"


def test_launches_are_the_only_items_and_are_ordered_by_number(capture):
    Path("test_other.py").write_text("def test_other():\n    assert False\n")
    before = contents(capture)
    done = run_pytest(CAPTURE, CPU, "-v").expect(0, "4 identical", "device: cpu")
    assert done.text.index("capture-000999-mix_kernel]") < done.text.index(
        "capture-001000-mix_kernel_d"
    )
    assert "test_other" not in done.text
    assert contents(capture) == before


def test_collecting_opens_no_device(capture):
    run_pytest(CAPTURE, "--collect-only", "--d4r-zluda=nowhere").expect(0, "4 tests collected")


def test_a_failure_ends_in_a_command_that_runs_only_that_item(capture):
    flip_bit(samples.dump(capture, 1001, 16), 0)
    done = run_pytest(CAPTURE, CPU, "--junitxml=out.xml").expect(1)
    assert done.failed == [1001]
    rerun = shlex.split(done.report["results"][-1]["rerun"])
    assert run_pytest(*rerun[1:]).expect(1).states == {1001: "regressed"}
    assert run_pytest(CAPTURE, CPU, "--lf").states == {1001: "regressed"}
    properties = {
        p.get("name"): p.get("value") for p in ElementTree.parse("out.xml").iter("property")
    }
    assert properties["d4r.surface-16.max_ulp"] == "1"


def test_k_and_x_work(capture):
    flip_bit(samples.dump(capture, 999, 16), 0)
    assert list(run_pytest(CAPTURE, CPU, "-k", "mix", "-x").expect(1).states) == [999]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--d4r-capture=missing"], "holds: capture"),
        (["--d4r-capture", "capture"], "write --d4r-capture=capture"),
        ([CAPTURE, "--d4r-kernel=nothing"], "There are: blend_kernel, mix_kernel"),
        ([CAPTURE, "--d4r-zluda=nowhere"], "no ZLUDA at nowhere"),
        ([CAPTURE, "--d4r-device=cuda:99"], "cannot open"),
        ([CAPTURE, "--d4r-device=gpu"], "unknown device"),
    ],
)
def test_wrong_use_stops_the_run(capture, words, phrase):
    run_pytest(*words).expect(4, phrase)


def test_a_broken_zluda_never_falls_back(capture, zluda, monkeypatch):
    monkeypatch.setenv("D4R_ZLUDA_LIBCUDA", str(zluda))
    monkeypatch.setenv("DOUBLE_NO_GPU", "1")
    run_pytest(CAPTURE).expect(4, "cannot open", "cuInit failed with error 100")


def test_a_run_that_proves_nothing_fails(capture):
    ignores = [f"--d4r-ignore={offset}" for offset in (0, 16, 24)]
    run_pytest(CAPTURE, CPU, *ignores).expect(1, "4 skipped", "nothing is proved")


def test_work_keeps_outputs_of_passes_and_failures(capture):
    wanted = samples.dump(capture, 998, 16).read_bytes()
    flip_bit(samples.dump(capture, 998, 16), 0)
    run_pytest(CAPTURE, CPU, "--d4r-work=work", "--d4r-pad=64").expect(1)
    kept = Path("work/replay-000998-blend_kernel")
    assert (kept / "surf16.bin").read_bytes() == wanted
    assert (kept / "arena.out.bin").read_bytes() == samples.dump(
        capture, 998, 0
    ).read_bytes() + bytes(64)
    assert Path("work/replay-000999-mix_kernel/alloc-1.out.bin").stat().st_size == 16


def test_fixtures_serve_a_users_own_tests_with_ini_settings(capture):
    Path("pyproject.toml").write_text(
        '[tool.pytest.ini_options]\nd4r_capture = ["capture"]\nd4r_device = "cpu"\n'
    )
    run(*PYTEST).expect(0, "4 passed")
    Path("test_own.py").write_text(
        """
import pytest

def test_matches(d4r_replay, d4r_tolerance):
    assert d4r_replay == d4r_tolerance

@pytest.mark.d4r(kernel="blend*")
def test_values(d4r_replay, d4r_launch, d4r_module, d4r_device, d4r_precompiled):
    assert d4r_replay.surfaces[16].shape == (4, 8, 1)
    assert (d4r_replay.surfaces[16] == d4r_replay.expected_surfaces[16]).all()
    assert d4r_module.module is d4r_launch.module
    assert (d4r_device.info.kind, d4r_precompiled) == ("cpu", [])
"""
    )
    run(*PYTEST).expect(0, "6 passed")


@pytest.mark.parametrize("ini", ["", "d4r_capture = capture\ntestpaths = ."])
def test_a_run_that_does_not_use_us_imports_no_numpy(ini):
    Path("pytest.ini").write_text(f"[pytest]\n{ini}")
    Path("test_plain.py").write_text(
        "import sys\ndef test_lean():\n    assert 'numpy' not in sys.modules\n"
    )
    others = ("-p", "no:hypothesispytest")
    done = run(sys.executable, "-m", "pytest", "-q", *others).expect(0, "1 passed")
    assert ini or "d4r" not in done.text


def test_python_in_a_capture_is_never_run(capture):
    for name in ("conftest.py", "test_it.py", "__init__.py"):
        (capture / name).write_text("open('ran', 'w')")
    run_pytest(CAPTURE, CPU).expect(0, "4 passed")
    assert not Path("ran").exists()


@pytest.mark.parametrize("wrong", ["--d4r-kernel=nothing", "--d4r-device=cuda:99"])
def test_wrong_use_stops_a_parallel_run_too(capture, wrong):
    run_pytest(CAPTURE, CPU, wrong, "-n2").expect(4)


def test_pytest_timeout_still_stops_a_users_code_after_the_replay(capture):
    Path("test_own.py").write_text("import time\ndef test_slow(d4r_replay):\n    time.sleep(60)\n")
    run_pytest("test_own.py", CAPTURE, CPU, "--d4r-frame=2", "--timeout=2").expect(1, "Timeout")
