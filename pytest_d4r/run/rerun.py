"""The command that runs one launch again."""

import os
from dataclasses import replace
from pathlib import Path

from pytest_d4r.run.cases import CALL, Case
from pytest_d4r.run.device import Side
from pytest_d4r.run.options import Options
from pytest_d4r.support.processes import command_line
from pytest_d4r.support.sources import is_source
from pytest_d4r.support.suites import suite_path

# A bare word after these may be a device's, an install's or a compiler's name.
_NAME_OR_PATH = ("--d4r-zluda=", "--d4r-against=", "--d4r-compiler=")


def rerun_command(case: Case, device: Side, settings: Options, test: str = "") -> str:
    """It is made of options, since pytest cannot be given the built-in test's id."""
    words = ["pytest", test] if test else ["pytest"]
    if case.option != CALL:
        words.append(source_option(case.option, case.source, settings))
        words.append(f"--d4r-kernel={case.kernel}")
        words.append(f"--d4r-frame={case.frame}")
    words += device.arguments()
    if settings.zluda and not device.zluda:  # it names the baseline's build
        words.append(f"--d4r-zluda={settings.zluda}")
    # Options that serve only other launches would be refused.
    if not case.edited:
        settings = replace(settings, ptx=None)
    if is_source(settings.against) and not case.baseline_edited:
        settings = replace(settings, against="", max_slowdown=0)
    if case.is_captured and not settings.compiles_a_side:
        settings = replace(settings, compiler="", arch="", ptx_version="")
    return portable_command(words + settings.arguments(), settings.root)


def source_option(option: str, source: Path, settings: Options) -> str:
    for name in settings.suite:
        if suite_path(name) == source:
            return f"--d4r-suite={name}"
    return f"--d4r-{option}={source}"


def portable_command(words: list[str], root: Path) -> str:
    """In a run from the project's root, with relative paths, so that it works in any checkout."""
    if root != Path.cwd() or root == root.parent:
        return command_line(words)
    return command_line([_relative(word, f"{root}{os.sep}") for word in words])


def _relative(word: str, prefix: str) -> str:
    if word.startswith(prefix):
        inside = word.removeprefix(prefix)
        return f"./{inside}" if inside.startswith("-") else inside
    head, found, inside = word.partition(f"={prefix}")
    if not found:
        return word
    needs_dot = word.startswith(_NAME_OR_PATH) or inside.startswith("~")
    inside = inside.replace(f"={prefix}", "=").replace(os.sep, "/")
    return f"{head}=./{inside}" if needs_dot else f"{head}={inside}"
