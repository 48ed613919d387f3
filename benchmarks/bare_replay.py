"""Builds and runs bare_replay.c. It needs nvcc and an NVIDIA GPU."""

import statistics
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.common import seconds
from pytest_d4r.build.compilers import find_nvcc

_SAMPLED = 10


class BareReplay:
    def __init__(self, capture):
        self._program = capture.with_name("bare_replay")
        self._module = capture / "modules" / "layer.ptx"
        source = Path(__file__).with_suffix(".c")
        subprocess.run([find_nvcc(), "-O2", source, "-o", self._program, "-lcuda"], check=True)

    def loop_seconds(self, files):
        """Of one process that replays them all, without its start-up."""
        words = [str(word) for each in files for word in each]
        command = [self._program, self._module, *words]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def process_seconds(self, files):
        """Of a whole process that replays one launch."""
        runs = (partial(self.loop_seconds, [each]) for each in files[:_SAMPLED])
        return statistics.median(map(seconds, runs))
