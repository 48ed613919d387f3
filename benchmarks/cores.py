"""How much sooner one launch ends on more cores.

python -m benchmarks.cores

It needs Linux, where it can hold a run to just the cores that it counts.
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.common import best_of, denoiser_launches, report, seconds
from pytest_d4r.devices.cpu.device import CpuDevice

_FIRST_FRAME = 6
_MOST_WARM_UPS = 30
_RUNS = 5


def whole_cores():
    """One CPU of each, since two hardware threads of a core share its speed."""
    by_siblings = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_siblings.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    return list(by_siblings.values())


def use_only(cpus):
    """For every thread of this process, and for the workers that it starts from now on."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(thread.id, cpus)


def best_seconds(device, launch):
    return best_of(_RUNS, lambda: device.run(launch))


def seconds_beside_others(launch, barrier):
    device = CpuDevice(cores=1)
    device.load(launch.module, launch.kernel)
    barrier.wait()
    return seconds(lambda: device.run(launch))


def slowest_of_separate_runs(launch, count):
    """The baseline: each core runs the whole launch by itself, at the same time as the others."""
    context = get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier = manager.Barrier(count)
        return max(pool.map(seconds_beside_others, [launch] * count, [barrier] * count))


def gains(launch, cpus):
    """The program is prepared and the workers are up, as they are from a run's second frame on."""
    use_only(cpus[:1])
    one = CpuDevice(cores=1)
    expected = one.run(launch)
    alone = best_seconds(one, launch)
    report(f"{launch.kernel} on one core", f"{alone:.2f} s")
    for count in (each for each in (2, 4, 8) if each <= len(cpus)):
        use_only(cpus[:count])
        device = CpuDevice(cores=count)
        for _ in range(_MOST_WARM_UPS):
            if not device.cores.adopted:
                assert not list(device.run(launch).differences(expected))
        gain = alone / best_seconds(device, launch)
        assert device.cores.adopted == count - 1
        report(f"  on {count}", f"{gain:.2f}x, {gain / count:.2f} for each core", "0.7")
        device.close()


def what_the_machine_gives(launch, cpus):
    """A virtual machine's cores may share real ones without showing it."""
    use_only(cpus)
    gain = slowest_of_separate_runs(launch, 1) / slowest_of_separate_runs(launch, len(cpus))
    report(f"{len(cpus)} separate runs of {launch.kernel}", f"{gain:.2f} for each core")


if __name__ == "__main__":
    usable = whole_cores()[:8]
    with tempfile.TemporaryDirectory() as folder:
        frames = denoiser_launches(Path(folder), CpuDevice(), width=1280, height=720)
    by_kernel = {each.kernel: each for each in frames[:_FIRST_FRAME]}
    for kernel in ("denoise_attend", "denoise_embed", "denoise_accumulate"):
        gains(by_kernel[kernel], usable)
    what_the_machine_gives(by_kernel["denoise_attend"], usable)
