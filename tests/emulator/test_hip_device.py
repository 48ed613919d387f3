"""A build that is linked to ROCm, in a driver worker on the emulated GPU."""

import ctypes
import re
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.devices.emulator.hip import stubs
from pytest_d4r.devices.emulator.hip.environment import GPUS_VARIABLE
from pytest_d4r.errors import DeviceError, UnjudgedError, UsageError
from tests.devices.driver_launches import words_of
from tests.emulator.on_hip import ENDLESS, build_zluda, code_of, emulated, launch_with, setup_of
from tests.helpers import tool


@pytest.mark.parametrize("soname", ["libamdhip64.so", "libamdhip64.so.6", "libamdhip64.so.7"])
def test_the_library_has_the_name_and_the_versions_that_a_build_asks_for(tmp_path, soname):
    library = build_zluda(tmp_path, soname=soname)
    wanted = stubs.wanted_by([library])
    assert wanted["librocblas.so.4"] == {"rocblas_initialize": ""}
    assert wanted[soname]["hipInit"] == "hip_4.2"
    assert wanted[soname]["hipGetDevicePropertiesR0600"] == "hip_6.0"
    for file in (tmp_path / "rocm").glob("lib*"):
        file.unlink()
    environment = setup_of(library).environment
    loaded = subprocess.run([tool("ldd"), "-r", library], env=environment, capture_output=True)
    assert (loaded.returncode, loaded.stderr) == (0, b"")
    assert not re.search(b"not found|undefined", loaded.stdout)


def test_a_function_hands_over_its_name_and_twelve_words():
    Path("lib.so").write_bytes(stubs.library("lib.so", {"hipOne": "", "hipTwo": "hip_5.0"}))
    library = ctypes.CDLL("./lib.so")
    assert library.hipOne() == 100  # hipErrorNoDevice, until there is a handler
    calls = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
    def handler(name, words):
        calls.append((name, words[:12]))
        return 7

    ctypes.c_void_p.in_dll(library, stubs.SLOT).value = ctypes.cast(handler, ctypes.c_void_p).value
    words = [2**63 + number for number in range(12)]
    assert library.hipTwo(*map(ctypes.c_uint64, words)) == 7
    assert calls == [(b"hipTwo", words)]


def test_a_library_that_is_not_linked_to_hip_is_refused(zluda):
    with pytest.raises(UsageError, match="is not linked to libamdhip64"):
        setup_of(zluda)


def test_each_fault_costs_one_launch_and_says_what_it_was(linked_zluda, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3")  # of the machine's own GPUs
    sound = launch_with(good=code_of())
    with emulated(linked_zluda) as device:
        assert device.info.name == "Emulated gfx1100 [ZLUDA]"
        assert "no AMD GPU has confirmed" in device.info.hip
        with pytest.raises(DeviceError, match="the code object is damaged"):
            device.run(launch_with("cut", good=code_of()[:1000]))
        with pytest.raises(DeviceError, match="is for gfx1201, not for gfx1100"):
            device.run(launch_with("other", good=code_of(target="gfx1201")))
        with pytest.raises(DeviceError, match=r"stopped the launch: a store.*global_store_b32"):
            device.run(launch_with("stray", good=code_of("at[2] = 1;")))
        endless = launch_with("endless", good=code_of(ENDLESS))
        with pytest.raises(UnjudgedError, match=r"still running after 0\.05 seconds.*probe\+0x"):
            device.run(endless, timeout=0.05)
        assert words_of(device.run(sound)) == [41, 42]


def test_an_unjudged_launch_has_a_fingerprint_that_earlier_launches_do_not_move(linked_zluda):
    def fingerprint(launch):
        with pytest.raises(UnjudgedError, match="cannot judge the launch") as raised:
            device.run(launch)
        return raised.value.fingerprint

    unknown = launch_with("unknown", good=code_of('asm("s_sendmsg 1");'))
    with emulated(linked_zluda) as device:
        first = fingerprint(unknown)
        device.run(launch_with(good=code_of()))
        assert fingerprint(unknown) == first


def test_a_call_that_the_emulator_lacks_leaves_the_launch_unjudged(linked_zluda):
    with (
        emulated(linked_zluda, DOUBLE_CALLS_MORE="1") as device,
        pytest.raises(UnjudgedError, match="has no hipMemPrefetchAsync"),
    ):
        device.run(launch_with(good=code_of()))


def test_a_second_gpu_needs_a_context_of_its_own(linked_zluda):
    launch = launch_with(target="gfx1201", good=code_of(target="gfx1201"))
    setup = replace(setup_of(linked_zluda), ordinal=1)
    environment = {**setup.environment, GPUS_VARIABLE: "gfx1036,gfx1201"}
    with closing(DriverDevice(replace(setup, environment=environment))) as device:
        assert words_of(device.run(launch)) == [41, 42]
    environment["DOUBLE_NO_CONTEXTS"] = "1"
    with (
        closing(DriverDevice(replace(setup, environment=environment))) as device,
        pytest.raises(DeviceError, match="GPU 0 was told to fill memory that only another"),
    ):
        device.run(launch)
