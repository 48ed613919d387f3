"""What the benchmarks share."""

import shutil
import time
from pathlib import Path

from pytest_d4r.recipes.chain import Chain, contents_of
from pytest_d4r.replay.cases import Inputs
from pytest_d4r.replay.recipe_cases import RecipeLaunches
from pytest_d4r.settings import Settings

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
    recipe = RecipeLaunches(path, Inputs(Settings()))
    (variant,) = recipe.variants
    module = recipe.built(variant, device.info).module
    chain = Chain(variant, module, lambda _, launch: contents_of(launch, device.run(launch)))
    return [chain.launch(step) for step in variant.steps]
