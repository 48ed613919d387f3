"""Skips the tests marked `gpu` where there is no NVIDIA GPU."""

import ctypes
import sys
from functools import cache

import pytest


@cache
def has_gpu():
    try:
        return (
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(0) == 0
        )
    except OSError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
