"""The host's floating-point mode, on which every bit of the CPU device's arithmetic rests."""

import sys

from pytest_d4r.errors import DeviceError


def require_ieee_mode() -> None:
    """Any library in the process can change it, and NumPy and the compiled loops would follow."""
    if _flushes_denormals():
        raise DeviceError(
            "this process flushes denormal floats to zero, so the cpu device would give wrong "
            "bits. A library that was built with -ffast-math does that when it is loaded, and so "
            "does torch.set_flush_denormal(True). Run the launch in a process without it."
        )
    if not _rounds_to_nearest():
        raise DeviceError(
            "this process does not round floats to nearest, so the cpu device would give wrong "
            "bits. Something has called fesetround(). Run the launch in a process without it."
        )


def _flushes_denormals() -> bool:
    """As results or as operands."""
    denormal = sys.float_info.min / 2
    return denormal * 2 != sys.float_info.min


def _rounds_to_nearest() -> bool:
    step = sys.float_info.epsilon
    return 1 + step / 4 == 1 and 1 + 3 * step / 4 == 1 + step
