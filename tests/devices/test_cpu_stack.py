"""`alloca`, `stacksave` and `stackrestore`, by the PTX ISA. The conformance suite has a GPU's."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.races import compiled, launch_of
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from tests.devices.kernels import run_words
from tests.helpers import tool

N = np.arange(32)
SOURCE = """
__device__ __noinline__ int nested(int depth, int count) {
    volatile int fixed[2] = {depth, count};
    int* own = (int*)alloca(4 * count);
    for (int n = 0; n < count; n++) own[n] = depth * n;
    int sum = depth ? nested(depth - 1, count + 1) : 0;
    for (int n = 0; n < count; n++) sum += ((volatile int*)own)[n];
    return sum + fixed[0] + fixed[1];
}
extern "C" __global__ void k(int* y) {
    int t = blockIdx.x * 256 + threadIdx.x, sum = 0;
    for (int n = 0; n < 3; n++) sum += nested(t % 3, t % 5 + 1);
    y[t] = sum;
}
"""


def nested(depth, count):
    below = nested(depth - 1, count + 1) if depth else 0
    return below + depth * sum(range(count)) + depth + count


def test_each_call_keeps_what_it_allocated():
    tool("nvcc")
    Path("k.cu").write_text(SOURCE)
    module = compiled(Path("k.cu"))
    assert "alloca." in module.ptx
    words = CpuDevice().run(launch_of(module, "k")).allocations[0].view(np.int32)
    assert words[:512].tolist() == [3 * nested(t % 3, t % 5 + 1) for t in range(512)]


def test_the_stack_grows_down_by_each_threads_size_in_steps_of_eight():
    body = "stacksave.u32 r1; alloca.u32 r2, r0; sub.u32 r8, r1, r2;"
    assert run_words(body).tolist() == ((N + 7) // 8 * 8).tolist()


def test_an_allocation_has_its_alignment_and_is_the_new_stack_pointer():
    body = """alloca.u32 r1, r0; alloca.u64 w0, 3, 256; stacksave.u64 w1;
        sub.u64 w1, w1, w0; and.b64 w0, w0, 255; or.b64 w0, w0, w1; cvt.u32.u64 r8, w0;"""
    assert not run_words(body).any()


def test_restoring_and_returning_free_the_room():
    function = ".func take() { .reg .b32 p; alloca.u32 p, 5000; st.local.u32 [p], 9; ret; }"
    body = """alloca.u32 r4, 4; st.local.u32 [r4], r0; mov.u32 r3, 0;
        again: stacksave.u32 r1; alloca.u32 r2, 5000; st.local.u32 [r2+4996], 1; call take;
        stackrestore.u32 r1; add.u32 r3, r3, 1; setp.lt.u32 p0, r3, 3; @p0 bra again;
        ld.local.u32 r8, [r4];"""
    assert run_words(body, preamble=function).tolist() == N.tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mul.lo.u32 r1, r0, 1024; alloca.u32 r2, r1;", r"thread \(9, 0, 0\).*no room for 9,216"),
        ("alloca.u64 w0, -8;", "no room for 18,446,744,073,709,551,608"),
        (".local .b8 l[64]; alloca.u32 r2, 8200;", "no room for 8,200"),
        ("alloca.u32 r2, 8, 24;", "a power of two up to .*, not 24"),
        ("stacksave.u32 r1; add.u32 r1, r1, 8; stackrestore.u32 r1;", "not from a stacksave"),
        ("alloca.u32 r2, 8; st.local.u32 [r2+8], 1;", "out of bounds"),
    ],
)
def test_misuse_is_a_fault(body, message):
    with pytest.raises(DeviceError, match=message):
        run_words(body)
