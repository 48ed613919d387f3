"""Images that are not plain 2D arrays. Each texel holds its own number, unless a test says else."""

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import FORMATS, ImageShape, Module, Sampler
from pytest_d4r.model.builder import LaunchBuilder
from pytest_d4r.model.launch import Window
from tests.samples import HEAD

F32 = FORMATS[32]
POINT = Sampler(flags=0)
SHAPES = {
    "1d": ImageShape(4, 1, 1, F32, "1d"),
    "2d": ImageShape(4, 3, 1, F32),
    "3d": ImageShape(4, 6, 1, F32, "3d", 2),
    "a1d": ImageShape(4, 2, 1, F32, "a1d", 2),
    "a2d": ImageShape(4, 6, 1, F32, "a2d", 2),
    "cube": ImageShape(2, 12, 1, F32, "cube", 6),
    "acube": ImageShape(2, 24, 1, F32, "acube", 12),
}


def numbered(shape):
    return np.arange(shape.size // 4, dtype=np.float32)


def result_of(builder, statement, image=None):
    text = f"""{HEAD} .global .texref named; .global .surfref canvas;
    .entry k(.param .u64 out, .param .u64 image) {{
      .reg .b32 a, b, c, d; .reg .b64 at, h;
      ld.param.u64 h, [image]; {statement.replace("ALL", "{a, b, c, d}")}
      ld.param.u64 at, [out]; st.global.b32 [at], a;
    }}"""
    out = builder.add_buffer(bytes(4))
    builder.pass_pointer(0, out)
    if image is not None:
        builder.pass_image(8, image)
    outputs = CpuDevice().run(builder.build(Module(text, "k.ptx"), "k", args_bytes=16))
    return outputs.allocations[out].view(np.float32)[0]


def sampled(geometry, place, sampler=POINT, *, shape=None, texels=None):
    shape = shape or SHAPES[geometry]
    builder = LaunchBuilder()
    image = builder.add_texture(shape, numbered(shape) if texels is None else texels, sampler)
    return result_of(builder, f"tex.{geometry}.v4.f32.f32 ALL, [h, {{{place}}}];", image)


@pytest.mark.parametrize(
    ("geometry", "place", "number"),
    [
        ("1d", "2.5", 2),
        ("3d", "1.5, 2.5, 1.5, 0.0", 21),
        ("a1d", "1, 2.5", 6),
        ("a2d", "1, 3.5, 1.5, 0.0", 19),
        ("a2d", "7, 3.5, 1.5, 0.0", 19),
        # The faces are +x, -x, +y, -y, +z and -z, as the CUDA Programming Guide turns them.
        ("cube", "2.0, 1.0, -1.0, 0.0", 1),
        ("cube", "-2.0, -1.0, -1.0, 0.0", 6),
        ("cube", "1.0, 2.0, 1.0, 0.0", 11),
        ("cube", "1.0, -2.0, 1.0, 0.0", 13),
        ("cube", "-1.0, 1.0, 2.0, 0.0", 16),
        ("acube", "1, -1.0, -1.0, -2.0", 47),
    ],
)
def test_a_point_is_found_in_each_geometry(geometry, place, number):
    assert sampled(geometry, place) == number


def test_a_1d_instruction_reads_the_first_row_of_a_2d_array():
    assert sampled("1d", "2.5", shape=SHAPES["2d"]) == 2


def test_a_volumes_weights_are_an_h100s():
    shape = ImageShape(2, 4, 1, F32, "3d", 2)
    place = ", ".join(str(0.5 + fraction / 256) for fraction in (73, 77, 45, 0))
    linear = Sampler(filter=1, flags=0)
    weights = [
        256 * sampled("3d", place, linear, shape=shape, texels=impulse)
        for impulse in np.eye(8, dtype=np.float32)
    ]
    assert weights == [106, 42, 45, 18, 22, 9, 10, 4]


def test_outside_a_texture_is_its_border_colour():
    sampler = Sampler((3, 3), flags=0, border=(7.5, 0, 0, 0))
    assert sampled("2d", "-1.0, 1.0", sampler) == 7.5


@pytest.mark.parametrize(
    ("geometry", "place", "number"),
    [("1d", "8", 2), ("3d", "4, 2, 1, 0", 21), ("a1d", "1, 8", 6), ("a2d", "1, 12, 1, 0", 19)],
)
def test_a_surface_is_addressed_in_each_geometry(geometry, place, number):
    builder = LaunchBuilder()
    image = builder.add_surface(SHAPES[geometry], numbered(SHAPES[geometry]))
    statements = f"""suld.b.{geometry}.b32.trap {{a}}, [h, {{{place}}}]; add.f32 a, a, 0.5;
        sust.b.{geometry}.b32.trap [h, {{{place}}}], {{a}};
        suld.b.{geometry}.b32.trap {{a}}, [h, {{{place}}}];"""
    assert result_of(builder, statements, image) == number + 0.5


def through_a_window(geometry, window, statement):
    builder = LaunchBuilder()
    builder.add_buffer(np.arange(32, dtype=np.float32))
    return result_of(builder, statement, builder.add_texture(SHAPES[geometry], window, POINT))


def test_a_texture_can_be_a_window_on_an_allocation():
    fetch = "tex.1d.v4.f32.s32 ALL, [h, {%d}];"
    assert through_a_window("1d", Window(0, 40), fetch % 3) == 13
    assert through_a_window("1d", Window(0, 40), fetch % 4) == 0
    pitched = "tex.2d.v4.f32.f32 ALL, [h, {1.5, 2.5}];"
    assert through_a_window("2d", Window(0, 8, pitch=32), pitched) == 19
    with pytest.raises(DeviceError, match="ends past allocation 0"):
        through_a_window("2d", Window(0, 8, pitch=64), pitched)


@pytest.mark.parametrize(
    "statements",
    [
        "tex.2d.v4.f32.f32 ALL, [named, {1.5, 1.5}];",
        "mov.u64 h, named; tex.2d.v4.f32.f32 ALL, [h, {1.5, 1.5}];",
        "suld.b.2d.b32.trap {a}, [canvas, {4, 1}];",
    ],
)
def test_a_reference_stands_for_its_image_and_must_be_bound(statements):
    with pytest.raises(DeviceError, match=r"binds no image to (named|canvas)"):
        result_of(LaunchBuilder(), statements)
    builder = LaunchBuilder()
    shape = SHAPES["2d"]
    builder.add_texture(shape, numbered(shape), POINT, reference="named")
    builder.add_surface(shape, numbered(shape), reference="canvas")
    assert result_of(builder, statements) == 5


def test_what_is_not_modelled_is_refused():
    with pytest.raises(DeviceError, match="is for a 2d image, and has 4x3x2x1 f32 3d"):
        sampled("2d", "0.0, 0.0", shape=SHAPES["3d"])
    with pytest.raises(DeviceError, match="edges of a seamless cube map"):
        sampled("cube", "1.0, 0.0, 0.0, 0.0", Sampler(filter=1, flags=0x42))
