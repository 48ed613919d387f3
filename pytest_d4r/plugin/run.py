"""A pytest run that uses us: its settings, its rig, and how both reach the workers."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.plugin import options
from pytest_d4r.settings import Settings
from pytest_d4r.support import progress

if TYPE_CHECKING:
    from pytest_d4r.plugin.item_state import ItemState
    from pytest_d4r.replay.devices import OpenDevice
    from pytest_d4r.replay.preparation import Preparation
    from pytest_d4r.replay.rig import Rig
    from pytest_d4r.zluda.discovery import Zluda
    from pytest_d4r.zluda.precompile import ModuleOutcome
    from pytest_d4r.zluda.switches import Switches

_RUN = pytest.StashKey["Run"]()

_ONE_LINE_AT_A_TIME = threading.Lock()


def activate(config: pytest.Config) -> "Run":
    if _RUN not in config.stash:
        from pytest_d4r.plugin.collection import Collection
        from pytest_d4r.plugin.items import ItemHooks
        from pytest_d4r.plugin.summary import Summary

        with usage_errors():
            run = config.stash[_RUN] = Run(config)
        for plugin in (
            run,
            Collection(run),
            ItemHooks(run),
            *([] if run.is_worker else [Summary(run)]),
        ):
            config.pluginmanager.register(plugin)
        config.add_cleanup(progress.redirect(partial(_show_progress, config)))
    return config.stash[_RUN]


def _show_progress(config: pytest.Config, line: str) -> None:
    capture = config.pluginmanager.get_plugin("capturemanager")
    with _ONE_LINE_AT_A_TIME, capture.global_and_fixture_disabled() if capture else nullcontext():
        print(line, file=sys.stderr, flush=True)


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except D4rError as error:
        raise pytest.UsageError(str(error)) from None


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_worker = hasattr(config, "workerinput")
        self.is_asked = options.is_asked(config)
        self.header: list[str] = []
        self.shown: list[str] = []  # what of it was known in time for pytest's header
        self.sent: dict[str, Any] = getattr(config, "workerinput", {}).get("d4r", {})
        self.plain = self.sent.get("settings") or self._own_settings()
        self.settings = Settings.from_plain(
            Path(self.sent.get("root", config.rootpath)), self.plain
        )
        self.is_standalone = (
            options.names_sources(config) and config.args_source != pytest.Config.ArgsSource.ARGS
        )
        self.is_standalone = self.sent.get("standalone", self.is_standalone)
        # With launches in the ini file and no place named for tests, there may be no test for them.
        self.may_need_built_in: bool = self.sent.get(
            "built_in",
            options.is_configured(config)
            and config.args_source == pytest.Config.ArgsSource.INVOCATION_DIR,
        )
        self._needed: list[pytest.Item] = []
        if self.is_standalone:
            config.args = []
        if self.settings.against and config.getoption("update_snapshots", False):
            raise UsageError("--d4r-against uses no snapshots, so it cannot update them")

    def _own_settings(self) -> dict[str, Any]:
        plain = options.plain_settings(self.config)
        tests = [
            self.config.invocation_params.dir / arg.partition("::")[0] for arg in self.config.args
        ]
        if self.config.args_source == pytest.Config.ArgsSource.ARGS or not options.names_sources(
            self.config
        ):
            beside = [(test if test.is_dir() else test.parent) / "d4r.toml" for test in tests]
            plain["facts"] = [*map(str, filter(Path.is_file, beside)), *plain.get("facts", [])]
        return plain

    @property
    def only_collects(self) -> bool:
        modes = ("collectonly", "setupplan", "showfixtures", "show_fixtures_per_test")
        return any(self.config.getoption(mode, False) for mode in modes)

    @cached_property
    def rig(self) -> "Rig":
        from pytest_d4r.replay.rig import Rig
        from pytest_d4r.replay.snapshots import Snapshots

        worker = getattr(self.config, "workerinput", {}).get("workerid", "").removeprefix("gw")
        rig = Rig(self.settings, int(worker) if worker.isdigit() else None)
        if "snapshots" in self.sent:
            rig.snapshots = Snapshots(self.settings.snapshot_folder, self.sent["snapshots"])
        return rig

    @cached_property
    def preparation(self) -> "Preparation":
        from pytest_d4r.replay.preparation import Preparation

        run_id = getattr(self.config, "workerinput", {}).get("testrunuid", "")
        return Preparation(self.rig, run_id)

    def zluda(self) -> "Zluda":
        with _failing():
            return self.preparation.zluda()

    def native_folder(self) -> Path:
        with _failing():
            return self.preparation.native_folder()

    def device(self, switches: "Switches | None") -> "OpenDevice":
        """A device that cannot open ends the run: nothing may stand in for it."""
        try:
            return self.preparation.device(switches)
        except D4rError as error:
            if not self.is_worker:
                raise pytest.UsageError(str(error)) from None
            self.config.workeroutput["d4r_usage_error"] = str(error)  # type: ignore[attr-defined]
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)

    def precompiled(self, device: "OpenDevice") -> "list[ModuleOutcome]":
        with _failing():
            return self.preparation.precompiled(device, filter(None, map(case_of, self._needed)))

    def state(self, item: pytest.Item) -> "ItemState":
        from pytest_d4r.plugin.item_state import STATE

        if STATE not in item.stash:
            pytest.fail("d4r_launch must be a parameter of the test or its fixtures", pytrace=False)
        return item.stash[STATE]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if not self._lets_workers_start_first:
            self._check_and_open()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        if not self._lets_workers_start_first:
            return
        try:
            self._check_and_open()
        except pytest.UsageError:
            self.config.option.no_summary = True  # or syrupy warns of workers that never ran
            raise
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and terminal.showheader and self.header:
            terminal.write("".join(f"\n{line}" for line in self.pytest_report_header()) + "\n")

    @property
    def _lets_workers_start_first(self) -> bool:
        """With `auto`, one choice must be made here for all of them."""
        settings = self.settings
        is_named = settings.device != "auto" or bool(settings.zluda)
        has_workers = bool(self.config.getoption("tx", None))
        return is_named and has_workers and not (settings.install or settings.texture)

    def _check_and_open(self) -> None:
        """Finds usage errors before any item runs."""
        places = self.config.getoption("tx", None) or []
        are_local = all(each.startswith("popen") for each in places)
        if self.is_worker or not (self.is_asked and are_local):
            return
        with usage_errors():
            if self.settings.capture or self.settings.recipe:
                self.header += self.rig.selection.remarks
            for switches in () if self.only_collects else self.rig.switch_sets:
                self.header += self._describe(self.preparation.device(switches))
        if places:
            self.rig.close()  # the workers open their own

    def _describe(self, device: "OpenDevice") -> list[str]:
        # So that no worker makes another choice.
        self.plain["device"] = device.name
        baseline = self.rig.baseline(device)
        return device.describe() + [
            f"baseline {line}" for line in (baseline.describe() if baseline else [])
        ]

    def pytest_report_header(self) -> list[str]:
        self.shown = list(dict.fromkeys(self.header))
        return [f"d4r {line}" for line in self.shown]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        from pytest_d4r.support.snapshot_files import read_snapshot_files

        node.workerinput["d4r"] = {
            "settings": self.plain,
            "root": str(self.settings.root),
            "standalone": self.is_standalone,
            "built_in": self.may_need_built_in,
            "snapshots": read_snapshot_files(self.settings.snapshot_folder),
        }

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._needed = session.items

    def pytest_unconfigure(self) -> None:
        if "rig" in vars(self):
            self.rig.close()


def case_of(item: pytest.Item) -> Any:
    """The item's case, if it has one."""
    case = getattr(getattr(item, "callspec", None), "params", {}).get("d4r_launch")
    return case if hasattr(case, "frame") else None


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except D4rError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
