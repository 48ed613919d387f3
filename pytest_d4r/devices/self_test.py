"""Two small launches whose right results are plain to see: each doubles the numbers 1 to 32."""

import numpy as np

from pytest_d4r.devices.protocol import Device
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
)

_HEAD = ".version 7.0\n.target sm_75\n.address_size 64\n"
PLAIN = Module(
    _HEAD
    + """.visible .entry doubled(.param .u64 values)
{
  .reg .b64 start; .reg .b64 at; .reg .b32 x; .reg .f32 v;
  ld.param.u64 start, [values];
  mov.u32 x, %tid.x; mul.wide.u32 at, x, 4; add.u64 at, start, at;
  ld.global.f32 v, [at];
  add.rn.f32 v, v, v;
  st.global.f32 [at], v;
  ret;
}
""",
    "the test kernel",
)
WITH_IMAGES = Module(
    _HEAD
    + """.visible .entry doubled(.param .u64 source, .param .u64 target)
{
  .reg .b64 in, out; .reg .b32 x, y, at; .reg .f32 v<4>;
  ld.param.u64 in, [source]; ld.param.u64 out, [target];
  mov.u32 x, %tid.x; mov.u32 y, %tid.y; shl.b32 at, x, 2;
  tex.2d.v4.f32.s32 {v0, v1, v2, v3}, [in, {x, y}];
  add.rn.f32 v0, v0, v0; mov.b32 x, v0;
  sust.b.2d.b32.zero [out, {at, y}], {x};
  ret;
}
""",
    "the test kernel with a texture and a surface",
)
KERNEL = "doubled"
_VALUES = np.arange(1, 33, dtype=np.float32)
_DOUBLED = (2 * _VALUES).tobytes()
_FLOAT_TEXELS = FORMATS[32]  # CU_AD_FORMAT_FLOAT


def doubles_in_memory(device: Device, timeout: float) -> bool:
    launch = Launch(
        PLAIN,
        KERNEL,
        grid=(1, 1, 1),
        block=(32, 1, 1),
        args=bytes(8),
        allocations=(Allocation(index=0, base=0x10000, before=Blob.of(_VALUES)),),
        pointers=(Pointer(offset=0, allocation=0, delta=0),),
    )
    return device.run(launch, timeout=timeout).allocations[0].tobytes() == _DOUBLED


def doubles_in_images(device: Device, timeout: float) -> bool:
    shape = ImageShape(width=8, height=4, channels=1, format=_FLOAT_TEXELS)
    launch = Launch(
        WITH_IMAGES,
        KERNEL,
        grid=(1, 1, 1),
        block=(8, 4, 1),
        args=bytes(16),
        textures=(
            Texture(offsets=(0,), shape=shape, data=Blob.of(_VALUES), sampler=Sampler(flags=0)),
        ),
        surfaces=(Surface(offsets=(8,), shape=shape),),
    )
    return device.run(launch, timeout=timeout).surfaces[8].tobytes() == _DOUBLED
