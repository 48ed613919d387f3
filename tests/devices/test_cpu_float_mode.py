"""Bits would change with the host's floating-point mode, so any but the usual one is refused."""

import ctypes
import platform
import sys
from contextlib import contextmanager

import pytest

from pytest_d4r.errors import DeviceError
from tests.devices.kernels import run_words

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it sets x86's MXCSR"
)


@contextmanager
def mxcsr_with(bits):
    libm = ctypes.CDLL("libm.so.6")
    environment = (ctypes.c_uint32 * 8)()  # `fenv_t`, which ends with MXCSR
    libm.fegetenv(environment)
    usual = environment[7]
    try:
        environment[7] = usual | bits
        libm.fesetenv(environment)
        yield
    finally:
        environment[7] = usual
        libm.fesetenv(environment)


@pytest.mark.parametrize(
    ("bits", "problem"),
    [
        (0x8000, "flushes denormal floats to zero"),
        (0x0040, "flushes denormal floats to zero"),
        (0x2000, "does not round floats to nearest"),
        (0x4000, "does not round floats to nearest"),
        (0x6000, "does not round floats to nearest"),
    ],
    ids=["flush results", "flush operands", "round down", "round up", "round toward zero"],
)
def test_another_mode_is_refused(bits, problem):
    double_a_denormal = "mov.b32 r1, 1; add.rn.f32 r8, r1, r1;"
    assert run_words(double_a_denormal)[0] == 2
    with pytest.raises(DeviceError, match=problem), mxcsr_with(bits):
        run_words(double_a_denormal)
