"""`d4r record RECIPE_OR_CAPTURE OUTDIR`."""

import argparse
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_d4r.build.jit import Jit
from pytest_d4r.cli.arguments import (
    BUILDS,
    DEVICE,
    SUPPLIES,
    add_settings,
    path,
    settings_of,
    typed_settings,
)
from pytest_d4r.errors import UsageError
from pytest_d4r.run.idle_supplies import refuse_idle_supplies
from pytest_d4r.run.options import OPTIONS
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.replay import provenance_of
from pytest_d4r.run.session import open_session
from pytest_d4r.run.supplies import refuse_compiler_options
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.recording import (
    only_capture,
    record_capture,
    refuse_overlap,
    save_recording,
)
from pytest_d4r.sources.capture.store import PACK_NAME
from pytest_d4r.sources.recipe.recording import record_recipe
from pytest_d4r.support.outputs import refuse_inside
from pytest_d4r.support.text import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=path, help="a recipe, or a capture whose inputs are kept")
    parser.add_argument("outdir", type=path)
    parser.add_argument("--pack", action="store_true", help="write one compressed file")
    parser.add_argument("--replace", action="store_true", help="replace an earlier recording")
    add_settings(parser, *DEVICE, *SUPPLIES, *BUILDS)


def run(parsed: argparse.Namespace) -> int:
    settings = settings_of(parsed)
    is_recipe = parsed.source.is_file() and parsed.source.name != PACK_NAME
    found = None if is_recipe else only_capture(parsed.source)
    source = found[0].root if found else parsed.source
    supplied = [*settings.modules, *settings.facts, *filter(None, [settings.ptx])]
    refuse_overlap(parsed.outdir, [source, *supplied])
    if settings.cache_dir:
        refuse_inside(settings.cache_dir, [source], "--cache-dir")
    if found:
        settings = replace(settings, capture=(parsed.source,))
    with open_session(settings) as session:
        _refuse_idle_options(session.plan, typed_settings(parsed))
        device = session.checked_candidate()
        print(*device.describe(), sep="\n")
        if parsed.replace and settings.device == "auto" and not settings.zluda:
            _refuse_another_kind(parsed.outdir, device.info.kind)
        provenance = provenance_of(device)
        if found:
            load = partial(session.plan.inputs.load, needs_expected=False)
            launches = record_capture(*found, load, device.run, provenance)
        else:
            launches = record_recipe(source, Jit(settings), device.info, device.run, provenance)
        count = save_recording(
            parsed.outdir,
            launches,
            provenance,
            packed=parsed.pack,
            again=parsed.replace,
            for_bridge=not parsed.pack,
        )
    print(f"recorded {counted(count, 'launch')} in {parsed.outdir}")
    return 0


def _refuse_idle_options(plan: Plan, typed: Collection[str]) -> None:
    if plan.settings.capture:
        refuse_compiler_options(plan.settings, typed, prefix="--")
        refuse_idle_supplies(plan, typed)
        if plan.settings.ptx:
            _ = plan.selection  # which refuses a file that defines none of the kernels
    elif idle := [name for name in SUPPLIES if name in typed]:
        raise UsageError(
            f"--{OPTIONS[idle[0]].dashed} has no effect on the recording of a recipe, which holds "
            "all of its own inputs. Remove it, and change the recipe."
        )


def _refuse_another_kind(folder: Path, kind: str) -> None:
    """`auto` takes whatever this machine has, whose outputs would pass for the old one's."""
    old = Capture(folder).device_kind
    if old and old != kind:
        raise UsageError(
            f"{folder} was recorded on {old}, and the device here is {kind}. Nothing was replaced. "
            f"Record it on a machine that has --device={old}, or pass --device={kind} to make "
            "that device's outputs the expected ones."
        )
