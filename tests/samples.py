"""Small captures, written file by file from the format's description, with NumPy's answers."""

import struct
from pathlib import Path

import numpy as np

from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from pytest_d4r.sources.capture.store import PACK_NAME, PackStore
from tests.helpers import DENOISER

HEAD = ".version 8.4\n.target sm_89\n.address_size 64\n"
KERNEL = """
.visible .entry NAME(.param .align 8 .b8 p[40])
{
  .reg .b32 x, y, i, bits; .reg .f32 u, v, gain, value, t<4>;
  .reg .b64 at, texture, surface, small; .reg .pred first;
  mov.u32 x, %tid.x;
  mov.u32 y, %ctaid.x;
  mad.lo.u32 i, y, 8, x;
  ld.param.u64 at, [p]; ld.param.u64 texture, [p+8]; ld.param.u64 surface, [p+16];
  ld.param.u64 small, [p+24]; ld.param.f32 gain, [p+32];
  cvt.rn.f32.u32 u, x; fma.rn.f32 u, u, 0f3E000000, 0f3F880000;
  cvt.rn.f32.u32 v, y; fma.rn.f32 v, v, 0f3E800000, 0f3E000000;
  tex.2d.v4.f32.f32 {t0, t1, t2, t3}, [texture, {u, v}];
  mad.wide.u32 at, i, 4, at;
  ld.global.f32 value, [at];
  mul.rn.f32 value, value, gain;
  add.rn.f32 value, value, t0;
  st.global.f32 [at], value;
  mov.b32 bits, value; shl.b32 x, x, 2;
  sust.b.2d.b32.zero [surface, {x, y}], {bits};
  setp.eq.u32 first, i, 0;
  @first st.global.u32 [small+4], 7;
  ret;
}
"""
KERNELS = ("blend_kernel", "mix_kernel", "mix_kernel_diamond_wallaby")
MODULE = HEAD + "".join(KERNEL.replace("NAME", name) for name in KERNELS)
LAUNCHES = {998: KERNELS[0], 999: KERNELS[1], 1000: KERNELS[2], 1001: KERNELS[0]}
_ARENA, _SMALL, _HANDLE = 0x7F0000000000, 0x7F0000100000, 5


def line_of(text, module=MODULE):
    return module[: module.index(text)].count("\n") + 1


def _put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        data.encode()
        if isinstance(data, str)
        else data
        if isinstance(data, bytes)
        else data.tobytes()
    )


def write_bridge(root, launches=LAUNCHES):
    """The texture is read one width to the right, so only a wrapping sampler gives its texels."""
    root, log = Path(root), []
    _put(root / "modules" / "sample.ptx", MODULE)
    _put(root / "d4r.toml", 'version = 1\n[kernels."*"]\ntype = "f32"\n')
    for sequence, kernel in launches.items():
        chance = np.random.default_rng(sequence)
        arena, texels, gain = (
            chance.random(256, np.float32),
            chance.random(32, np.float32),
            np.float32(1.1),
        )
        after = arena.copy()
        after[64:96] = arena[64:96] * gain + texels
        folder, dump = (
            root / "replay" / f"replay-{sequence:06}-{kernel}",
            f"launch-{sequence:03}-{kernel}",
        )
        _put(folder / "args.bin", struct.pack("<4Qf4x", _ARENA + 256, _HANDLE, 6, _SMALL, gain))
        _put(
            folder / "manifest.txt",
            f"kernel {kernel}\nlaunch 4 1 1 8 1 1 0\nargs 40\nalloc 0 {_ARENA:#x} 1024\npointer 0 "
            "0 256\n"
            f"texture 8\nsurface 16\nalloc 1 {_SMALL:#x} 16\npointer 24 1 0\n",
        )
        _put(folder / "alloc-0.bin", arena)
        _put(folder / "alloc-1.bin", bytes(16))
        _put(root / "dump" / f"{dump}-arg000-buffer-base{_ARENA:#x}+0x100-fmt-1.bin", after)
        _put(root / "dump" / f"{dump}-arg008-texture-8x4x1-fmt32.bin", texels)
        _put(root / "dump" / f"{dump}-arg016-surface-8x4x1-fmt32.bin", after[64:96])
        _put(
            root / "dump" / f"{dump}-arg024-buffer-base{_SMALL:#x}+0x0-fmt-1.bin",
            np.array([0, 7, 0, 0], "u4"),
        )
        log += [
            _creation(1),
            _creation(0),
            f"launch[{sequence}] {kernel} synchronize result=0",
            _creation(3),
        ]
    path = root / "run" / "run.log"
    earlier = path.read_text() if path.exists() else ""  # for the launches that are already there
    _put(path, earlier + "".join(f"[d4r nvcuda] {line}\n" for line in log))
    return root


def _creation(address_mode):
    return (
        f"cuTexObjectCreate resource=0x1 type=0 array=0x2 texture=0x3 addr={address_mode},1 "
        "filter=0 "
        f"flags=0x2 aniso=0 mipfilter=0 view=(nil) result=0 object={_HANDLE:#x}"
    )


def write_windows(root):
    """Two kernels that both count from 1, and their module in a file beside the capture."""
    body = (
        "{ .reg .b64 at; .reg .b32 r; ld.param.u64 at, [p]; ld.global.u32 r, [at]; add.u32 r, r, "
        "1; st.global.u32 [at+4], r; ret; }"
    )
    _put(
        Path(root).with_suffix(".ptx"),
        HEAD + "".join(f".visible .entry {k}(.param .u64 p)\n{body}\n" for k in ("one", "two")),
    )
    for kernel in ("one", "two"):
        folder = Path(root) / f"replay-000001-{kernel}"
        _put(folder / "args.bin", struct.pack("<Q", _ARENA))
        _put(
            folder / "manifest.txt",
            f"kernel {kernel}\r\nlaunch 1 1 1 1 1 1 0\r\nargs 8\r\nalloc 0 {_ARENA:#x} "
            "8\r\npointer 0 0 0\r\n",
        )
        _put(folder / "alloc-0.bin", np.array([41, 0], "u4"))
        _put(folder / "gpu-output" / "alloc-0.bin", np.array([41, 42], "u4"))
    return Path(root)


def dump(root, sequence, offset):
    (path,) = (root / "dump").glob(f"launch-{sequence:03}-*-arg{offset:03}-*")
    return path


def edited_module(old, new, name="edited.ptx"):
    """With the first kernel changed."""
    assert old in MODULE
    Path(name).write_text(MODULE.replace(old, new, 1))
    return f"--d4r-ptx={name}"


def denoiser_module(kernel=""):
    """The module of one kernel as it was captured, or all six joined into one."""
    store = PackStore(DENOISER / PACK_NAME)
    names = sorted(store.names("modules"))
    first, *others = (store.blob(f"modules/{name}").array.tobytes().decode() for name in names)
    if kernel:
        return next(text for text in (first, *others) if f".entry {kernel}(" in text)
    return first + "".join(text[text.index(".visible .entry") :] for text in others)


def fatbin(*entries):
    """Of (kind, payload, flags, size after decompression)."""
    body = b""
    for kind, payload, flags, size in entries:
        padded = payload + bytes(-len(payload) % 8)
        body += (
            struct.pack(
                "<HHIQI8xI8xQ8xQ",
                kind,
                0x101,
                64,
                len(padded),
                len(payload) * bool(flags),
                89,
                flags,
                size,
            )
            + padded
        )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def library_of(texts):
    """Bytes that pass for a DLL, with a fatbin for each PTX text."""
    return b"MZ" + b"junk".join(fatbin((1, text.encode() + b"\0", 0, 0)) for text in texts)


def numbered_module(number, comment=""):
    return f"{HEAD}// {comment}\n.visible .entry kernel_{number}()\n{{ ret; }}\n"


def recipe_launches(path):
    """Each checked launch of a recipe, with what it should leave on the CPU device."""
    with Run(Options(recipe=(Path(path).absolute(),), device="cpu")) as run:
        return [case.load(run.candidate()) for case in run.cases]
