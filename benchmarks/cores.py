"""How much sooner one launch ends on more cores.

python -m benchmarks.cores

It needs Linux, where it can hold a run to just the cores that it counts.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import best_of, denoiser_launches, report
from pytest_d4r.devices.cpu.device import CpuDevice

_FIRST_FRAME = 6
_MOST_WARM_UPS = 30
_RUNS = 5
_CORES = sorted(os.sched_getaffinity(0))


def use_only(count):
    """For every thread of this process, and for the workers that it starts from now on."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(thread.id, _CORES[:count])


def best_seconds(device, launch):
    return best_of(_RUNS, lambda: device.run(launch))


def gains(launch, counts):
    """The program is prepared and the workers are up, as they are from a run's second frame on."""
    use_only(1)
    one = CpuDevice(cores=1)
    expected = one.run(launch)
    alone = best_seconds(one, launch)
    report(f"{launch.kernel} on one core", f"{alone:.2f} s")
    for count in counts:
        use_only(count)
        device = CpuDevice(cores=count)
        for _ in range(_MOST_WARM_UPS):
            if not device.cores.adopted:
                assert not list(device.run(launch).differences(expected))
        gain = alone / best_seconds(device, launch)
        assert not list(device.run(launch).differences(expected))
        device.close()
        report(f"  on {count}", f"{gain:.2f}x, {gain / count:.2f} for each core", "0.7")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        frames = denoiser_launches(Path(folder), CpuDevice(), width=1280, height=720)
    by_kernel = {each.kernel: each for each in frames[:_FIRST_FRAME]}
    for kernel in ("denoise_attend", "denoise_embed", "denoise_accumulate"):
        gains(by_kernel[kernel], [count for count in (8, 4, 2) if count <= len(_CORES)])
