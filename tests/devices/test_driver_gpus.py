"""Which GPU a worker takes, against the test double of ZLUDA."""

from pathlib import Path

import pytest

from pytest_d4r.devices.driver.api import LibraryMissing
from pytest_d4r.devices.driver.gpu import GpuFacts, choose_gpu
from pytest_d4r.errors import DeviceError
from tests.devices.driver_launches import device_on

INTEGRATED = GpuFacts(0, "Radeon Graphics", "gfx1036", 1)
FIRST = GpuFacts(1, "RX 9070 XT", "gfx1201", 32)
OLDER = GpuFacts(2, "RX 7700 XT", "gfx1101", 27)
SECOND = GpuFacts(3, "RX 9070 XT", "gfx1201", 32)


def choose(gpus=(INTEGRATED, FIRST, OLDER, SECOND), **given):
    defaults = {"is_zluda": True, "ordinal": None, "worker": None, "wanted": ""}
    return choose_gpu(gpus, **(defaults | given))


def test_workers_take_turns_on_the_largest_gpus_alone():
    assert choose().gpu == FIRST
    assert [choose(worker=n).gpu for n in range(3)] == [FIRST, SECOND, FIRST]


def test_a_named_gpu_is_taken_by_every_worker():
    choice = choose(ordinal=0, worker=1, wanted="gfx1101")
    assert choice.gpu == INTEGRATED
    assert choice.alike == (INTEGRATED,)
    with pytest.raises(DeviceError, match="there is no GPU 4: the driver sees 4"):
        choose(ordinal=4)


def test_d4r_gpu_arch_chooses_or_is_refused():
    assert choose(wanted="gfx1101", worker=1).gpu == OLDER
    assert choose(wanted="native").gpu == FIRST
    with pytest.raises(DeviceError, match="D4R_GPU_ARCH is gfx1100, but zluda:0 is gfx1036"):
        choose(wanted="gfx1100")


def test_nvidias_first_gpu_is_taken_whatever_d4r_gpu_arch_says():
    gpus = [GpuFacts(0, "H100", "sm_90", 114), GpuFacts(1, "RTX 4090", "sm_89", 128)]
    assert choose(gpus, is_zluda=False, worker=1, wanted="gfx1201").gpu == gpus[0]


@pytest.mark.parametrize(
    ("variables", "name", "architecture"),
    [
        ({"DOUBLE_GPUS": "gfx1036/1,gfx90a:xnack-/104"}, "test double 1 [ZLUDA]", "gfx90a"),
        ({"DOUBLE_NO_HIP": "1"}, "test double 0 [ZLUDA]", "test-double-0"),
        ({"DOUBLE_NO_HIP": "1", "D4R_GPU_ARCH": "gfx1100"}, "test double 0 [ZLUDA]", "gfx1100"),
    ],
)
def test_the_architecture_is_that_of_the_chosen_gpu(zluda, variables, name, architecture):
    with device_on(zluda, **variables) as gpu:
        assert gpu.info.name == name
        assert gpu.info.architecture == architecture
        assert gpu.gpu_count == 1


def test_a_driver_that_is_not_installed_is_told_from_a_damaged_one():
    with device_on("libabsent.so.1", kind="cuda") as device, pytest.raises(LibraryMissing):
        _ = device.info
    Path("libdamaged.so").write_text("not a library")
    with device_on("./libdamaged.so") as device, pytest.raises(DeviceError, match="is damaged"):
        _ = device.info
