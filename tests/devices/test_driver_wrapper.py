"""--d4r-wrap, with shell scripts as the wrappers, and with compute-sanitizer on a GPU."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_d4r.devices.driver import process
from pytest_d4r.devices.driver.process import wrapper_command
from pytest_d4r.errors import DeviceError, UsageError
from pytest_d4r.support.processes import command_line
from tests import doubles, samples
from tests.devices.driver_launches import INCREMENT, device_on, launch_of, words_of
from tests.helpers import ROOT, processes_in, run_pytest, tool, wait_until

# It leaves its session and loses its parent, as a daemon does.
DAEMON = "(setsid sleep 600 &)"


def script(text, name="my tool"):
    Path(name).write_text(f"#!/bin/bash\n{text}\n")
    Path(name).chmod(0o755)
    return command_line([f"./{name}"])


def test_a_wrapper_may_use_the_standard_streams_and_close_descriptors(zluda):
    wrapper = script(
        f'echo "banner $PYTHONPATH."; cat; {DAEMON}\n'
        'for n in {3..99}; do eval "exec $n>&-"; done; "$@" </dev/null; echo farewell >&2'
    )
    # The second word counts the runs since the module was loaded.
    counting = launch_of(
        "atom.global.add.u32 r, [runs], 1; add.u32 r, r, 1; st.global.u32 [at+4], r;",
        ".global .u32 runs;",
    )
    with device_on(zluda, wrapper, PYTHONPATH="") as device:
        outputs = device.run(counting)
        assert not processes_in(Path.cwd())
    assert words_of(outputs) == [41, 1]
    assert outputs.notes == ("The wrapper's output:\nbanner .\nfarewell",)


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ("echo a race; exit 3", "a fault: exit status 3\nThe wrapper's output:\na race"),
        ("seq 20000; echo '== ERROR SUMMARY: 2 errors'", "SUMMARY: 2 errors\n.*output:\n1\n2\n"),
    ],
    ids=["status", "summary"],
)
def test_a_finding_at_exit_fails_its_own_launch_alone(zluda, report, message):
    wrapper = script(f'"$@"; if rm found 2>/dev/null; then {report}; fi')
    with device_on(zluda, wrapper) as device:
        Path("found").touch()
        with pytest.raises(DeviceError, match=message):
            device.run(launch_of())
        assert words_of(device.run(launch_of())) == [41, 42]


def test_what_a_wrapper_says_after_a_crash_is_in_the_message(zluda):
    wrapper = script('"$@"; status=$?; sleep 0.2; echo a backtrace; exit $status')
    with device_on(zluda, wrapper) as device, pytest.raises(DeviceError) as caught:
        device.run(launch_of(preamble="// double: crash"))
    assert str(caught.value).startswith("the driver crashed during the launch: SIGSEGV\n")
    assert str(caught.value).endswith("a backtrace")


def test_what_a_wrapper_says_at_exit_of_a_failed_launch_is_in_the_message(zluda):
    with (
        device_on(zluda, script('"$@"; echo last words')) as device,
        pytest.raises(DeviceError, match=r"(?s)error 700.*last words"),
    ):
        device.run(launch_of("st.global.u32 [at+8], 1;"))


def test_a_wrapper_that_does_not_end_is_no_pass(zluda, monkeypatch):
    with device_on(zluda, script('"$@"; sleep 600')) as device:
        worker = device.worker
        worker.ask("start-up", "prepare", False, False)
        monkeypatch.setattr(process, "_END_SECONDS", 1)
        with pytest.raises(DeviceError, match="Timeout: the wrapper did not end within 1 s"):
            worker.finish(0.1)
    wait_until(lambda: not processes_in(Path.cwd()))


def test_a_stopped_worker_does_not_block_a_large_request(zluda):
    with device_on(zluda, "env") as device:
        worker = device.worker
        for each in processes_in(Path.cwd()):
            if "start.py" in each.cmdline()[2]:
                each.suspend()
        with pytest.raises(DeviceError, match="Timeout: the compile did not end"):
            worker.ask("the compile", "load", "key", bytes(8 << 20), timeout=0.2)
    assert not processes_in(Path.cwd())


def test_a_wrapper_that_cannot_start_the_worker_says_why(zluda, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "scratch")
    with (
        device_on(zluda, script("echo no such config")) as device,
        pytest.raises(DeviceError, match=r"started the worker: exit status 0\n.*\nno such"),
    ):
        _ = device.info
    assert os.listdir("scratch") == []
    with device_on(zluda, "./absent --") as device, pytest.raises(UsageError, match="absent"):
        _ = device.info


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_nothing_outlives_the_client(zluda, ending):
    wrapper = script(f'trap "" INT TERM HUP; {DAEMON}; "$@"; sleep 600')
    client = f"""
import signal, sys
sys.path.append({str(ROOT)!r})
from tests.devices.driver_launches import device_on, launch_of
signal.signal(signal.SIGINT, signal.default_int_handler)
with device_on({str(zluda)!r}, {wrapper!r}, DOUBLE_JOURNAL="journal") as device:
    device.run(launch_of(preamble="// double: hang"))
"""
    command = [sys.executable, "-c", client]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as started:
        wait_until(Path("journal").exists)
        assert len(processes_in(Path.cwd())) == 5  # client, keeper, wrapper, daemon and worker
        os.killpg(started.pid, ending)
    wait_until(lambda: not processes_in(Path.cwd()))


def test_known_checkers_are_told_to_fail_on_a_finding():
    checker = script("", "valgrind")
    assert wrapper_command(f"{checker} -q")[-2:] == ["--error-exitcode=1", "-q"]
    assert wrapper_command(f"{checker} --error-exitcode 7")[-3].endswith("valgrind")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        ("st.global.u32 [small+16], 7;", "Invalid __global__ write of size 4"),
        ("ld.volatile.global.u32 i, [small+16];", "Invalid __global__ read of size 4"),
        ("ld.volatile.global.u32 i, [at+1024];", "Invalid __global__ read of size 4"),
    ],
    ids=["write", "read", "read-past-the-arena"],
)
def test_compute_sanitizer_finds_a_planted_overrun(capture, planted, finding):
    edited = samples.edited_module("  ret;", f"{planted} ret;")
    wrap = f"--d4r-wrap={command_line([str(tool('compute-sanitizer'))])}"
    done = run_pytest("--d4r-capture=capture", "--d4r-device=cuda", edited, wrap)
    done.expect(1, finding, "blend_kernel", "2 identical")
    assert done.failed == [998, 1001]


@pytest.mark.gpu
def test_a_race_that_is_only_printed_fails_the_launch():
    """racecheck lets the kernel finish, and `env` hides the checker's name from us."""
    wrapper = command_line(["env", str(tool("compute-sanitizer")), "--tool", "racecheck"])
    body = f"mov.u32 r, %tid.x; st.volatile.shared.u32 [cell], r; {INCREMENT}"
    racing = replace(launch_of(body, ".shared .u32 cell;"), block=(64, 1, 1))
    with device_on(doubles.NVIDIA, wrapper, kind="cuda") as device:
        with pytest.raises(DeviceError, match="the wrapper reported a fault: RACECHECK SUMMARY"):
            device.run(racing)
        assert words_of(device.run(launch_of())) == [41, 42]


@pytest.mark.gpu
def test_the_guard_bytes_still_work_under_a_wrapper_and_nothing_leaks():
    with (
        device_on(doubles.NVIDIA, "env", kind="cuda") as device,
        pytest.raises(DeviceError, match="out of bounds, at byte 8 of allocation 0"),
    ):
        device.run(launch_of("st.global.u32 [at+8], 1;"))
    wrapper = command_line([str(tool("compute-sanitizer")), "--leak-check", "full"])
    with device_on(doubles.NVIDIA, wrapper, kind="cuda") as device:
        assert words_of(device.run(launch_of())) == [41, 42]
