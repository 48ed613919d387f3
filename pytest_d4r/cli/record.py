"""`d4r record RECIPE_OR_CAPTURE OUTDIR`."""

import argparse
from contextlib import closing

from pytest_d4r.cli.arguments import BUILDS, DEVICE, SUPPLIES, add_settings, path, settings_of
from pytest_d4r.replay.record import record
from pytest_d4r.replay.rig import Rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=path, help="a recipe, or a capture whose inputs are kept")
    parser.add_argument("outdir", type=path)
    parser.add_argument("--pack", action="store_true", help="write one compressed file")
    parser.add_argument("--replace", action="store_true", help="replace an earlier recording")
    add_settings(parser, *DEVICE, *SUPPLIES, *BUILDS)


def run(parsed: argparse.Namespace) -> int:
    with closing(Rig(settings_of(parsed))) as rig:
        device = rig.only_device()
        print(*device.describe(), sep="\n")
        places = parsed.source, parsed.outdir
        count = record(*places, rig.inputs, device, packed=parsed.pack, again=parsed.replace)
    print(f"recorded {count} launches in {parsed.outdir}")
    return 0
