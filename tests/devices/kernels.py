"""Runs a few lines of PTX. `at` is the thread's own word of the data, and `r0` its number."""

import numpy as np

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.model import Allocation, Blob, Launch, Module, Pointer
from tests.samples import HEAD

FIRST_LINE = 9


def launch_of(body, data, block=32, blocks=1, preamble="", stride=4):
    text = f"""{HEAD}{preamble}
.visible .entry k(.param .u64 data) {{
  .reg .b32 r<9>; .reg .b64 base, at, w<4>; .reg .b16 h<4>; .reg .pred p<4>;
  mov.u32 r1, %ctaid.x; mov.u32 r2, %ntid.x; mov.u32 r0, %tid.x; mad.lo.u32 r0, r1, r2, r0;
  ld.param.u64 base, [data]; mad.wide.u32 at, r0, {stride}, base;
{body}
  ret;
}}"""
    allocations = (Allocation(0, 0, Blob.of(data)),)
    return Launch(
        Module(text, "k.ptx"),
        "k",
        (blocks, 1, 1),
        (block, 1, 1),
        0,
        bytes(8),
        allocations,
        (Pointer(0, 0, 0),),
    )


def run_words(body, block=32, blocks=1, preamble="", device=None):
    """What the threads leave in r8."""
    launch = launch_of(
        f"{body}\nst.global.u32 [at], r8;",
        np.zeros(block * blocks, np.uint32),
        block,
        blocks,
        preamble,
    )
    return (device or CpuDevice()).run(launch, timeout=60).allocations[0].view(np.uint32)
