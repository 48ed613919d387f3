"""How many launches of real programs the CPU device gives the GPU's very bits for.

python -m benchmarks.programs CAPTURE...

The captures are those of `d4r capture` on an NVIDIA GPU. A launch that differs is run again with
the race check, and one that loads out of bounds is run again with other bytes there.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError, MarkedError, StrayLoadError
from pytest_d4r.model import Launch, Outputs
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from pytest_d4r.support.cxx import cxx_name

_FILLS = (0x00, 0x7B, 0xFF)


def _is_identical(launch: Launch, outputs: Outputs) -> bool:
    pairs = [(each, outputs.allocations[each.index][: each.size]) for each in launch.allocations]
    pairs += [(each, outputs.surfaces[each.offset]) for each in launch.surfaces]
    return all(np.array_equal(found, each.expected.array) for each, found in pairs if each.expected)


def _outcome(device: CpuDevice, launch: Launch) -> str:
    try:
        if _is_identical(launch, device.run(launch)):
            return "identical"
        findings = device.races(launch).findings
        return f"differs, with a race: {findings[0].kind}" if findings else "differs"
    except StrayLoadError:
        runs = (device.run(launch, undefined_fill=fill) for fill in _FILLS)
        is_harmless = all(_is_identical(launch, each) for each in runs)
        return f"loads out of bounds, and then {'is identical' if is_harmless else 'differs'}"
    except DeviceError as error:
        return f"fails: {error}"


def main() -> None:
    fusing, unfused = CpuDevice(cores=1), CpuDevice(unfused=True, cores=1)
    for capture in map(Path, sys.argv[1:]):
        counts: Counter[str] = Counter()
        others: dict[str, Counter[str]] = defaultdict(Counter)
        with Run(Options(device="cpu", capture=(capture,))) as run:
            for case in run.cases:
                counts["launches"] += 1
                try:
                    launch = case.launch(run.candidate())
                except MarkedError:
                    counts["marked"] += 1
                    continue
                if (outcome := _outcome(fusing, launch)) == "identical":
                    counts["identical"] += 1
                    counts["also unfused"] += _is_identical(launch, unfused.run(launch))
                else:
                    others[outcome][cxx_name(launch.kernel).name] += 1
        print(f"{capture.name}: {dict(counts)}", flush=True)
        for outcome, kernels in others.items():
            print(f"  {outcome}: {dict(kernels)}", flush=True)


if __name__ == "__main__":
    main()
