"""What compilers make of C++: struct parameters, recursion, virtual calls, tables, debug info."""

from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.model import Allocation, Blob, Launch, Module, Pointer
from tests.helpers import run, tool

SOURCE = """
#define DEVICE __attribute__((device))
struct Five { int values[5]; };
__attribute__((constant)) int digits[4] = {3, 1, 4, 1};
DEVICE int table[3] = {5, 9, 2};
DEVICE int* middle = &table[1];
DEVICE __attribute__((noinline))
Five doubled(Five five, int i) { five.values[i % 5] *= 2; return five; }
DEVICE __attribute__((noinline))
int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
struct Next { DEVICE virtual int of(int x) { return x + 1; } };
struct Triple : Next { DEVICE int of(int x) override { return 3 * x; } };

extern "C" __attribute__((global)) void k(int* out, Five five) {
    int i, chosen;
    asm("mov.u32 %0, %%tid.x;" : "=r"(i));
    Next next; Triple triple;
    switch (i % 7) {
    case 0: chosen = fibonacci(i % 9); break;
    case 1: chosen = digits[i & 3]; break;
    case 2: chosen = *middle; break;
    case 3: chosen = (i & 1 ? &next : &triple)->of(i); break;
    default: chosen = five.values[i % 5];
    }
    out[i] = chosen + doubled(five, i).values[i % 5];
}
"""
CLANG = "clang++-19 -x cuda --cuda-device-only -nocudainc -nocudalib --cuda-gpu-arch=sm_52 -g -S"


def expected(i):
    cases = [
        [0, 1, 1, 2, 3, 5, 8, 13, 21][i % 9],
        [3, 1, 4, 1][i & 3],
        9,
        i + 1 if i & 1 else 3 * i,
    ]
    return (cases[i % 7] if i % 7 < 4 else i % 5 + 1) + 2 * (i % 5 + 1)


@pytest.mark.parametrize("command", ["nvcc -ptx", "nvcc -ptx -G", f"{CLANG} -O0", f"{CLANG} -O2"])
def test_the_cpu_runs_it(command):
    Path("k.cu").write_text(SOURCE)
    compiler, *flags = command.split()
    run(tool(compiler), *flags, "k.cu", "-o", "k.ptx").expect(0)
    args, out = (
        np.array([0, 0, 1, 2, 3, 4, 5], np.int32).tobytes(),
        Allocation(0, 0, Blob.of(bytes(280))),
    )
    module = Module(Path("k.ptx").read_text(), "k.ptx")
    launch = Launch(module, "k", (1, 1, 1), (70, 1, 1), 0, args, (out,), (Pointer(0, 0, 0),))
    assert CpuDevice().run(launch).allocations[0].view(np.int32).tolist() == list(
        map(expected, range(70))
    )
