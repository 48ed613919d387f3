"""What HIP and ZLUDA do otherwise than NVIDIA's driver, against the test double of both."""

import os
import re
import struct
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup
from pytest_d4r.errors import OutOfMemoryError, UnprovenError
from pytest_d4r.model import (
    FORMATS,
    Allocation,
    Blob,
    ImageShape,
    Launch,
    Module,
    Pointer,
    Sampler,
    Surface,
    Texture,
    Window,
)
from pytest_d4r.zluda.discovery import Zluda
from pytest_d4r.zluda.switches import Switches
from tests.devices.driver_launches import device_on, launch_of, words_of
from tests.helpers import run_pytest
from tests.samples import HEAD

WRAP, CLAMP, MIRROR, BORDER = range(4)
TEXELS = np.array([[1, 2], [3, 4]], "f4")
SHAPE = ImageShape(width=2, height=2, channels=1, format=FORMATS[32])
HIP_6_2 = "60241134"


def launch_on_an_image(body, expected, **fields):
    """`at` points to one float, and `image` is a handle."""
    text = f"""{HEAD}.visible .entry k(.param .u64 p, .param .u64 i) {{
.reg .b64 at, image; .reg .f32 v<4>; .reg .b32 zero; mov.u32 zero, 0;
ld.param.u64 at, [p]; ld.param.u64 image, [i];
{body} ret; }}"""
    after = None if expected is None else Blob.of(np.array([expected], "f4"))
    output = Allocation(0, 0, Blob.of(bytes(4)), after)
    return Launch(
        Module(text, "k.ptx"),
        "k",
        grid=(1, 1, 1),
        block=(1, 1, 1),
        args=bytes(16),
        allocations=(output,),
        pointers=(Pointer(0, 0, 0),),
        **fields,
    )


def fetch(x, y, expected, **sampler):
    body = f"""mov.f32 v0, {x}; mov.f32 v1, {y};
tex.2d.v4.f32.f32 {{v0, v1, v2, v3}}, [image, {{v0, v1}}]; st.global.f32 [at], v0;"""
    texture = Texture((8,), SHAPE, Blob.of(TEXELS), Sampler(**sampler))
    return launch_on_an_image(body, expected, textures=(texture,))


def value_of(outputs):
    return struct.unpack("<f", outputs.allocations[0].tobytes())[0]


@pytest.fixture(scope="module")
def old_hip(zluda, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    variables = {"DOUBLE_HIP": HIP_6_2, "DOUBLE_NO_NORMALIZED_FORMATS": "1"}
    with device_on(zluda, XDG_CACHE_HOME=cache, **variables) as device:
        yield device


@pytest.mark.parametrize("build", [{}, {"DOUBLE_RELEASE": "v4", "DOUBLE_DEBUG": "1"}])
def test_a_launch_runs_on_the_second_gpu(zluda, build):
    with device_on(zluda, DOUBLE_GPUS="gfx1036/1,gfx1201/32", **build) as device:
        assert words_of(device.run(launch_of())) == [41, 42]
        assert device.gpu.ordinal == 1


def test_anisotropy_that_no_fetch_can_use_is_left_out(old_hip):
    assert value_of(old_hip.run(fetch(0.75, 0.75, None, anisotropy=16))) == 4


def test_a_texture_with_a_pitch_that_hip_refuses_is_copied(old_hip):
    rows = np.zeros((2, 8), "f4")
    rows[:, :2] = TEXELS
    launch = fetch(0.25, 0.75, None)
    texture = replace(launch.textures[0], data=Blob.of(b""), window=Window(1, pitch=32))
    allocations = (*launch.allocations, Allocation(1, 0x10000, Blob.of(rows)))
    assert value_of(old_hip.run(replace(launch, textures=(texture,), allocations=allocations))) == 3


@pytest.mark.parametrize(
    ("launch", "cause"),
    [
        (fetch(0.25, 1.25, 9, address=(BORDER, BORDER), border=(9, 9, 9, 9)), "no border colour"),
        (
            fetch(0.25, 0.25, None, address=(BORDER, BORDER), border=(9, 9, 9, 9)),
            "no border colour",
        ),
        (fetch(0.25, 1.25, 3, address=(WRAP, CLAMP)), "the address mode of the first"),
    ],
)
def test_a_difference_that_hip_may_cause_is_unproven(old_hip, launch, cause):
    with pytest.raises(UnprovenError, match=f"HIP .*{cause}, so .* no fault of ZLUDA"):
        old_hip.run(launch)


@pytest.mark.parametrize(
    "launch",
    [
        fetch(0.25, 0.75, 3, address=(BORDER, BORDER), border=(9, 9, 9, 9)),  # as expected
        fetch(0.25, 1.25, None, border=(9, 9, 9, 9)),  # no axis has a border
        fetch(0.25, 1.25, None, address_w=WRAP),  # there is no third axis
        fetch(0.25, 7.25, None, address=(WRAP, MIRROR), flags=0),  # both clamp
    ],
)
def test_a_sampler_setting_that_hip_lacks_is_no_fault_where_it_has_no_effect(old_hip, launch):
    assert value_of(old_hip.run(launch)) == 3


def test_hip_7_has_an_address_mode_for_each_axis(zluda):
    with device_on(zluda) as device:
        assert value_of(device.run(fetch(0.25, 1.25, None, address=(WRAP, CLAMP)))) == 3


def test_a_formatted_store_to_a_stand_in_is_unproven(old_hip):
    shape = ImageShape(width=1, height=1, channels=4, format=FORMATS[194])
    surfaces = (Surface((8,), shape, expected=Blob.of(bytes([128] * 4))),)
    body = "mov.f32 v0, 0.5; sust.p.2d.v4.b32.trap [image, {zero, zero}], {v0, v0, v0, v0};"
    with pytest.raises(UnprovenError, match=r"u8 stands in .*\(sust.p\).* Use d4r's build"):
        old_hip.run(launch_on_an_image(body, 0, surfaces=surfaces))
    body = "sust.b.2d.b32.trap [image, {zero, zero}], {zero};"
    assert not old_hip.run(launch_on_an_image(body, 0, surfaces=surfaces)).surfaces[8].any()


def test_arrays_that_the_fork_leaks_fail_no_launch(zluda):
    narrow = fetch(0.75, 0.75, None)
    wide = replace(narrow.textures[0], shape=replace(SHAPE, width=4, height=1))
    with device_on(zluda, DOUBLE_RELEASE="fork", DOUBLE_ARRAYS="2") as device:
        assert value_of(device.run(narrow)) == 4
        first = device.worker
        assert value_of(device.run(replace(narrow, textures=(wide,)))) == 4
        assert device.worker is not first


def test_a_launch_that_does_not_fit_a_new_worker_is_out_of_memory(zluda):
    with device_on(zluda, DOUBLE_ARRAYS="0") as device, pytest.raises(OutOfMemoryError):
        device.run(fetch(0.75, 0.75, None))


def test_the_hip_of_d4r_rocm_is_the_one_that_runs_or_none_does(capture, zluda, monkeypatch):
    name = "libamdhip64.so.6"
    hip = Path("rocm-6/lib", name).absolute()
    hip.parent.mkdir(parents=True)
    shared = ["cc", "-shared", "-fPIC", "-xc", "-"]
    subprocess.run(
        [*shared, f"-Wl,-soname,{name}", "-o", hip], input=b"void hipInit() {}", check=True
    )
    # A library that needs both is to the loader what a ZLUDA that is linked to HIP is.
    linked = ["-xnone", "-Wl,--no-as-needed", zluda, hip, "-o", "libnvcuda.so"]
    subprocess.run([*shared, *linked], input=b"", check=True)
    Path("rocm-7/lib").mkdir(parents=True)
    Path("rocm-7/lib/libamdhip64.so.7").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(hip.parent))
    monkeypatch.setenv("DOUBLE_HIP", HIP_6_2)
    words = "--d4r-capture=capture", "--d4r-zluda=./libnvcuda.so", "--d4r-kernel=blend*"
    run_pytest(*words, "--d4r-rocm=rocm-7").expect(4, f"it loaded {hip}, and not the HIP of")
    run_pytest(*words, "--d4r-rocm=rocm-6").expect(0, f"HIP: {hip} (version 6.2.41134)")


@pytest.mark.parametrize("kind", ["zluda", "cuda"])
def test_a_device_says_which_build_of_a_fatbin_it_took(zluda, host_driver, kind):
    """The double of NVIDIA's driver is an sm_89, and that of ZLUDA cannot parse the last build."""

    def build(sm, comment=""):
        text = launch_of(f"st.global.u32 [at+4], {sm}; {comment}").module.ptx
        return Module(re.sub(r"sm_\d+", f"sm_{sm}", text), "k.fatbin")

    builds = build(75), build(89), build(90, "// double: drop")
    launch = replace(launch_of(), module=replace(builds[-1], family=builds))
    setup = DriverSetup("cuda", (str(host_driver),), dict(os.environ))
    if kind == "zluda":
        setup = Zluda(zluda).driver_setup(Switches(), None, Path("cache"))
    with closing(DriverDevice(setup)) as device:
        assert words_of(device.run(launch)) == [41, 89]
        assert device.load(launch.module, launch.kernel).module == builds[1]
