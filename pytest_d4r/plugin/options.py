"""The settings as pytest options and ini keys."""

from pathlib import Path
from typing import Any

import pytest

from pytest_d4r.settings import OPTIONS, Option, anchor

_SOURCES = ("capture", "recipe")


def register(parser: pytest.Parser) -> None:
    group = parser.getgroup("d4r", "replaying CUDA launches (pytest-d4r)")
    for option in OPTIONS.values():
        flag, key = f"--d4r-{option.dashed}", f"d4r_{option.name}"
        if option.kind == "flag":
            group.addoption(flag, action="store_true", default=None, help=option.help)
        else:
            action = "append" if option.repeats else "store"
            group.addoption(flag, action=action, metavar=option.metavar, help=option.help)
        parser.addini(key, f"default for {flag}", _ini_type(option), default=None)


def _ini_type(option: Option) -> Any:
    kinds = {"flag": "bool", "int": "int", "float": "float"}
    return "linelist" if option.repeats else kinds.get(option.kind, "string")


def refuse_spaced_paths(args: list[str]) -> None:
    """pytest would search such a path for its rootdir, and load configuration from a capture."""
    flags = {f"--d4r-{option.dashed}": option for option in OPTIONS.values()}
    for word, following in zip(args, [*args[1:], "PATH"], strict=False):
        kind = flags[word].kind if word in flags else ""
        if kind == "path" or (kind == "place" and Path(following).exists()):
            raise pytest.UsageError(
                f"write {word}={following}, with `=`. After a space, pytest takes the path for "
                "a test path, and loses your project's configuration."
            )


def _typed_values(config: pytest.Config) -> dict[str, Any]:
    values = {name: config.getoption(f"d4r_{name}") for name in OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def _ini_values(config: pytest.Config) -> dict[str, Any]:
    values = {}
    for name in OPTIONS:
        try:
            values[name] = config.getini(f"d4r_{name}")
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(f"{config.inipath}: d4r_{name}: {error}") from None
    return {name: value for name, value in values.items() if value not in (None, "", [])}


def is_asked(config: pytest.Config) -> bool:
    """Whether the command line asks for replays. Sources in the ini file wait for a test."""
    return bool(_typed_values(config))


def names_sources(config: pytest.Config) -> bool:
    return any(name in _typed_values(config) for name in _SOURCES)


def is_configured(config: pytest.Config) -> bool:
    return any(name in _ini_values(config) for name in _SOURCES)


def plain_settings(config: pytest.Config) -> dict[str, Any]:
    """The command line over the ini file. A source given there replaces all of the ini's."""
    ini, typed = _ini_values(config), _typed_values(config)
    if names_sources(config):
        ini = {name: value for name, value in ini.items() if name not in _SOURCES}
    ini_folder = config.inipath.parent if config.inipath else config.rootpath
    return {
        name: anchor(OPTIONS[name], value, base)
        for values, base in ((ini, ini_folder), (typed, config.invocation_params.dir))
        for name, value in values.items()
    }
