"""The emulated GPU against tinygrad's RDNA3 emulator, on one long loop.

python -m benchmarks.emulator TINYGRAD_CHECKOUT

It needs clang 19 and lld. Times are those of the CPU, after a first run in which tinygrad compiles
its instructions and we decode ours. Both must give the same bits.
"""

import argparse
import importlib
import os
import sys
import time

import numpy as np

from benchmarks.common import report
from tests.emulator.programs import Gpu, compile_hip

_BLOCK = 256
_TURNS = 200
_SOURCE = f"""
extern "C" __attribute__((global)) void loop(const float* table, float* out, long turns) {{
    unsigned id = __builtin_amdgcn_workgroup_id_x() * {_BLOCK} + __builtin_amdgcn_workitem_id_x();
    unsigned state = id;
    float sum = 0;
    for (int turn = 0; turn < turns; ++turn) {{
        state = state * 1664525 + 1013904223;
        state ^= state >> 13;
        float weight = table[state >> 24];
        sum = __builtin_fmaf(sum, 0.75f, state & 64 ? weight * weight : weight + 1);
    }}
    out[id] = sum;
}}
"""


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(tinygrad, gpu, blocks, turns):
    """Our seconds and tinygrad's."""
    table, _ = gpu.put(np.random.default_rng(0).random(256, np.float32))
    (our_address, ours), (their_address, theirs) = (
        gpu.put(np.zeros(blocks * _BLOCK, np.float32)) for _ in range(2)
    )
    shape = {"grid": (blocks, 1, 1), "block": (_BLOCK, 1, 1)}
    kernel = gpu.code_object.kernels["loop"]
    arguments, _ = gpu.put(np.array([table, their_address, turns, 0], np.uint64))
    launch = kernel.entry, 0, *shape["grid"], *shape["block"], arguments, kernel.rsrc2
    our_seconds = cpu_seconds(lambda: gpu.run("loop", table, our_address, turns, **shape))
    their_seconds = cpu_seconds(lambda: tinygrad.run_asm(*launch))
    assert ours.all()
    assert ours.tobytes() == theirs.tobytes()
    return our_seconds, their_seconds


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tinygrad", help="a checkout, which has the emulator among its tests")
    sys.path.insert(0, parser.parse_args().tinygrad)
    os.environ.setdefault("CC", "clang-19")
    tinygrad = importlib.import_module("test.mockgpu.amd.emu")
    gpu = Gpu(compile_hip(_SOURCE, "gfx1100", "-O2"), "gfx1100")
    measure(tinygrad, gpu, 1, 9)
    for blocks in 1, 8, 64:
        ours, theirs = measure(tinygrad, gpu, blocks, _TURNS)
        name = f"{blocks * _BLOCK:,} threads, {_TURNS} turns"
        figures = f"{ours:.3f} s, against {theirs:.2f} s: {theirs / ours:.1f} times faster"
        report(name, figures, "20" if blocks == 64 else "")


if __name__ == "__main__":
    main()
