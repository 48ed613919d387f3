"""One item's trial, in pytest's terms: failures, skips and what its report carries."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from pytest_d4r.compare.direction import Direction
from pytest_d4r.compare.verdict import State
from pytest_d4r.devices.protocol import LoadedModule
from pytest_d4r.errors import D4rError
from pytest_d4r.launch import Launch
from pytest_d4r.replay.replay import Replay
from pytest_d4r.replay.trial import Bless, Trial
from pytest_d4r.report.text import failure_text, printable

STATE = pytest.StashKey["ItemState"]()


class ItemState:
    def __init__(self, trial: Trial, bless: Bless) -> None:
        self.trial = trial
        self.replayed: Replay | None = None
        self.is_checked = False
        self.stopped: BaseException | None = None  # what ended the item early
        self._bless = bless
        self._limit = 0.0
        self._timer: tuple[pytest.Item, Any] | None = None

    def note_timer(self, item: pytest.Item, settings: Any) -> None:
        self._timer, self._limit = (item, settings), settings.timeout

    @contextmanager
    def _keeping_the_limit(self) -> Iterator[None]:
        """pytest-timeout's thread method ends the whole run, so a device keeps its limit for it."""
        if not self._timer:
            yield
            return
        item, settings = self._timer
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)

    def launch(self) -> Launch:
        with self._reporting():
            return self.trial.case.load(self.trial.device)

    def module(self, launch: Launch) -> LoadedModule:
        with self._reporting():
            return self.trial.device.load(launch.module, launch.kernel)

    def replay(self, launch: Launch) -> Replay:
        with self._keeping_the_limit(), self._reporting():
            self.replayed = self.trial.replay(launch, self._limit)
            return self.replayed

    def check(self) -> None:
        """Reaches the verdict. It returns if `==` can answer, with True or False."""
        if self.is_checked:
            return
        assert self.replayed
        with self._keeping_the_limit(), self._reporting():
            self.trial.check(self.replayed, self._bless, self._limit)
        self.is_checked = True
        result = self.trial.result
        if result.state == State.EMPTY and not Direction(result.direction or "same").blocks:
            pytest.skip(f"empty: {result.reasons[0]}")
        # While updating, syrupy would take a False for a snapshot to write.
        if not self.trial.passed and (self._bless != Bless.NEVER or result.direction):
            self._stop()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
            return
        except D4rError as error:
            self.trial.fail(error, self._limit)
        self._stop()

    def _stop(self) -> NoReturn:
        result = self.trial.result
        if result.direction == Direction.NOT_COMPARED:
            self.stopped = pytest.xfail.Exception(printable(f"not compared: {result.reasons[0]}"))
        else:
            self.stopped = pytest.fail.Exception(failure_text(result), pytrace=False)
        raise self.stopped

    def explain(
        self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Puts the whole verdict in place of an assertion's message, which pytest cuts short."""
        outside = self.is_checked and not self.trial.passed
        if (
            outside
            and report.failed
            and call.excinfo
            and call.excinfo.errisinstance(AssertionError)
        ):
            with pytest.raises(pytest.fail.Exception) as failure:
                self._stop()
            report.longrepr = item.repr_failure(failure)

    def release(self) -> None:
        self.replayed = self.stopped = self.trial.launch = None

    def payload(self, report: pytest.TestReport) -> dict[str, Any]:
        """What the controller needs. Only it writes snapshots and reports."""
        outcome = "xfailed" if hasattr(report, "wasxfail") and report.skipped else report.outcome
        trial, snapshot = self.trial, self.trial.snapshot
        payload: dict[str, Any] = {
            "result": replace(trial.result, outcome=outcome, test=report.nodeid).to_plain(),
            "device": trial.device.describe(),
            "is_overridden": bool(trial.device.override(trial.case.kernel)),
        }
        if snapshot.wanted != snapshot.stored:
            payload["snapshot"] = (snapshot.name, snapshot.wanted)
        if trial.rig.settings.html and self.replayed and self.replayed.comparison.differences:
            from pytest_d4r.report.pictures import pictures

            payload["pictures"] = pictures(self.replayed.comparison, self.replayed.outputs)

        return payload
