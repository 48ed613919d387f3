"""Running a tool, and a job that is cancelled."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.support.processes import Streams, run_tool, sigterm_as_interrupt
from tests.helpers import D4R, PYTEST, processes_in, run_forked, wait_until

SLOW_TEST = """
import pathlib, subprocess, pytest
@pytest.fixture
def resource():
    yield
    pathlib.Path("cleaned").touch()
def test_slow(d4r_launch, resource):
    subprocess.run("sleep 300 & touch started; wait", shell=True)
"""


def cancelled(folder, *command):
    """Its exit status, once nothing that it started is left."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as job:
        try:
            wait_until(lambda: (folder / "started").exists() or job.poll() is not None)
            job.terminate()
            job.wait(60)
            wait_until(lambda: not any(map(is_in_group(job.pid), psutil.pids())), 10)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return job.returncode


def is_in_group(group):
    def check(pid):
        with suppress(OSError, psutil.Error):
            return os.getpgid(pid) == group and psutil.Process(pid).status() != "zombie"

    return check


def test_a_tools_streams_are_joined_or_kept_apart():
    command = "echo out; echo err >&2; exit 3"
    joined, apart = run_tool(command), run_tool(command, streams=Streams.APART)
    assert (joined.status, joined.output) == (3, "out\nerr\n")
    assert (apart.output, apart.errors) == ("out\n", "err\n")


def test_a_tool_that_runs_out_of_time_is_killed_with_its_children(tmp_path):
    Path("work").mkdir()
    assert run_tool("sleep 300 & wait", folder=Path("work"), timeout=0.3).status is None
    wait_until(lambda: not processes_in(tmp_path / "work"), 10)


def test_a_tool_that_cannot_start_is_named():
    with pytest.raises(UsageError, match="cannot run absent-tool: No such file"):
        run_tool(["absent-tool"])


def test_a_cancelled_bisection_leaves_no_worktree_and_no_build(capture, tmp_path):
    git = "git -c user.name=a -c user.email=a@a.invalid commit -q --allow-empty -m a"
    subprocess.run(f"git init -q repo && cd repo && {git} && {git}", shell=True, check=True)
    words = "--capture=capture", "--repo=repo", "--good=HEAD~", "--bad=HEAD"
    build = f"--build=sleep 300 & touch {tmp_path}/started; wait"
    assert cancelled(tmp_path, *D4R, "bisect", "commits", *words, build) == 143
    assert not Path("repo/.git/worktrees").exists()


def test_a_cancelled_run_tears_down_and_writes_its_report(capture, tmp_path):
    Path("test_slow.py").write_text(SLOW_TEST)
    words = "test_slow.py", "--d4r-capture=capture", "--d4r-device=cpu", "--d4r-json=out.json"
    assert cancelled(tmp_path, *PYTEST, *words) == pytest.ExitCode.INTERRUPTED
    report = json.loads(Path("out.json").read_text())
    assert (report["complete"], bool(report["devices"])) == (False, True)
    assert Path("cleaned").exists()


def test_a_run_that_does_not_use_us_keeps_its_sigterm():
    check = "assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL"
    Path("test_plain.py").write_text(f"import signal\ndef test_plain():\n    {check}\n")
    run_forked("test_plain.py").expect(0)


def test_a_programs_own_handler_stays(request):
    earlier = signal.signal(signal.SIGTERM, print)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, earlier))
    with sigterm_as_interrupt():
        assert signal.getsignal(signal.SIGTERM) is print


def test_a_forked_child_still_dies_of_sigterm():
    code = """
import os, signal
from pytest_d4r.support.processes import sigterm_as_interrupt
with sigterm_as_interrupt():
    if not os.fork():
        os.kill(os.getpid(), signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_tool([sys.executable, "-c", code]).output == "-15\n"
