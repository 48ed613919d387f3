"""`d4r unpack PACK OUTDIR`."""

import argparse

from pytest_d4r.cli.commands import path
from pytest_d4r.errors import UsageError
from pytest_d4r.sources.capture.folder import absent_path
from pytest_d4r.sources.capture.packing import unpack
from pytest_d4r.sources.capture.store import PACK_NAME
from pytest_d4r.sources.pack.reader import PackStore
from pytest_d4r.support.outputs import refuse_inside
from pytest_d4r.support.text import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pack", type=path, help=f"a pack, or the folder that holds {PACK_NAME}")
    parser.add_argument("outdir", type=path, help="a new folder for its files")


def run(parsed: argparse.Namespace) -> int:
    if not parsed.pack.exists():
        raise absent_path(parsed.pack)
    packed = parsed.pack / PACK_NAME if parsed.pack.is_dir() else parsed.pack
    if not packed.is_file():
        raise UsageError(f"{parsed.pack} is not a pack, nor a folder that holds {PACK_NAME}.")
    refuse_inside(parsed.outdir, [parsed.pack], "OUTDIR")
    totals = unpack(PackStore(packed), parsed.outdir)
    files = counted(totals.files, "file")
    print(f"unpacked {files} ({counted(totals.size, 'byte')}) in {parsed.outdir}")
    return 0
