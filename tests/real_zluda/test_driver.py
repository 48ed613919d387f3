"""What the test double of ZLUDA assumes, asked of a real upstream build."""

import pytest

from pytest_d4r.devices.emulator.hip.environment import EmulatedGpu, emulated_environment
from tests.devices.driver_launches import device_on, launch_of, words_of

pytestmark = pytest.mark.zluda


@pytest.mark.parametrize("wrapper", ["", "env"], ids=["plain", "wrapped"])
def test_upstream_answers_each_probe(real_zluda, tmp_path, wrapper):
    variables = emulated_environment({}, [EmulatedGpu("gfx1100")], [real_zluda], tmp_path)
    variables["XDG_CACHE_HOME"] = str(tmp_path)
    with device_on(real_zluda, wrapper, **variables) as device:
        assert device.gpu.architecture.startswith("gfx")
        folder = tmp_path / "zluda" / "ComputeCache"
        assert list(folder.iterdir()) == []  # the database comes with the first module
        outputs = device.run(launch_of(shared_bytes=1024))
        assert words_of(outputs) == [41, 42]
        assert outputs.kernel_seconds > 0
        assert (folder / "zluda2.db").is_file()
        assert device.has("function attributes")
        assert not device.has("surfaces")


def test_a_launch_runs_on_the_second_gpu(real_zluda, tmp_path):
    """HIP's first GPU would fault as it zeroed that one's memory for a primary context."""
    gpus = [EmulatedGpu("gfx1100"), EmulatedGpu("gfx1201")]
    variables = emulated_environment({}, gpus, [real_zluda], tmp_path)
    with device_on(real_zluda, D4R_GPU_ARCH="gfx1201", **variables) as device:
        assert device.gpu.ordinal == 1
        assert words_of(device.run(launch_of())) == [41, 42]
