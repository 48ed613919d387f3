"""A capture of real size: 45 MB arenas and a 720p surface, with outputs computed by NumPy."""

import os

import numpy as np

ARENA, WIDTH, HEIGHT = 45 << 20, 1280, 720
_WORDS = 12  # that each pixel changes: 94% of the arena

MODULE = (
    """.version 8.0
.target sm_75
.address_size 64
.visible .entry rr2_layer(.param .u64 arena, .param .u64 surface)
{
  .reg .b32 x, y, r<4>; .reg .b64 at, image;
  mov.u32 r0, %ctaid.x; mov.u32 r1, %tid.x; mad.lo.u32 x, r0, 256, r1; mov.u32 y, %ctaid.y;
  mad.lo.u32 r0, y, 1280, x; ld.param.u64 at, [arena]; mad.wide.u32 at, r0, 48, at;
"""
    + "".join(
        f"  ld.global.u32 r{n % 2 + 2}, [at+{4 * n}]; xor.b32 r{n % 2 + 2}, r{n % 2 + 2}, "
        "0x01010101;"
        f" st.global.u32 [at+{4 * n}], r{n % 2 + 2};\n"
        for n in range(_WORDS)
    )
    + """  ld.param.u64 image, [surface]; shl.b32 x, x, 3;
  sust.b.2d.v2.b32.zero [image, {x, y}], {r2, r3};
  ret;
}
"""
)
WRONG_MODULE = MODULE.replace("0x01010101", "0x03030303")


def write_large_capture(root, launches, distinct):
    """Beyond `distinct` launches, files are hard links. Returns each launch's three data files."""
    for name in ("dump", "modules"):
        (root / name).mkdir(parents=True)
    (root / "modules" / "layer.ptx").write_text(MODULE)
    files = []
    for sequence in range(1, launches + 1):
        folder, dump = (
            root / "replay" / f"replay-{sequence:06}-rr2_layer",
            f"launch-{sequence:03}-rr2_layer",
        )
        folder.mkdir(parents=True)
        (folder / "args.bin").write_bytes(np.array([0x7F0000000000, 1], np.uint64).tobytes())
        (folder / "manifest.txt").write_text(
            f"kernel rr2_layer\nlaunch {WIDTH // 256} {HEIGHT} 1 256 1 1 0\nargs 16\n"
            f"alloc 0 0x7f0000000000 {ARENA}\npointer 0 0 0\nsurface 8\n"
        )
        files.append(
            (
                folder / "alloc-0.bin",
                root / "dump" / f"{dump}-arg000-buffer-base0x7f0000000000+0x0-fmt-1.bin",
                root / "dump" / f"{dump}-arg008-surface-{WIDTH}x{HEIGHT}x4-fmt16.bin",
            )
        )
        if sequence > distinct:
            for source, target in zip(files[-1 - distinct], files[-1], strict=True):
                os.link(source, target)
        else:
            _write_data(sequence, *files[-1])
    return files


def _write_data(seed, before, after, surface):
    arena = np.random.PCG64(seed).random_raw(ARENA // 8).view(np.uint32) & 0xB7B7B7B7  # no NaN
    arena.tofile(before)
    changed = arena[: WIDTH * HEIGHT * _WORDS].reshape(-1, _WORDS)
    changed ^= 0x01010101
    arena.tofile(after)
    np.ascontiguousarray(changed[:, -2:]).tofile(surface)
