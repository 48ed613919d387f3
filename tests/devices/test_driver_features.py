"""What a build of ZLUDA lacks or refuses, as its test double acts it."""

from dataclasses import replace

import pytest

from pytest_d4r.devices.driver.device import DroppedKernels
from pytest_d4r.devices.driver.features import MissingFeature
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import FORMATS, Blob, ImageShape, Sampler, Surface, Texture
from tests.devices.driver_launches import device_on, launch_of, words_of

TEXEL = ImageShape(1, 1, 1, FORMATS[32])
TEXTURE = Texture((8,), TEXEL, Blob.of(bytes(4)), Sampler())
SURFACE = Surface((16,), TEXEL)


@pytest.mark.parametrize(
    "build",
    [{"DOUBLE_RELEASE": "v4", "DOUBLE_DEBUG": "1"}, {"DOUBLE_RELEASE": "v5"}],
    ids=["v4-debug", "v5"],
)
def test_an_older_build_runs_untimed_and_names_the_release_with_textures(zluda, build):
    with device_on(zluda, **build) as device:
        with pytest.raises(MissingFeature, match=r"textures\. They came in ZLUDA v6 \(first in"):
            device.run(launch_of(textures=(TEXTURE,)))
        outputs = device.run(launch_of(shared_bytes=60 << 10))
        assert words_of(outputs) == [41, 42]
        assert outputs.kernel_seconds == 0
        with pytest.raises(DeviceError, match="error 700: CUDA_ERROR_ILLEGAL_ADDRESS"):
            device.run(launch_of("st.global.u32 [at+0x40000000], 1;"))


def test_upstream_is_timed_and_points_to_d4r_for_surfaces(zluda):
    with device_on(zluda, DOUBLE_RELEASE="v6") as device:
        assert device.has("textures")
        assert device.run(launch_of()).kernel_seconds > 0
        with pytest.raises(MissingFeature, match="need d4r's build"):
            device.run(launch_of(textures=(TEXTURE,), surfaces=(SURFACE,)))
        unparsed = launch_of("sust.b.1d.b32.trap [at, {r}], {r};", "// double: drop")
        with pytest.raises(DroppedKernels, match=r"\nThe module uses surfaces, .* d4r's build"):
            device.load(unparsed.module, "probe")


def test_a_crash_in_a_probe_is_not_taken_for_a_missing_call(zluda):
    with (
        device_on(zluda, DOUBLE_RELEASE="v5", DOUBLE_DEBUG="out of memory") as device,
        pytest.raises(DeviceError, match="crashed during a probe for timing: SIGABRT"),
    ):
        device.has("timing")


def test_a_refused_launch_keeps_the_worker_and_a_fault_does_not(zluda):
    with device_on(zluda) as device:
        worker = device.worker
        with pytest.raises(DeviceError, match="cuLaunchKernel failed with error 1: "):
            device.run(replace(launch_of(), block=(2048, 1, 1)))
        assert words_of(device.run(launch_of())) == [41, 42]
        assert device.worker is worker
        with pytest.raises(DeviceError, match="error 700"):
            device.run(launch_of("st.global.u32 [at+0x40000000], 1;"))
        assert not worker.is_alive
