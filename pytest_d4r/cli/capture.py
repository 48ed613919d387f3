"""`d4r capture OUTDIR -- PROGRAM ARGS…`."""

import argparse
import math

from pytest_d4r.cli.commands import path
from pytest_d4r.devices.emulator.hip.environment import runnable_gpu
from pytest_d4r.errors import UsageError
from pytest_d4r.intercept.capturing import capture_program
from pytest_d4r.intercept.recorder import MEGABYTE, Wanted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "d4r capture [options] OUTDIR -- PROGRAM [ARGS...]"
    add = parser.add_argument
    add("outdir", type=path, metavar="OUTDIR", help="a new or empty folder")
    # With "+", argparse would also drop a `--` that is meant for the program.
    add("command", nargs=argparse.PARSER, metavar="PROGRAM", help="with its arguments, after --")
    add("--kernel", action="append", metavar="NAME", help="a part of a name, or a pattern with *")
    add("--skip", type=int, default=0, metavar="N", help="leave out the first N matching launches")
    add("--limit", type=int, metavar="N", help="keep at most N launches")
    add(
        "--max-mb",
        type=float,
        default=Wanted.most_bytes // MEGABYTE,
        metavar="N",
        help="the largest size of the capture (default: %(default)s)",
    )
    add("--emulate", metavar="GFX", help="run it through ZLUDA on an emulated gfx1100 or gfx1201")
    add("--zluda", metavar="PATH_OR_NAME", help="the build for --emulate")


def run(parsed: argparse.Namespace) -> int:
    if parsed.skip < 0:
        raise UsageError("--skip must be 0 or more")
    if parsed.limit is not None and parsed.limit < 1:
        raise UsageError("--limit must be 1 or more")
    if not 0 < parsed.max_mb < math.inf:
        raise UsageError("--max-mb must be a number above 0")
    wanted = Wanted(
        kernels=tuple(parsed.kernel or ()),
        skip=parsed.skip,
        limit=parsed.limit,
        most_bytes=round(parsed.max_mb * MEGABYTE),
    )
    command = parsed.command[1:] if parsed.command[0] == "--" else parsed.command
    if parsed.emulate is None:
        if parsed.zluda is not None:
            raise UsageError("--zluda is for --emulate. Without it, the program finds its driver.")
        return capture_program(parsed.outdir, command, wanted)
    from pytest_d4r.intercept.hip_relay import program_environment

    gpu = runnable_gpu(parsed.emulate, "--emulate")
    return capture_program(parsed.outdir, command, wanted, program_environment(gpu, parsed.zluda))
