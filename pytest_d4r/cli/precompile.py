"""`d4r precompile BINARY`."""

import argparse
from collections import Counter
from dataclasses import asdict

from pytest_d4r.binaries.modules import compiled_modules, module_files, read_binary
from pytest_d4r.cli.arguments import add_json_flag, add_settings, path, print_json, settings_of
from pytest_d4r.errors import InputError
from pytest_d4r.report.text import printable
from pytest_d4r.zluda.discovery import cache_database, require
from pytest_d4r.zluda.precompile import precompile
from pytest_d4r.zluda.switches import switch_sets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "binary", type=path, help="a DLL, a shared object, a fatbin, PTX, or a folder of them"
    )
    add_settings(
        parser, "zluda", "rocm", "switches", "cache_home", "cache_dir", "jobs", "compile_timeout"
    )
    add_json_flag(parser)


def run(parsed: argparse.Namespace) -> int:
    settings = settings_of(parsed)
    zluda, _ = require(settings.zluda)
    binaries = {file: read_binary(file) for file in module_files([parsed.binary])}
    modules = compiled_modules(binaries.values())
    skipped = [
        f"{file}: fatbin {n}" for file, binary in binaries.items() for n in binary.without_ptx
    ]
    if not modules:
        raise InputError(
            f"{parsed.binary} is missing, or holds no PTX ({len(skipped)} fatbins without)"
        )
    rows, lines = [], [f"skipped, as it has no PTX: {each}" for each in skipped]
    for switches in switch_sets(settings.switches, settings.root):
        outcomes = precompile(modules, zluda, switches, settings)
        cache = cache_database(zluda.cache_home(switches, settings))
        rows += [{**asdict(each), "switches": str(switches), "cache": cache} for each in outcomes]
        states = Counter(each.state for each in outcomes)
        lines += [f"failed: {each.problem}" for each in outcomes if each.problem]
        counts = ", ".join(f"{states[state]} {state}" for state in ("compiled", "cached", "failed"))
        lines.append(f"{counts}, with switches {switches}, in {cache}")
    if parsed.json:
        print_json({"library": zluda.library, "modules": rows, "skipped": skipped})
    else:
        print(printable("\n".join(lines)))
    return int(any(row["problem"] for row in rows))
