"""Kernels that a test calls with NumPy arrays. The `d4r_kernel` fixture makes them."""

from pytest_d4r.kernels.calls import Call
from pytest_d4r.kernels.kernel import Kernel, KernelFactory
from pytest_d4r.model import Tolerance
from pytest_d4r.sources.call.values import Struct, Surface, Texture

__all__ = ["Call", "Kernel", "KernelFactory", "Struct", "Surface", "Texture", "Tolerance"]
