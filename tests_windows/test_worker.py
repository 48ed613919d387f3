"""The worker's process: a wrapper, a debug build's abort, and a client that is killed."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pytest_d4r.errors import DeviceError
from pytest_d4r.support.processes import command_line
from tests.devices.driver_launches import device_on, launch_of, words_of
from tests.helpers import ROOT, wait_until

# The sleeper's parent ends at once, so no walk down from the wrapper finds it.
WRAPPER = """
import os, subprocess, sys
sleeper = "import subprocess, sys; print(subprocess.Popen([sys.executable, 'sleep.py']).pid)"
subprocess.run([sys.executable, "-c", sleeper], stdout=open("sleeper", "w"))
print("banner", flush=True)
sys.stdin.read()
subprocess.run(sys.argv[1:])
sys.exit(3 if os.path.exists("found") else 0)
"""


@pytest.fixture
def wrapper():
    Path("sleep.py").write_text("import time; time.sleep(600)")
    Path("my tool.py").write_text(WRAPPER)
    return command_line([sys.executable, "my tool.py"])


def sleeper_runs():
    return int(Path("sleeper").read_text()) in psutil.pids()


def test_a_wrappers_finding_fails_the_launch_and_nothing_is_left(right, wrapper):
    with device_on(right, wrapper, ZLUDA_CACHE_DIR=os.getcwd()) as device:
        assert words_of(device.run(launch_of())) == [41, 42]
        Path("found").touch()
        with pytest.raises(DeviceError, match=r"a fault: exit status 3\n.*\nbanner"):
            device.run(launch_of())
    wait_until(lambda: not sleeper_runs())


def test_nothing_outlives_a_killed_client(right, wrapper):
    client = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.devices.driver_launches import device_on, launch_of
variables = dict(DOUBLE_JOURNAL="journal", ZLUDA_CACHE_DIR={os.getcwd()!r})
with device_on({str(right)!r}, {wrapper!r}, **variables) as device:
    device.run(launch_of(preamble="// double: hang"))
"""
    with subprocess.Popen([sys.executable, "-c", client]) as started:
        wait_until(Path("journal").exists)
        descendants = {each.pid for each in psutil.Process(started.pid).children(recursive=True)}
        assert len(descendants) >= 3  # the keeper, the wrapper and the worker
        assert sleeper_runs()
        started.kill()
    wait_until(lambda: not sleeper_runs() and descendants.isdisjoint(psutil.pids()))


def test_a_debug_build_of_v5_runs_untimed(right):
    variables = {"DOUBLE_RELEASE": "v5", "DOUBLE_DEBUG": "1", "DOUBLE_CACHE_HOME": os.getcwd()}
    with device_on(right, **variables) as device:
        outputs = device.run(launch_of())
    assert words_of(outputs) == [41, 42]
    assert outputs.kernel_seconds == 0
