"""One case on one device, from its replay to its result."""

import os
import shlex
import subprocess
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum, auto

from pytest_d4r.compare.direction import Direction, direction
from pytest_d4r.compare.envelope import Envelope
from pytest_d4r.compare.verdict import State, Verdict, judge, refusals
from pytest_d4r.errors import D4rError, DeviceError, UnprovenError
from pytest_d4r.launch import Launch
from pytest_d4r.replay.cases import Case
from pytest_d4r.replay.devices import OpenDevice
from pytest_d4r.replay.replay import Replay, replay
from pytest_d4r.replay.rig import Rig
from pytest_d4r.report.result import OutputResult, Result
from pytest_d4r.settings import Settings
from pytest_d4r.support.files import safe_name

_TIMING_RUNS = 5
_TIMER_NOISE = 20e-6


class Bless(Enum):
    NEVER = auto()
    NEW = auto()
    ALWAYS = auto()


class FlakyError(D4rError):
    """Replays of one launch disagree."""


@dataclass(frozen=True)
class SnapshotUse:
    name: str = ""
    stored: str = ""
    wanted: str = ""  # empty for no file


def command_line(words: list[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def rerun_command(case: Case, device: OpenDevice, settings: Settings, test: str = "") -> str:
    chosen = [f"--d4r-{case.option}={case.source}", f"--d4r-kernel={case.kernel}"]
    words = ["pytest", *filter(None, [test]), *chosen, f"--d4r-frame={case.frame}"]
    return command_line(words + device.arguments() + settings.arguments())


class Trial:
    def __init__(self, rig: Rig, case: Case, device: OpenDevice, test: str = "") -> None:
        self.rig, self.case, self.device = rig, case, device
        self.snapshot = SnapshotUse()
        self.passed = False
        self.launch: Launch | None = None
        rerun = rerun_command(case, device, rig.settings, test)
        self.result = Result(
            case.id, str(case.source), case.kernel, case.sequence, device.profile, rerun
        )

    def replay(self, launch: Launch, timeout: float = 0) -> Replay:
        self.launch = launch
        replayed = replay(launch, self.device, timeout)
        self.result = replace(
            self.result,
            notes=replayed.notes,
            outputs=tuple(map(OutputResult.of, replayed.comparison.differences)),
            compile_seconds=replayed.compile_seconds,
            kernel_seconds=replayed.kernel_seconds,
        )
        if self.rig.settings.work:
            self._keep(replayed)
        self._check_repeats(replayed, timeout)
        return replayed

    def fail(self, error: D4rError, timeout: float = 0) -> None:
        """With a baseline, an error that it has too is no news."""
        kinds = {UnprovenError: State.UNPROVEN, FlakyError: State.FLAKY}
        self._conclude(Verdict(kinds.get(type(error), State.ERROR), (str(error),)))
        if baseline := self.rig.baseline(self.device):
            moved = Direction.NOT_COMPARED
            if isinstance(error, FlakyError) or self._baseline_runs(baseline, timeout):
                moved = Direction.NEW_ERROR
            self.result = replace(self.result, direction=moved.value)

    def check(self, replayed: Replay, bless: Bless = Bless.NEVER, timeout: float = 0) -> None:
        if baseline := self.rig.baseline(self.device):
            self._gate(replayed, baseline, timeout)
            return
        launch, comparison, profile = replayed.launch, replayed.comparison, self.device.profile
        settings, snapshots = self.rig.settings, self.rig.snapshots
        name = ""
        if snapshots.may_hold(launch, profile) or (comparison.differences and bless != Bless.NEVER):
            name = snapshots.name(launch, profile)
        stored, text = snapshots.envelope(name), snapshots.texts.get(name, "")
        verdict = judge(launch, comparison, stored)
        self.snapshot = SnapshotUse(name, text, text)
        if verdict.state != State.EMPTY and (
            bless == Bless.ALWAYS or (bless == Bless.NEW and not stored)
        ):
            wanted = Envelope.around(launch, comparison, profile)
            if wanted != stored:
                refused = refusals(comparison, settings.psnr_floor, forced=settings.force_update)
                if refused:
                    verdict = Verdict(State.REGRESSED, refused)
                else:
                    self.snapshot = SnapshotUse(name, text, wanted.to_text() if wanted else "")
                    verdict = judge(launch, comparison, wanted)
        self._conclude(verdict)
        self.passed &= not (verdict.state == State.DRIFTED and settings.strict)

    def _conclude(self, verdict: Verdict) -> None:
        self.result = replace(self.result, state=verdict.state.value, reasons=verdict.reasons)
        self.passed = not verdict.state.fails

    def _baseline_runs(self, baseline: OpenDevice, timeout: float) -> bool:
        try:
            baseline.run(self.launch or self.case.load(baseline), timeout=timeout)
        except D4rError:
            return False
        return True

    def _gate(self, replayed: Replay, baseline: OpenDevice, timeout: float) -> None:
        verdict = judge(replayed.launch, replayed.comparison, None)
        try:
            old = replay(replayed.launch, baseline, timeout)
        except DeviceError as error:
            moved = Direction.NOT_COMPARED if verdict.state.fails else Direction.CLOSER
            reasons: tuple[str, ...] = (f"the baseline failed: {error}",)
        else:
            moved, reasons = direction(old.comparison, replayed.comparison)
            self.result = replace(self.result, baseline_kernel_seconds=old.kernel_seconds)
            if not moved.blocks and (slower := self._slowdown(replayed, baseline, timeout)):
                moved, reasons = Direction.SLOWER, (slower,)
        self._conclude(verdict if verdict.state == State.EMPTY else Verdict(verdict.state, reasons))
        self.result = replace(self.result, direction=moved.value)
        self.passed = not moved.blocks and moved != Direction.NOT_COMPARED

    def _slowdown(self, new: Replay, baseline: OpenDevice, timeout: float) -> str:
        if not (limit := self.rig.settings.max_slowdown):
            return ""
        # A first run pays for lazy loading, so each side gets its best of several.
        now, was = (
            min(device.run(new.launch, timeout=timeout).kernel_seconds for _ in range(_TIMING_RUNS))
            for device in (self.device, baseline)
        )
        self.result = replace(self.result, kernel_seconds=now, baseline_kernel_seconds=was)
        if now <= was * limit + _TIMER_NOISE:
            return ""
        return (
            f"it takes {now * 1e3:.3f} ms and took {was * 1e3:.3f} ms, over the limit of {limit:g}x"
        )

    def _check_repeats(self, first: Replay, timeout: float) -> None:
        if (runs := self.rig.settings.repeat) == 1:
            return
        seen = Counter([_bits(first)])
        for _ in range(runs - 1):
            self.device.close()  # wrong output can depend on the process
            seen[_bits(replay(first.launch, self.device, timeout))] += 1
        if len(seen) > 1:
            counts = ", ".join(
                f"{count} x {'a differing result' if bits else 'identical'}"
                for bits, count in seen.most_common()
            )
            raise FlakyError(f"{runs} replays in fresh workers gave {len(seen)} results: {counts}")

    def _keep(self, replayed: Replay) -> None:
        rig, case, folder = self.rig, self.case, self.rig.settings.work
        assert folder
        if len(rig.switch_sets) > 1:
            folder /= safe_name(self.device.switches.name)
        if any(other.group != case.group for other in rig.selection.cases):
            folder /= case.group
        replayed.keep(
            folder / (case.folder or f"replay-{case.sequence:06}-{safe_name(case.kernel)}")
        )


def _bits(replayed: Replay) -> tuple[tuple[str, str], ...]:
    return tuple((each.key, each.bits) for each in replayed.comparison.differences)
