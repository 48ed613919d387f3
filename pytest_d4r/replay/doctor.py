"""What this machine has, whether it works, and how to get what it lacks."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from pytest_d4r.build.jit import choose_compiler
from pytest_d4r.build.texture.toolchain import LLVM_TOOLS, find_tool
from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.errors import D4rError
from pytest_d4r.launch import FORMATS, Blob, ImageShape, Launch, Module, Sampler, Surface, Texture
from pytest_d4r.replay.devices import OpenDevice, open_device
from pytest_d4r.settings import Settings
from pytest_d4r.zluda import discovery
from pytest_d4r.zluda.install import installs
from pytest_d4r.zluda.switches import switch_sets

_DOUBLING = """.version 7.0
.target sm_75
.address_size 64
.visible .entry doubled(.param .u64 source, .param .u64 target)
{
  .reg .b64 in, out; .reg .b32 x, y, at; .reg .f32 v<4>;
  ld.param.u64 in, [source]; ld.param.u64 out, [target];
  mov.u32 x, %tid.x; mov.u32 y, %tid.y; shl.b32 at, x, 2;
  tex.2d.v4.f32.s32 {v0, v1, v2, v3}, [in, {x, y}];
  add.rn.f32 v0, v0, v0; mov.b32 x, v0;
  sust.b.2d.b32.zero [out, {at, y}], {x};
  ret;
}
"""


@dataclass(frozen=True)
class Check:
    subject: str
    state: str  # ok, missing or broken
    detail: str
    fix: str = ""


def examine(settings: Settings) -> Iterator[Check]:
    yield from _devices("cpu", replace(settings, device="cpu"), "")
    yield from _devices(
        "cuda", replace(settings, device="cuda"), "Install NVIDIA's driver, if there is such a GPU."
    )
    yield from _zluda(settings)
    folder = discovery.rocm_libraries(settings.rocm)
    if found := sorted(path.name for path in folder.glob("*amdhip64*")):
        yield Check("ROCm", "ok", f"{found[-1]} in {folder}")
    else:
        fix = "ZLUDA needs ROCm or the HIP SDK. Install it, or name it with --rocm."
        yield Check("ROCm", "missing", f"no amdhip64 library in {folder}", fix)
    for name, fix in (
        ("nvcc", "Install the CUDA toolkit."),
        ("nvrtc", "pip install 'pytest-d4r[nvrtc]'"),
    ):
        try:
            yield Check(name, "ok", choose_compiler(name).version)
        except D4rError as error:
            yield Check(
                name,
                "missing",
                str(error).split(". ")[0],
                f"Only .cu recipes need a compiler. {fix}",
            )
    try:
        yield Check("LLVM", "ok", ", ".join(str(find_tool(None, name)) for name in LLVM_TOOLS))
    except D4rError as error:
        yield Check(
            "LLVM",
            "missing",
            str(error).split(". ")[0],
            "Only texture builds need it. Pass --hip-root to them.",
        )


def _zluda(settings: Settings) -> Iterator[Check]:
    try:
        found = discovery.find(settings.zluda)
    except D4rError as error:
        yield Check("zluda", "broken", str(error))
        return
    places = [str(found[0].library)] if found else []
    if not settings.zluda:
        places += [
            *filter(None, [os.environ.get("ZLUDA")]),
            *(str(each.folder) for each in installs()),
        ]
    for place in dict.fromkeys(places):
        yield from _devices(f"zluda {place}", replace(settings, device="zluda", zluda=place), "")
    if not places:
        yield Check(
            "zluda",
            "missing",
            "no build was found",
            "Run `d4r zluda install`, or name one with --zluda.",
        )


def _devices(subject: str, settings: Settings, if_missing: str) -> Iterator[Check]:
    switches, ordinal, count = switch_sets(settings.switches, settings.root)[0], 0, 1
    while ordinal < count:
        name = settings.device if settings.device == "cpu" else f"{settings.device}:{ordinal}"
        label, state = (
            subject.replace(settings.device, name, 1),
            "missing" if if_missing and not ordinal else "broken",
        )
        try:
            with closing(open_device(replace(settings, device=name), switches)) as device:
                state, info = "broken", device.info
                count = device.backend.gpu_count if isinstance(device.backend, DriverDevice) else 1
                is_right = _doubles(device)
            detail = ", ".join(filter(None, (info.name, info.architecture, info.driver)))
            if is_right:
                yield Check(label, "ok", f"{detail}: a kernel with a texture and a surface ran")
            else:
                yield Check(
                    label,
                    state,
                    f"{detail}: the test kernel gave wrong values",
                    "Try another build or driver.",
                )
        except D4rError as error:
            lacks_surfaces = "cuSurfObjectCreate" in str(error)
            fix = (
                "Surfaces need d4r's build of ZLUDA."
                if lacks_surfaces
                else if_missing * (state == "missing")
            )
            yield Check(label, state, str(error), fix)
        ordinal += 1


def _doubles(device: OpenDevice) -> bool:
    shape, values = ImageShape(8, 4, 1, FORMATS[32]), np.arange(1, 33, dtype=np.float32)
    launch = Launch(
        Module(_DOUBLING, "the test kernel"),
        "doubled",
        (1, 1, 1),
        (8, 4, 1),
        args=bytes(16),
        textures=(Texture((0,), shape, Blob.of(values), Sampler(flags=0)),),
        surfaces=(Surface((8,), shape),),
    )
    return device.run(launch).surfaces[8].tobytes() == (2 * values).tobytes()
