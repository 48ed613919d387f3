"""One test's examination, in pytest's terms. It carries the verdict, and decides nothing."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import pytest

from pytest_d4r.devices.protocol import LoadedModule
from pytest_d4r.judge.outcome import Verdict, outcome
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.words import Outcome
from pytest_d4r.model import Launch
from pytest_d4r.plugin.carrying import exception_for, failed_by_own_check, pytest_outcome, show_once
from pytest_d4r.run.examination import Examination
from pytest_d4r.run.replay import Replay
from pytest_d4r.run.results import result_of

ATTEMPT = pytest.StashKey["Attempt"]()


class Attempt:
    def __init__(self, item: pytest.Item, examination: Examination, test: str) -> None:
        """`test` names the user's test for the rerun command. It is empty for the built-in one."""
        self.examination = examination
        self.verdict: Verdict | None = None
        self.new_envelope: tuple[str, str] | None = None  # its name and text
        self.stopped: BaseException | None = None  # what ended the test early
        self._error: BaseException | None = None  # what the test raised
        self._item = item
        self._test = test
        self._timer: Any = None  # pytest-timeout's settings

    def note_timer(self, settings: Any) -> None:
        self._timer = settings
        self.examination.time_limit = settings.timeout

    @contextmanager
    def timer_paused(self) -> Iterator[None]:
        """pytest-timeout's thread method ends the whole run, so the device keeps the limit."""
        if not self._timer:
            yield
            return
        hook = self._item.config.hook
        hook.pytest_timeout_cancel_timer(item=self._item)
        try:
            yield
        finally:
            hook.pytest_timeout_set_timer(item=self._item, settings=self._timer)

    def launch(self) -> Launch:
        return self.examination.launch or self._stop()

    def loaded(self) -> LoadedModule:
        return self.examination.loaded or self._stop()

    def replayed(self) -> Replay:
        with self.timer_paused():
            replayed = self.examination.replayed
        return replayed or self._stop()

    def judge(self) -> bool:
        """Whether the launch passes. A skip or an expected failure ends the test here."""
        verdict = self._reach_verdict()
        if verdict.outcome in (Outcome.SKIP, Outcome.XFAIL):
            self._stop()
        return verdict.outcome is Outcome.PASS

    def _reach_verdict(self) -> Verdict:
        if not self.verdict:
            examination = self.examination
            with self.timer_paused():
                self.verdict = outcome(examination.evidence)
            if blessed := self.verdict.blessed:
                envelopes = examination.session.envelopes
                profile = examination.device.profile
                self.new_envelope = envelopes.revised(self.launch(), profile, blessed)
        return self.verdict

    def _stop(self) -> NoReturn:
        self._reach_verdict()
        self.stopped = exception_for(self._result())
        raise self.stopped from None

    def _result(self) -> Result:
        return result_of(self.examination, self.verdict, self._test)

    def complete(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> Result:
        """The test's result. A failing verdict takes the place of the assert's own message."""
        result = replace(self._result(), outcome=pytest_outcome(report), test=report.nodeid)
        if not report.failed:
            return result
        error = call.excinfo.value if call.excinfo else None
        self._error = error
        is_ours = error is self.stopped or isinstance(error, AssertionError)
        if self.verdict and self.verdict.outcome is Outcome.FAIL and is_ours:
            show_once(self._item, report, result)
            return result
        return failed_by_own_check(result, call, report)

    def release(self) -> None:
        """Reports and tracebacks keep this object to the end of the run, so it drops the data."""
        del self.examination
        self.stopped = None
        if self._error and not self._test:
            # Or the built-in test's frames would hold its outputs until a full garbage collection.
            traceback.clear_frames(self._error.__traceback__)
            for frame, _line in traceback.walk_tb(self._error.__traceback__):
                _ = frame.f_locals  # before Python 3.13 this is a copy, which only reading renews
        self._error = None
