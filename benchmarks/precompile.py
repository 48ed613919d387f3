"""`d4r precompile` against the test double of ZLUDA: its speed-up, and whether it loses rows."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.common import report, seconds
from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.model import Module
from pytest_d4r.support.threads import usable_cores
from pytest_d4r.zluda.cache import Cache
from pytest_d4r.zluda.discovery import Zluda
from pytest_d4r.zluda.switches import Switches
from tests import doubles, samples

RUNS, MODULES, JOBS = 20, 200, 8


def precompile(folder, library, home, jobs):
    words = (
        "precompile",
        folder / "a.dll",
        f"--zluda={library}",
        f"--cache-home={folder / home}",
        f"--cache-dir={folder / 'cache'}",
        f"--jobs={jobs}",
    )
    subprocess.run([sys.executable, "-m", "pytest_d4r", *words], check=True, capture_output=True)
    return len(Cache(folder / home).rows())


def on_one_shared_cache(library, home, texts):
    setup = Zluda(library).driver_setup(Switches(), None, home)
    devices = [DriverDevice(setup) for _ in range(JOBS)]
    for device in devices:
        _ = device.worker  # one by one, so that only inserts can collide

    def job(number):
        with closing(devices[number]) as device:
            for text in texts[number::JOBS]:
                device.load_all(Module(text, ""), [])

    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(job, range(JOBS)))
    return len(Cache(home).rows())


def lost_rows(folder, library):
    texts = [samples.numbered_module(n, "x" * 50_000) for n in range(MODULES)]
    (folder / "a.dll").write_bytes(samples.library_of(texts))
    ours = [precompile(folder, library, f"ours-{run}", JOBS) for run in range(RUNS)]
    report(
        f"rows of {MODULES} under --jobs {JOBS}, over {RUNS} runs",
        f"{min(ours)} to {max(ours)}",
        MODULES,
    )
    shared = [on_one_shared_cache(library, folder / f"shared-{run}", texts) for run in range(5)]
    report("  the same load on one shared cache, over 5 runs", f"{min(shared)} to {max(shared)}")


def speed_up(folder, library):
    cores = usable_cores()
    texts = [samples.numbered_module(n, "x" * (1000 + 500 * (n % 7))) for n in range(12 * cores)]
    (folder / "a.dll").write_bytes(samples.library_of(texts))
    os.environ |= {"DOUBLE_SECONDS_PER_BYTE": "0.0005", "DOUBLE_JOURNAL": str(folder / "journal")}
    one, many = (
        seconds(lambda jobs=jobs: precompile(folder, library, f"jobs-{jobs}", jobs))
        for jobs in (1, cores)
    )
    report(f"{len(texts)} modules with 1 job and with {cores}", f"{one:.1f} s and {many:.1f} s")
    report("  speed-up for each core", f"{one / many / cores:.2f}", "0.85")
    (folder / "journal").write_text("")
    again = seconds(lambda: precompile(folder, library, "jobs-1", cores))
    report(
        "a rerun",
        f"{again:.1f} s, {len((folder / 'journal').read_text().split())} compiles",
        "0 compiles",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        zluda = doubles.build_zluda_like(Path(scratch), doubles.build_host_driver(Path(scratch)))
        lost_rows(Path(scratch), zluda)
        speed_up(Path(scratch), zluda)
