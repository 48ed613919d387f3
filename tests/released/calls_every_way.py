"""A user's tests, written against what release 0.2.0 documented of fixtures and of calls."""

import numpy as np

from pytest_d4r.kernels import Call, Kernel, KernelFactory, Struct, Surface, Texture, Tolerance

GAIN = np.float32(1.1)
FETCH = """
.version 8.0
.target sm_89
.address_size 64
.global .f32 bias;
.global .u32 calls;
.visible .entry fetch(.param .align 8 .b8 pair[16]) {
  .reg .b64 image, out; .reg .f32 r, g, b, a;
  ld.param.u64 image, [pair]; ld.param.u64 out, [pair+8];
  tex.2d.v4.f32.f32 {r, g, b, a}, [image, {0f3FC00000, 0f3F000000}];
  ld.global.f32 g, [bias]; add.rn.f32 r, r, g; st.global.f32 [out], r;
  red.global.add.u32 [calls], 1;
  ret;
}
"""


def test_launch(d4r_launch):
    x, y = d4r_launch.allocations
    assert (x.index, x.name, x.size, x.before.array.size) == (0, "x", 128, 128)
    pointers = [(each.offset, each.allocation, each.delta) for each in d4r_launch.pointers]
    assert pointers == [(0, x.index, 0), (8, y.index, 0)]


def test_call(d4r_kernel):
    scale = d4r_kernel("scale.ptx", "scale", tolerance=Tolerance(abs=0, rel=0, ulp=1, any_nan=True))
    x = np.arange(32, dtype="f4")
    y, picture = np.zeros(32, "f4"), np.zeros((1, 32), "f4")
    call = scale[1, 32, 0, 0](x, y, Surface(picture), 1.1)
    assert (y == x * GAIN).all()
    assert (picture[0] == y).all()
    assert (type(d4r_kernel), type(scale), type(call)) == (KernelFactory, Kernel, Call)
    assert scale.name == "scale"
    assert ".entry scale" in scale.ptx
    assert call.kernel_seconds > 0
    assert not call.notes
    call.save("saved")
    call.save("saved", replace=True)


def test_structs_textures_and_variables(d4r_kernel):
    fetch = d4r_kernel(FETCH, "fetch", symbols={"bias": np.float32(10)}, scratch=["calls"])
    texels = np.array([[1, 2, 3, 4]], "f4")
    image = Texture(
        texels, address="clamp", filter="point", normalized=False, read_as_integer=False
    )
    out = np.zeros(1, "f4")
    fetch[(1, 1, 1), 1](Struct(image, out, align=8))
    assert out == 12
