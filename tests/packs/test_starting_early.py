"""A driver starts the next launch while pytest ends a test, and no verdict shows it."""

import os
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Allocation, Blob
from tests import samples
from tests.devices.driver_launches import INCREMENT, device_on, launch_of, words_of
from tests.helpers import d4r, flip_bit, run_pytest

# The value 0 traps, and 1 never ends.
_BY_VALUE = f"""{{ .reg .pred q; ld.global.u32 r, [at];
setp.eq.u32 q, r, 0; @q trap; setp.eq.u32 q, r, 1; again: @q bra again; }} {INCREMENT}"""


def launch_with(value):
    data = Blob.of(np.array([value, 0], "u4"))
    return replace(launch_of(_BY_VALUE), allocations=(Allocation(0, 0, data),))


@pytest.fixture
def device(host_driver):
    with device_on(host_driver, kind="cuda") as opened:
        yield opened


def run_before(device, launch, following):
    device.following = lambda: following
    return words_of(device.run(launch))


def test_an_early_launch_keeps_its_outputs_through_other_requests(device):
    early = launch_with(7)
    assert run_before(device, launch_with(5), early) == [5, 6]
    assert device.memory_bytes() >= 0
    assert words_of(device.run(launch_with(9))) == [9, 10]
    device.close()
    assert words_of(device.run(early)) == [7, 8]
    assert device._worker is None, "it was not run again"


def test_an_early_launch_that_was_cut_short_by_a_close_is_run_anew(device):
    early = launch_with(7)
    run_before(device, launch_with(5), early)
    device.close()
    assert words_of(device.run(early)) == [7, 8]


def test_an_early_failure_is_raised_for_that_launch_alone_and_is_not_retried(device):
    trapping = launch_with(0)
    assert run_before(device, launch_with(5), trapping) == [5, 6]
    assert words_of(device.run(launch_with(9))) == [9, 10]
    worker = device.worker
    with pytest.raises(DeviceError, match="trap"):
        device.run(trapping)
    assert device.worker is worker


def test_an_early_launch_is_held_to_its_own_time_limit(device):
    endless = launch_with(1)
    run_before(device, launch_with(5), endless)
    with pytest.raises(DeviceError, match="Timeout"):
        device.run(endless, timeout=0.2)


def test_a_launch_that_cannot_start_does_not_fail_the_one_before(device):
    short = replace(launch_with(7), args=b"")
    assert run_before(device, launch_with(5), short) == [5, 6]


# Outputs that wait for a garbage collection make the driver run one for each failed launch.
_FAILS_IF_OUTPUTS_ARE_KEPT = """
import gc
gc.disable()
def pytest_runtest_logstart():
    assert "Outputs" not in {type(each).__name__ for each in gc.get_objects()}
"""


def test_each_fault_in_a_pack_stays_with_its_own_launch(zluda, monkeypatch):
    capture = samples.write_bridge("capture", dict.fromkeys(range(1, 9), "mix_kernel"))
    flip_bit(samples.dump(capture, 3, 0), 0)
    (capture / "replay/replay-000005-mix_kernel/alloc-1.bin").unlink()
    args = capture / "replay/replay-000007-mix_kernel/args.bin"
    args.write_bytes(args.read_bytes()[:32] + struct.pack("<f4x", 2))
    d4r("pack", capture, "packed").expect(0)
    Path("frugal.py").write_text(_FAILS_IF_OUTPUTS_ARE_KEPT)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    done = run_pytest("--d4r-capture=packed", f"--d4r-zluda={zluda}", "-pfrugal")
    done.expect(1, "5 identical")
    assert done.failed == [3, 5, 7]
