"""What the benchmarks share."""

import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_d4r.run.cases import Inputs
from pytest_d4r.run.options import Options
from pytest_d4r.run.recipes import RecipeLaunches
from pytest_d4r.sources.recipe.chain import Chain, contents_of

ROOT = Path(__file__).parents[1]


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def best_of(runs, work):
    return min(seconds(work) for _ in range(runs))


def report(name, value, target=""):
    print(f"{name:<58} {value}" + (f"   (target: {target})" if target else ""), flush=True)


def denoiser_launches(folder, device, width, height):
    """The denoiser's three frames at another size, with this device's outputs as expected."""
    suite = shutil.copytree(ROOT / "suites" / "denoiser", folder / f"denoiser-{width}")
    path = suite / "denoiser.toml"
    path.write_text(path.read_text().replace("W = 64\nH = 48", f"W = {width}\nH = {height}"))
    recipe = RecipeLaunches(path, Inputs(Options()))
    (variant,) = recipe.variants
    module = recipe.built(variant, device.info).module
    chain = Chain(variant, module, lambda _, launch: contents_of(launch, device.run(launch)))
    return [chain.launch(step) for step in variant.steps]


def run_pytest(folder, *words, status=0):
    """Its seconds, its output, and the peak of private memory in it and its children."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *words]
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        ended = threading.Thread(target=process.wait)
        ended.start()
        while ended.join(0.25) or ended.is_alive():
            with suppress(psutil.Error):
                usage = [
                    each.memory_info() for each in (process, *process.children(recursive=True))
                ]
                peak = max(peak, sum(each.rss - getattr(each, "shared", 0) for each in usage))
        elapsed = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    assert process.returncode == status, text[-3000:]
    return elapsed, text, peak
