"""The settings as options of the `d4r` command, without the `d4r-` prefix."""

import argparse
import json
from pathlib import Path
from typing import Any

from pytest_d4r.report.documents import spell_infinities
from pytest_d4r.run.options import OPTIONS, Options, anchor, grouped
from pytest_d4r.support.files import user_path

DEVICE = ("device", "zluda", "rocm", "switches", "timeout", "compile_timeout")
SUPPLIES = ("modules", "ptx", "facts", "tex", "zero_stand_ins", "ignore", "pad")
SELECTION = ("capture", "recipe", "suite", "kernel", "frame")
BUILDS = ("compiler", "arch", "ptx_version", "cache_dir", "show_commands")


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    for title, members in grouped(names).items():
        group = parser.add_argument_group(f"to {title}")
        for option in members:
            # Error messages name pytest's spelling, so that one works here too.
            flags = f"--{option.dashed}", f"--d4r-{option.dashed}"
            shared: dict[str, Any] = {"dest": f"d4r_{option.name}", "help": option.help}
            if option.kind == "flag":
                group.add_argument(*flags, action="store_true", default=None, **shared)
            else:
                action = "append" if option.repeats else "store"
                group.add_argument(*flags, action=action, metavar=option.metavar, **shared)


def settings_of(parsed: argparse.Namespace) -> Options:
    here = Path.cwd()
    root = next(
        (each for each in (here, *here.parents) if (each / "pyproject.toml").is_file()), here
    )
    typed = typed_settings(parsed)
    plain = {name: anchor(OPTIONS[name], value, here) for name, value in typed.items()}
    return Options.from_plain(root, plain)


def typed_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(parsed, f"d4r_{name}", None) for name in OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def path(text: str) -> Path:
    return user_path(text, Path.cwd())


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(document: dict[str, Any]) -> None:
    text = json.dumps(spell_infinities({"version": 1, **document}), indent=1, default=str)
    print(text.replace("##", "#\\u0023"))  # the same string to a parser, and no command to CI
