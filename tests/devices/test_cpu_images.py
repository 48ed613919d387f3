"""Two habits of DLSS. The expected values are an H100's."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import FORMATS, Blob, ImageShape, Surface
from tests.devices.kernels import launch_of

INTEGERS = np.array([[0, 1, 3, 4, -1, 2, 2, 1], [0, 2, 3, 0, 1, 4, -1, 1]], np.int32)
FLOATS = np.array([[0, 0.9, 1.2, 2.5, 3.7, 4.5, -0.3, 9], [0.1] * 8], np.float32)
SURFACE = "ld.param.u64 w0, [surface];"


def first_channel(statements, coordinates):
    """Of an image of 4 by 4 texels, whose f32 channels count up from 1."""
    body = f"""ld.global.v2.b32 {{r1, r2}}, [at]; mov.b32 r4, 77;
        {statements} st.global.b32 [at], r4;"""
    launch = launch_of(body, coordinates.T.copy(), block=8, stride=8)
    text = launch.module.ptx.replace(".u64 data)", ".u64 data, .param .u64 surface)")
    texels = Blob.of(np.arange(1, 65, dtype=np.float32))
    launch = replace(
        launch,
        module=replace(launch.module, ptx=text),
        args=bytes(16),
        surfaces=(Surface((8,), ImageShape(4, 4, 4, FORMATS[32]), before=texels),),
    )
    return CpuDevice().run(launch).allocations[0].view(np.float32)[::2].tolist()


READS = [
    ("tex.2d.v4.f32.s32 {r4, r5, r6, r7}, [w0, {r1, r2}];", INTEGERS, [1, 37, 61, 0, 0, 0, 0, 21]),
    (
        "tex.level.2d.v4.f32.s32 {r4, r5, r6, r7}, [w0, {r1, r2}], 0;",
        INTEGERS,
        [1, 37, 61, 13, 17, 57, 9, 21],
    ),
    ("tex.2d.v4.f32.f32 {r4, r5, r6, r7}, [w0, {r1, r2}];", FLOATS, [1, 1, 5, 9, 13, 13, 1, 13]),
    ("tld4.r.2d.v4.f32.f32 {r4, r5, r6, r7}, [w0, {r1, r2}];", FLOATS, [0, 1, 1, 9, 13, 0, 0, 0]),
    ("txq.width.b32 r4, [w0]; cvt.rn.f32.u32 r4, r4;", INTEGERS, [4] * 8),
]


@pytest.mark.parametrize(("read", "coordinates", "expected"), READS)
def test_a_texture_instruction_reads_through_a_surfaces_handle(read, coordinates, expected):
    assert first_channel(SURFACE + read, coordinates) == expected


@pytest.mark.parametrize(("read", "coordinates", "expected"), READS)
def test_handle_zero_reads_as_zeros(read, coordinates, expected):
    only_odd = f"{SURFACE} and.b32 r3, r0, 1; cvt.u64.u32 w1, r3; mul.lo.u64 w0, w0, w1;"
    found = first_channel(only_odd + read, coordinates)
    assert found[::2] == [0] * 4
    assert found[1::2] == expected[1::2]


def test_any_other_unknown_handle_is_a_fault():
    with pytest.raises(DeviceError, match="0x5 is not the handle of a texture"):
        first_channel("mov.u64 w0, 5;" + READS[0][0], INTEGERS)
