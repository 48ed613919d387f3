"""What the command line and the ini file ask of a pytest run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.judge.rules import Asked, Bless, Supply
from pytest_d4r.plugin import options
from pytest_d4r.run.options import OPTIONS, REPORTS, Options
from pytest_d4r.run.supplies import (
    asked_offsets,
    asked_supplies,
    refuse_compiler_options,
    refuse_replay_options,
)

# Options that mean nothing unless a launch is replayed, and those that also need our verdict.
_NEED_VERDICTS = ("against", "known_failures", "strict", "force_update", "prune")
_NAME_LAUNCHES = (*options.SOURCES, "kernel", "frame", "shard", "prune")
_SHAPE_A_REPLAY = ("kernel", "frame", "shard", "ptx", "work", "repeat", "races", "time")
_NEED_LAUNCHES = (*options.SOURCES, *_NEED_VERDICTS, *_SHAPE_A_REPLAY, *REPORTS)


@dataclass(frozen=True)
class Request:
    values: dict[str, Any]  # the settings, as plain data that workers can be sent
    root: Path
    asked: Asked
    bless: Bless
    is_standalone: bool  # whether the built-in test is the only one
    offers_built_in: bool

    @property
    def is_blessing(self) -> bool:
        return self.bless is not Bless.NEVER

    def to_plain(self) -> dict[str, Any]:
        return {
            "values": self.values,
            "root": str(self.root),
            "is_standalone": self.is_standalone,
            "offers_built_in": self.offers_built_in,
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any], config: pytest.Config) -> "Request":
        """For a worker, which does not conclude the run and needs only to know of a gate."""
        asked = Asked(gate=bool(plain["values"].get("against")))
        fields: dict[str, Any] = plain | {"root": Path(plain["root"])}
        return cls(**fields, asked=asked, bless=_bless(config))

    @classmethod
    def read(cls, config: pytest.Config) -> "Request":
        given = options.given_values(config)
        values = options.plain_settings(config)
        has_test_paths = config.args_source == pytest.Config.ArgsSource.ARGS
        if values.get("compile_only") and has_test_paths:
            raise UsageError("--d4r-compile-only runs no tests of yours, so it takes no test path")
        replaces_tests = options.names_sources(config) or bool(values.get("compile_only"))
        is_standalone = replaces_tests and not has_test_paths
        if not is_standalone:
            values["facts"] = [*_facts_beside_tests(config), *values.get("facts", [])]
        asked = _asked(config, given, values)
        has_sources = any(values.get(name) for name in options.SOURCES)
        # Launches in the ini file wait for a test of the user's, unless the run is about them.
        has_test_places = config.args_source != pytest.Config.ArgsSource.INVOCATION_DIR
        is_about_launches = bool(asked.anything or asked.comparison) and not has_test_paths
        offers_built_in = has_sources and (asked.gate or is_about_launches or not has_test_places)
        bless = _bless(config)
        return cls(values, config.rootpath, asked, bless, is_standalone, offers_built_in)

    def refuse_idle_options(self, config: pytest.Config) -> None:
        """Those that the options alone show to have no effect."""
        options.refuse_repeats(config)
        typed = options.typed_names(config)
        if "psnr_floor" in typed and not self.is_blessing:
            raise UsageError("--d4r-psnr-floor has no effect without --snapshot-update")
        if self.asked.compile_only:
            refuse_replay_options(typed, _typed_facts(config))
            if self.is_blessing:
                raise UsageError("--snapshot-update has no effect with --d4r-compile-only")
        if self.is_standalone:
            self.refuse_idle_compiler(config)

    def refuse_idle_compiler(self, config: pytest.Config) -> None:
        """For a run in which no test uses `d4r_kernel`."""
        settings = Options.from_plain(self.root, self.values)
        refuse_compiler_options(settings, options.typed_names(config))


def _asked(config: pytest.Config, given: dict[str, Any], values: dict[str, Any]) -> Asked:
    is_gate = bool(values.get("against"))
    is_compile_only = bool(values.get("compile_only"))
    # An ini file's report, say, holds for the runs that replay. Its gate holds for every run.
    demanding = {*given, "against"} if is_gate else set(given)
    return Asked(
        anything=_first_flag(options.typed_names(config)),
        comparison=_first_flag([name for name in _NEED_LAUNCHES if name in demanding]),
        launches=_first_flag([name for name in _NAME_LAUNCHES if name in given]),
        edit=_first_flag(["ptx"] if "ptx" in given else []),
        verdicts=_first_flag([name for name in _NEED_VERDICTS if name in demanding]),
        gate=is_gate,
        validation=_first_flag([name for name in ("native", "texture") if name in given]),
        compile_only=is_compile_only,
        pruning=bool(values.get("prune")),
        offsets=() if is_compile_only else _offsets(config, values),
        supplies=() if is_compile_only else _supplies(config, values),
        ini_sources=options.ini_sources(config),
    )


def _offsets(config: pytest.Config, values: dict[str, Any]) -> tuple[str, ...]:
    # The ini file's offsets are those of its own captures, which a typed source replaces.
    if not set(options.SOURCES).isdisjoint(options.typed_names(config)):
        values = {name: options.typed_values(config, name) for name in ("ignore", "tex")}
    return asked_offsets(values.get("ignore", []), values.get("tex", []))


def _supplies(config: pytest.Config, values: dict[str, Any]) -> tuple[Supply, ...]:
    settings = Options.from_plain(config.rootpath, values)
    return asked_supplies(settings, options.typed_names(config), _typed_facts(config))


def _typed_facts(config: pytest.Config) -> list[Path]:
    return [Path(text) for text in options.typed_values(config, "facts")]


def _flag(name: str) -> str:
    return f"--d4r-{OPTIONS[name].dashed}"


def _first_flag(names: list[str]) -> str:
    return _flag(names[0]) if names else ""


def _bless(config: pytest.Config) -> Bless:
    if config.getoption("update_snapshots", False):
        return Bless.ALWAYS
    return Bless.NEW if config.getoption("update_new_snapshots_only", False) else Bless.NEVER


def _facts_beside_tests(config: pytest.Config) -> list[str]:
    found = []
    for argument in config.args:
        test = config.invocation_params.dir / argument.partition("::")[0]
        facts = (test if test.is_dir() else test.parent) / "d4r.toml"
        if facts.is_file():
            found.append(str(facts))
    return found
