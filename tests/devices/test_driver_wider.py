"""Variables, stored addresses and images of every kind, with results that NumPy works out."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from pytest_d4r.devices.driver import transfers
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import FORMATS, Blob, ImageShape, Module, Pointer, Sampler, Window
from pytest_d4r.model.builder import LaunchBuilder, address_of
from pytest_d4r.model.launch import ADDRESS_MODES
from tests import doubles
from tests.devices.driver_launches import device_on

FLOAT = FORMATS[32]
BY_TEXEL = Sampler(flags=0)


@pytest.fixture(scope="module", params=["host", pytest.param("nvidia", marks=pytest.mark.gpu)])
def device(request):
    library = request.getfixturevalue("host_driver") if request.param == "host" else doubles.NVIDIA
    with device_on(library, kind="cuda") as device:
        yield device


def built(builder, body, declarations="", block=(1, 1, 1)):
    """`a` and `b` are the arguments, and `x`, `y` and `z` the thread's place."""
    text = f""".version 7.0\n.target sm_75\n.address_size 64\n{declarations}
    .visible .entry k(.param .u64 first, .param .u64 second) {{
      .reg .b64 a, b, p; .reg .b32 x, y, z, r, s; .reg .f32 f<4>;
      ld.param.u64 a, [first]; ld.param.u64 b, [second];
      mov.u32 x, %tid.x; mov.u32 y, %tid.y; mov.u32 z, %tid.z;
      {body}
      ret;
    }}"""
    return builder.build(Module(text, "k.ptx"), "k", block=block, args_bytes=16)


def variables_launch(symbol="scale", size=4):
    builder = LaunchBuilder()
    builder.add_buffer(struct.pack("<I", 7).ljust(size, b"\0"), symbol=symbol)
    builder.add_buffer(struct.pack("<I", 100), symbol="total")
    builder.pass_pointer(0, builder.add_buffer(bytes(4)))
    return built(
        builder,
        """ld.const.u32 r, [scale]; ld.global.u32 s, [total]; st.global.u32 [a], r;
        add.u32 s, s, r; st.global.u32 [total], s;""",
        ".const .align 4 .u32 scale = 2;\n.global .align 4 .u32 total;",
    )


def test_variables_are_set_and_read_back(device):
    outputs = device.run(variables_launch())
    assert [int(outputs.allocations[n].view("u4")[0]) for n in range(3)] == [7, 107, 7]


@pytest.mark.parametrize(
    ("symbol", "size", "words"),
    [("absent", 4, "does not give the variable absent"), ("scale", 8, "4 bytes in the module")],
)
def test_a_variable_that_is_not_the_modules_is_refused(device, symbol, size, words):
    with pytest.raises(DeviceError, match=words):
        device.run(variables_launch(symbol, size))


def test_a_constant_does_not_reach_the_next_launch(device):
    builder = LaunchBuilder()
    builder.pass_pointer(0, builder.add_buffer(bytes(4)))
    text = "ld.const.u32 r, [scale]; st.global.u32 [a], r;", ".const .align 4 .u32 scale = 2;"
    plain = built(builder, *text)
    builder.add_buffer(struct.pack("<I", 7), symbol="scale")
    results = [
        device.run(each).allocations[0].view("u4")[0] for each in (built(builder, *text), plain)
    ]
    assert results == [7, 2]


def pointers_launch():
    """It follows the table's first pointer, and stores that pointer plus 4 as its second."""
    builder = LaunchBuilder()
    table = builder.add_buffer(bytes(16), may_gain_pointers=True)
    values = builder.add_buffer(np.array([10, 20, 30], "u4"))
    builder.store_pointer(table, 0, values, 4)
    builder.pass_pointer(0, table)
    return built(
        builder,
        """ld.global.u64 p, [a]; ld.global.u32 r, [p]; add.u32 r, r, 1; st.global.u32 [p], r;
        add.u64 p, p, 4; st.global.u64 [a+8], p;""",
    )


def test_pointers_in_memory_are_followed_and_come_back_as_captured(device):
    outputs = device.run(pointers_launch())
    assert outputs.allocations[1].view("u4").tolist() == [10, 21, 30]
    assert outputs.allocations[0].view("u8").tolist() == [address_of(1, 4), address_of(1, 8)]
    assert outputs.pointers == {0: (Pointer(0, 1, 4), Pointer(8, 1, 8))}


def sampled(device, shape, instruction, *, sampler=BY_TEXEL, pitch=None, how="argument"):
    """What a block of 4x3x2 threads reads, as (z, y, x), where the texels are 0, 1, 2, ..."""
    builder = LaunchBuilder()
    out = builder.add_buffer(bytes(96))
    builder.pass_pointer(0, out)
    texels = np.arange(shape.size // 4, dtype="f4")
    if pitch is not None:
        memory = builder.add_buffer(np.arange(-128, 512, dtype="f4"))
        texels = Window(memory, 512, pitch)
    reference = "image" if how == "reference" else ""
    texture = builder.add_texture(shape, texels, sampler, reference=reference)
    if how == "argument":
        builder.pass_image(8, texture)
    elif how == "stored":
        holder = builder.add_buffer(bytes(16))
        builder.store_image(holder, 8, texture)
        builder.pass_pointer(8, holder)
        instruction = f"ld.global.u64 b, [b+8]; {instruction}"
    instruction = instruction.replace("TEXEL", f"{{f0, f1, f2, f3}}, [{reference or 'b'}")
    body = f"""{instruction}; mad.lo.u32 r, z, 3, y; mad.lo.u32 r, r, 4, x;
        mad.wide.u32 a, r, 4, a; st.global.f32 [a], f0;"""
    launch = built(builder, body, ".global .texref image;" if reference else "", (4, 3, 2))
    return device.run(launch).allocations[out].view("f4").reshape(2, 3, 4)


Z, Y, X = np.indices((2, 3, 4))
SAMPLED = {
    "1d": ((4, 0, 0), "cvt.rn.f32.u32 f0, x; tex.1d.v4.f32.f32 TEXEL, {f0}]", X),
    "2d": ((4, 3, 0), "tex.2d.v4.f32.s32 TEXEL, {x, y}]", 4 * Y + X),
    "3d": ((4, 3, 2), "tex.3d.v4.f32.s32 TEXEL, {x, y, z, z}]", 12 * Z + 4 * Y + X),
    "a1d": ((4, 0, 2), "tex.a1d.v4.f32.s32 TEXEL, {z, x}]", 4 * Z + X),
    "a2d": ((4, 3, 2), "tex.a2d.v4.f32.s32 TEXEL, {z, x, y, y}]", 12 * Z + 4 * Y + X),
}


def shape_of(geometry):
    return ImageShape.of_array(SAMPLED[geometry][0], 1, FLOAT, is_layered=geometry[0] == "a")


@pytest.mark.parametrize("geometry", SAMPLED)
def test_a_texture_of_each_geometry_is_read(device, geometry):
    _, instruction, expected = SAMPLED[geometry]
    assert (sampled(device, shape_of(geometry), instruction) == expected).all()


@pytest.mark.parametrize("how", ["stored", "reference"])
def test_a_texture_that_no_argument_holds_is_read(device, how):
    _, instruction, expected = SAMPLED["2d"]
    assert (sampled(device, shape_of("2d"), instruction, how=how) == expected).all()


@pytest.mark.parametrize("layers", [1, 2])
def test_a_cube_maps_faces_are_in_cudas_order(device, layers):
    # Thread (x, y, z) looks along axis y, backwards if x is odd, in layer z.
    aim = """.reg .pred q; and.b32 r, x, 1; setp.eq.u32 q, r, 0; selp.f32 f3, 1.0, -1.0, q;
        setp.eq.u32 q, y, 0; selp.f32 f0, f3, 0.0, q; setp.eq.u32 q, y, 1; selp.f32 f1, f3, 0.0, q;
        setp.eq.u32 q, y, 2; selp.f32 f2, f3, 0.0, q;"""
    shape = ImageShape.of_array((1, 1, 6 * layers), 1, FLOAT, is_cube=True, is_layered=layers > 1)
    place = "{z, f0, f1, f2}" if layers > 1 else "{f0, f1, f2, f2}"
    instruction = f"{aim} tex.{shape.geometry}.v4.f32.f32 TEXEL, {place}]"
    expected = 2 * Y + X % 2 + 6 * Z * (layers - 1)
    assert (sampled(device, shape, instruction, sampler=Sampler()) == expected).all()


@pytest.mark.parametrize("how", ["argument", "reference"])
@pytest.mark.parametrize(
    ("geometry", "pitch", "expected"), [("1d", 0, X), ("2d", 512, 128 * Y + X)]
)
def test_a_texture_lies_over_memory(device, geometry, pitch, expected, how):
    instruction = SAMPLED["2d"][1] if pitch else "tex.1d.v4.f32.s32 TEXEL, {x}]"
    found = sampled(device, shape_of(geometry), instruction, pitch=pitch, how=how)
    assert (found == expected).all()


@pytest.mark.parametrize("how", ["argument", "reference"])
def test_the_third_axis_has_its_own_mode_and_the_border_its_colour(device, how):
    sampler = replace(BY_TEXEL, address_w=ADDRESS_MODES["border"], border=(0.5, 0.0, 0.0, 0.0))
    instruction = """add.u32 r, x, 1; cvt.rn.f32.u32 f0, r; cvt.rn.f32.u32 f1, y;
        add.u32 s, z, 1; cvt.rn.f32.u32 f2, s; tex.3d.v4.f32.f32 TEXEL, {f0, f1, f2, f2}]"""
    expected = np.where(Z == 0, 12 + 4 * Y + np.minimum(X + 1, 3), 0.5)
    found = sampled(device, shape_of("3d"), instruction, sampler=sampler, how=how)
    assert (found == expected).all()


@pytest.mark.parametrize(
    ("geometry", "place", "reference"),
    [
        ("1d", "{r}", ""),
        ("3d", "{r, y, z, z}", ""),
        ("a1d", "{z, r}", ""),
        ("a2d", "{z, r, y, y}", ""),
        ("2d", "{r, y}", "image"),
    ],
)
def test_a_surface_of_each_geometry_keeps_what_is_not_written(device, geometry, place, reference):
    shape = shape_of(geometry)
    before = np.arange(shape.size // 4, dtype="u4")
    builder = LaunchBuilder()
    surface = builder.add_surface(shape, before, reference=reference)
    if not reference:
        builder.pass_image(8, surface)
    texel = f"[{reference or 'b'}, {place}]"
    body = f"""shl.b32 r, x, 2; suld.b.{geometry}.b32.trap {{s}}, {texel};
        add.u32 s, s, 100; sust.b.{geometry}.b32.trap {texel}, {{s}};"""
    declarations = ".global .surfref image;" if reference else ""
    launch = built(builder, body, declarations, (3, shape.slice_height, shape.slices))
    (after,) = device.run(launch).surfaces.values()
    assert after.view("u4").tolist() == [n + 100 if n % 4 < 3 else n for n in range(before.size)]


@pytest.mark.parametrize(
    ("fitting_rows", "pieces"),
    [(7, [(0, 6), (6, 3)]), (2, [(0, 2), (2, 1), (3, 2), (5, 1), (6, 2), (8, 1)])],
)
def test_a_large_volume_is_copied_in_boxes(fitting_rows, pieces):
    shape = ImageShape.of_array((4, 3, 3), 1, FLOAT)
    assert list(transfers.row_pieces(shape, room=16 * fitting_rows)) == pieces


def test_a_zluda_that_lacks_a_call_refuses_the_launch(zluda):
    with device_on(zluda, DOUBLE_RELEASE="v4") as device:
        with pytest.raises(DeviceError, match=r"variable scale: .*NOT_SUPPORTED"):
            device.run(variables_launch())
        launch = pointers_launch()
        table = replace(launch.allocations[0], expected=Blob.of(bytes(16)))
        outputs = device.run(replace(launch, allocations=(table, launch.allocations[1])))
        assert outputs.allocations[0].view("u8")[1] == address_of(1, 8)
