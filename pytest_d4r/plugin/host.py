"""Holds a pytest process's `Plan` and `Session`, and turns their errors into pytest's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin.request import Request
from pytest_d4r.run.options import Options
from pytest_d4r.support.text import printable

if TYPE_CHECKING:
    from pytest_d4r.judge.result import Result
    from pytest_d4r.run.cases import Case
    from pytest_d4r.run.device import Side
    from pytest_d4r.run.plan import Plan
    from pytest_d4r.run.session import Session
    from pytest_d4r.zluda.precompile import ModuleOutcome
    from pytest_d4r.zluda.switches import Switches

MODES_THAT_RUN_NOTHING = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")


def only_collects(config: pytest.Config) -> bool:
    return any(config.getoption(mode, False) for mode in MODES_THAT_RUN_NOTHING)


class Compiles(Protocol):
    """What the controller's hooks need of a compile-only run."""

    def header(self) -> list[str]: ...

    def unjudged(self, test: str) -> "Result | None": ...


class Host:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self._from_controller: dict[str, Any] = getattr(config, "workerinput", {})
        self.is_worker = bool(self._from_controller)
        self.only_collects = only_collects(config)
        if sent := self._from_controller.get("d4r"):
            self.request = Request.from_plain(sent["request"], config)
        else:
            self.request = Request.read(config)
        self.settings = Options.from_plain(self.request.root, self.request.values)
        self.usage_error = ""  # what ended the run
        # Until the tests are collected, any of the user's may want a fixture.
        self.needs_build = not self.request.is_standalone
        self.item: pytest.Item | None = None  # the test that is running
        self.needed_cases: list[Case] = []
        self.compiles: Compiles | None = None  # in a compile-only run

    @cached_property
    def plan(self) -> "Plan":
        from pytest_d4r.run.plan import Plan

        return Plan.of(self.settings, self.request.bless)

    @cached_property
    def session(self) -> "Session":
        from pytest_d4r.run.session import Session

        number = self._from_controller.get("workerid", "").removeprefix("gw")
        return Session(
            self.plan,
            worker=int(number) if number.isdigit() else None,
            run_id=self._from_controller.get("testrunuid", ""),
            envelope_texts=self._from_controller.get("d4r", {}).get("envelopes"),
        )

    @property
    def worker_specs(self) -> list[str]:
        """How xdist is to start each worker. Empty if there are none."""
        return self.config.getoption("tx", None) or []

    @property
    def has_remote_workers(self) -> bool:
        return not all(spec.startswith("popen") for spec in self.worker_specs)

    @property
    def reports_a_shard(self) -> bool:
        return bool(self.settings.json and self.settings.shard)

    @cached_property
    def launches_digest(self) -> str:
        """It reads every input, so a controller takes it once for the workers on its machine."""
        from pytest_d4r.run.run_identity import launches_digest

        sent: str = self._from_controller.get("d4r", {}).get("launches_digest", "")
        return sent or launches_digest(self.plan)

    @contextmanager
    def ending_the_run(self, *, exits: bool = False) -> Iterator[None]:
        """An error in this block is a usage error, and no test runs after it.

        Inside a test, pytest would take a usage error for that test's failure, so pass `exits`.
        """
        try:
            yield
        except D4rError as error:
            self.usage_error = printable(str(error))
            if self.is_worker:
                self.config.workeroutput["d4r_usage_error"] = self.usage_error  # type: ignore[attr-defined]
            elif not exits:
                raise pytest.UsageError(self.usage_error) from None
            pytest.exit(self.usage_error, pytest.ExitCode.USAGE_ERROR)

    def sides(self, switches: "Switches | None") -> "list[Side]":
        """The candidate, and any baseline. One that cannot open ends the run."""
        from pytest_d4r.run.idle import refuse_idle_options

        with self.ending_the_run():
            _ = self.session.known_failures  # a damaged list ends the run too
            sides = self.session.sides(switches)
            refuse_idle_options(self.settings, sides, needs_build=self.needs_build)
        return sides

    def describe(self, candidate: "Side") -> list[str]:
        lines = candidate.describe()
        if baseline := self.session.baseline(candidate):
            lines += [f"baseline {line}" for line in baseline.describe()]
        return lines

    def precompiled(self, device: "Side") -> "list[ModuleOutcome]":
        return self.session.precompiled(device, self.needed_cases)

    @property
    def picking(self) -> str:
        """The options of pytest's own that leave tests out."""
        names = ("keyword", "markexpr", "deselect", "lf", "stepwise")
        return repr([self.config.getoption(name, None) or "" for name in names])

    def destinations(self) -> dict[str, Path]:
        """All that the run may write beside its reports, by option."""
        settings = self.settings
        named = {
            "--d4r-work": settings.work,
            "--d4r-cache-dir": settings.cache_dir,
            "--d4r-cache-home": settings.cache_home,
        }
        if self.request.is_blessing:
            named["--d4r-snapshots"] = settings.snapshot_folder
        return {option: path for option, path in named.items() if path}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.item = item

    def pytest_unconfigure(self) -> None:
        if "session" in vars(self):  # asking for it would open one
            self.session.close()
