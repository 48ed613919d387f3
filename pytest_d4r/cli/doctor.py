"""`d4r doctor`."""

import argparse
from dataclasses import asdict

from pytest_d4r.cli.arguments import add_json_flag, add_settings, print_json, settings_of
from pytest_d4r.replay.doctor import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "zluda", "rocm", "switches", "cache_dir")
    add_json_flag(parser)


def run(parsed: argparse.Namespace) -> int:
    checks = []
    for check in examine(settings_of(parsed)):
        checks.append(check)
        if not parsed.json:
            lines = [f"{check.subject}: {check.detail}", *[f"fix: {check.fix}"] * bool(check.fix)]
            print(f"{check.state:8}" + "\n".join(lines).replace("\n", "\n" + " " * 8), flush=True)
    if parsed.json:
        print_json({"checks": list(map(asdict, checks))})
    return int(any(check.state == "broken" for check in checks))
