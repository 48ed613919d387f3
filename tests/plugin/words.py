"""Captures of kernels that each turn one word into another, and sources that go wrong in set ways.

A sound kernel stores its input plus one. Each launch has the input 5000, then room for the output.
"""

import struct
from pathlib import Path

import numpy as np

from tests.samples import HEAD

_BASE = 0x7F0000000000
SOUND = ""
NEAR = "add.u32 word, word, 1;"
FAR = "add.u32 word, word, 3000;"
CRASHES = "trap;"
REFUSED = "unheard.of word, word;"


def kernel(name, statements=SOUND):
    """`statements` come before the store."""
    return (
        f".visible .entry {name}(.param .u64 p)\n{{\n"
        ".reg .b32 word, other; .reg .b64 at; .reg .pred is;\n"
        "ld.param.u64 at, [p];\nld.global.u32 word, [at];\nadd.u32 word, word, 1;\n"
        f"{statements}\nst.global.u32 [at+4], word;\nret;\n}}\n"
    )


def source(path, declarations="", **kernels):
    """Writes a module with these statements in these kernels, and returns its path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    bodies = "".join(kernel(*each) for each in kernels.items())
    Path(path).write_text(f"{HEAD}{declarations}\n{bodies}")
    return path


def add_launch(root, sequence, name, *, before=0, after=5001, threads=1):
    folder = Path(root, f"replay-{sequence:06}-{name}")
    (folder / "gpu-output").mkdir(parents=True)
    (folder / "args.bin").write_bytes(struct.pack("<Q", _BASE))
    (folder / "manifest.txt").write_text(
        f"kernel {name}\nlaunch 1 1 1 {threads} 1 1 0\nargs 8\nalloc 0 {_BASE:#x} 8\n"
        "pointer 0 0 0\n"
    )
    np.array([5000, before], "u4").tofile(folder / "alloc-0.bin")
    np.array([5000, after], "u4").tofile(folder / "gpu-output" / "alloc-0.bin")
    return folder


def write_capture(root="words", declarations="", **kernels):
    """One launch of each kernel, numbered from 1. Returns the option that names it."""
    source(Path(root, "modules", "module.ptx"), declarations, **kernels)
    Path(root, "d4r.toml").write_text('[kernels."*"]\ntype = "u32"\n')
    for sequence, name in enumerate(kernels, 1):
        add_launch(root, sequence, name)
    return f"--d4r-capture={root}"
