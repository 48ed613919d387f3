"""The emulator against the CPU device, on kernels that clang builds for AMD and for NVIDIA."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.devices.emulator import floats
from pytest_d4r.model import Allocation, Blob, Launch, Module, Pointer
from tests.emulator.programs import Gpu, compile_cuda, compile_hip

SOURCE = Path(__file__).with_name("both_vendors.cu").read_text()
KERNELS = [line[7:].split(",")[0] for line in SOURCE.splitlines() if line.startswith("KERNEL(")]
FLUSHING = "-fgpu-flush-denormals-to-zero", "-DFLUSHES"
GRID, BLOCK = (3, 3, 2), (8, 4, 3)
THREADS = 18 * 96
ROWS = 80
# As an f32, as the upper word of an f64, and as two f16.
EDGES = [
    *(0, 1, 2, 31, 32, 0x7FFF, 0x8000, 0xFFFF, 0x7FFFFF, 0x800000, 0x800001, 0x1000000),
    *(0xFFFFF, 0x100000, 0x3F000000, 0x3F7FFFFF, 0x3F800000, 0x3FC00000, 0x3FFFFFFF, 0x40200000),
    *(0x3FE00000, 0x3FF00000, 0x3FEFFFFF, 0x4B000001, 0x4F000000, 0x477FF000, 0x33000000),
    *(0x7F7FFFFF, 0x7F800000, 0x7FC00000, 0x7FEFFFFF, 0x7FF00000, 0x7FFFFFFF, 0x7E800000),
    *(0x3C003C01, 0x7BFF0400, 0x7C0003FF, 0x00013800, 0x47EFFFFF, 0x38100000, 0x36A00000),
]


@cache
def arrays():
    """A third each of edge values, of floats near 1, and of any bits."""
    random = np.random.default_rng(24)
    shape = THREADS, 6
    edges = random.choice(EDGES, shape) | random.integers(0, 2, shape) << 31
    edges[:, ::2] = random.choice([0, 0, 1, 0xFFFFFFFF, *EDGES[:8]], (THREADS, 3))
    usual = random.normal(0, 9, shape).astype(np.float32).view(np.uint32)
    kinds = np.where(random.random(shape) < 0.8, random.integers(0, 3, (THREADS, 1)), 0)
    words = np.choose(kinds, [edges, usual, random.integers(0, 1 << 32, shape)])
    return words.astype(np.uint32), np.zeros((ROWS, THREADS), np.uint32), np.zeros(99, np.uint32)


@cache
def ptx(*flags):
    return Module(compile_cuda(SOURCE, "-O2", *flags), "both_vendors.ptx")


@cache
def on_the_cpu(kernel, *flags):
    allocations = tuple(Allocation(at, 0, Blob.of(each)) for at, each in enumerate(arrays()))
    pointers = tuple(Pointer(8 * at, at, 0) for at in range(3))
    launch = Launch(ptx(*flags), kernel, GRID, BLOCK, 0, bytes(24), allocations, pointers)
    outputs = CpuDevice().run(launch).allocations
    return outputs[1].view(np.uint32).reshape(ROWS, THREADS), outputs[2].view(np.uint32)


@cache
def gpu(target, *flags):
    return Gpu(compile_hip(SOURCE, target, "-O2", *flags), target)


def differences(kernel, emulated, *flags):
    words, rows, counters = emulated.run(kernel, *arrays(), grid=GRID, block=BLOCK)
    expected_rows, expected_counters = on_the_cpu(kernel, *flags)
    assert expected_rows.any()
    assert counters.tolist() == expected_counters.tolist()
    wrong = dict(np.argwhere(rows != expected_rows).tolist())  # a thread for each row
    return [
        f"row {row}: {rows[row, thread]:#x}, not {expected_rows[row, thread]:#x}, from "
        + " ".join(f"{word:#x}" for word in words[thread])
        for row, thread in wrong.items()
    ]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_it_gives_the_cpu_devices_bits(target, kernel):
    assert differences(kernel, gpu(target)) == []


@pytest.mark.parametrize("kernel", ["integers", "floats", "calls", "memory", "atomics"])
def test_a_wave_of_64_that_flushes_denormals_does_too(kernel):
    assert differences(kernel, gpu("gfx1100", "-mwavefrontsize64", *FLUSHING), *FLUSHING) == []


def test_a_planted_fault_is_seen(monkeypatch):
    monkeypatch.setattr(floats.Arithmetic, "_signed_zero", lambda self, total, *others: total)
    assert differences("rounding_modes", gpu("gfx1201"))
