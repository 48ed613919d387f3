"""Gathers the evidence on one launch. It judges nothing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pytest_d4r.devices.protocol import LoadedModule
from pytest_d4r.errors import D4rError, UnprovenError, UsageError, machine_problem
from pytest_d4r.judge.evidence import Baseline, Evidence, Fault, Origin
from pytest_d4r.judge.movement import Movement, movements
from pytest_d4r.judge.parts import Produced
from pytest_d4r.judge.words import State
from pytest_d4r.model import Launch, Outputs
from pytest_d4r.run.baselines import ONLY_JUDGE, BaselineFailed, SameSides, baseline_launch
from pytest_d4r.run.cases import Case, NothingExpected
from pytest_d4r.run.device import Side
from pytest_d4r.run.excuses import check_excuse
from pytest_d4r.run.faults import fault_of
from pytest_d4r.run.replay import Replay, keep_outputs, replay
from pytest_d4r.run.session import Session
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.outputs import OwnedFolder
from pytest_d4r.support.text import agreeing

_TIMING_RUNS = 5
_OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"
SAME_SIDES = (
    "the baseline is the same as the candidate (library, switches, overrides and module), which "
    "proves nothing: judged against the capture alone"
)
_SHARED_EDIT = (
    "both sides ran --d4r-ptx, as their devices differ, so the edit itself was not gated. To gate "
    "it, name one device for both."
)
_UNSTEADY = (
    f"{ONLY_JUDGE}, and two runs on it differ. Look for a race with --d4r-races, or give floats "
    "that are summed in any order a tolerance."
)


class _Stopped(Exception):
    """A step failed, and its fault says how."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Examination:
    """One case on one candidate, and perhaps on a baseline.

    The fixtures take `launch`, `loaded` and `replayed` one by one. Each is None if it or an earlier
    step failed. `evidence` takes whichever steps are left.
    """

    def __init__(
        self, session: Session, case: Case, device: Side, baseline: Side | None = None
    ) -> None:
        self.session = session
        self.case = case
        self.device = device
        self.time_limit = 0.0  # for each run of the kernel; 0 for the device's own
        self.work = session.plan.settings.work  # where outputs are kept
        self.notes: tuple[str, ...] = ()
        self.fault: Fault | None = None
        self.envelope_name: str | None = None
        self.kernel_times: list[float] = []  # under --d4r-time
        self.replays: dict[str, Replay] = {}  # for pictures, by the name of each side
        self._baseline = baseline
        self._has_kept = False
        self._paths = [str(case.source)]

    @property
    def has_a_zluda_side(self) -> bool:
        return any(side and side.zluda for side in (self.device, self._baseline))

    @cached_property
    def launch(self) -> Launch | None:
        with self._noting_faults(), self._step("launch"):
            try:
                launch = self.case.launch_for(self.device, self._baseline)
            except NothingExpected as error:
                if error.launch and self.work:
                    self._keep(error.launch, self.device.run(error.launch, timeout=self.time_limit))
                raise
            self._paths.append(launch.module.origin)
            return launch
        return None

    @cached_property
    def loaded(self) -> LoadedModule | None:
        if self.launch:
            with self._noting_faults(), self._step("compile"):
                return self.device.load(self.launch.module, self.launch.kernel)
        return None

    @cached_property
    def replayed(self) -> Replay | None:
        if self.launch and self.loaded:
            with self._noting_faults(), self._step("launch"):
                replayed = replay(self.launch, self.device, self.time_limit)
                self.replays["candidate"] = replayed
                if self.work:
                    self._keep(self.launch, replayed.outputs)
                self._check_repeats(replayed)
                self._check_races(self.launch)
                self._take_times(self.launch)
                return replayed
        return None

    @cached_property
    def evidence(self) -> Evidence:
        session = self.session
        profile = self.device.profile
        evidence = Evidence(
            known=session.known_failures.find(profile, self.case.id), rules=session.plan.rules
        )
        if not self.fault and (replayed := self.replayed):
            with self._noting_faults():
                with self._step("launch"):
                    self.envelope_name = session.envelopes.possible_name(replayed.launch, profile)
                    envelope = session.envelopes.read(self.envelope_name)
                baseline = self._against_baseline(replayed)
                is_timed = baseline and not baseline.fault
                return replace(
                    evidence,
                    comparison=replayed.comparison,
                    kernel_seconds=self._time(replayed, self.device) if is_timed else 0,
                    baseline=baseline,
                    envelope=envelope,
                )
        assert self.fault
        baseline = None
        if self.fault.origin is Origin.CANDIDATE:
            with self._noting_faults():
                baseline = self._against_baseline(None)
        return replace(evidence, fault=self.fault, baseline=baseline)

    @contextmanager
    def _step(self, name: str, side: Origin = Origin.CANDIDATE) -> Iterator[None]:
        try:
            yield
        except D4rError as error:
            _forget_frames(error)
            raise _Stopped(fault_of(error, name, side, self._paths)) from None
        except (MemoryError, OSError) as error:
            if not (problem := machine_problem(error)):
                raise
            raise _Stopped(Fault(Origin.INPUT, problem, "machine")) from None

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except _Stopped as stopped:
            _forget_frames(stopped)
            self.fault = stopped.fault
            if self.work and not self._has_kept:  # or an older run's would pass for this one's
                with suppress(D4rError):
                    OwnedFolder(self._work_folder()).remove()

    def _against_baseline(self, candidate: Replay | None) -> Baseline | None:
        """None if there is none, or if it would only repeat the candidate."""
        device = self._baseline
        if not device:
            return None
        baseline = self._run_baseline(device, candidate)
        if candidate and not candidate.comparison.unallowed:  # so it needs no excuse
            return baseline
        # A launch's failure may come and go. A device remembers a compile that failed.
        if baseline and baseline.fault and baseline.fault.kind.startswith("launch"):
            if _OUT_OF_MEMORY in baseline.fault.message:
                self.device.close()  # only then, as a restart costs as much as many launches
            baseline = self._run_baseline(device, candidate)
        if baseline and baseline.fault:
            with self._step("launch", Origin.INPUT):
                check_excuse(self.case, self.device, device, baseline.fault.message)
        return baseline

    def _run_baseline(self, device: Side, candidate: Replay | None) -> Baseline | None:
        try:
            launch = self._launch_for(device)
            if not launch:
                if candidate and self.case.needs_baseline:
                    raise _unproven(SameSides())
                self._note(SAME_SIDES)
                return None
            if self._is_edit_shared(device):
                self._note(_SHARED_EDIT)
            with self._step("compile", Origin.BASELINE):
                device.load(launch.module, launch.kernel)
            with self._step("launch", Origin.BASELINE):
                old = replay(launch, device, self.time_limit)
            if self.case.needs_baseline and old.comparison.unallowed:
                raise _unproven(UnprovenError(_UNSTEADY))
            moved: tuple[Movement, ...] = ()
            if candidate:
                old_side = self._blamed(old.produced, Origin.BASELINE)
                new_side = self._blamed(candidate.produced, Origin.CANDIDATE)
                moved = movements(candidate.launch, old_side, new_side)
            seconds = self._time(old, device, Origin.BASELINE)
        except _Stopped as stopped:
            if stopped.fault.origin is not Origin.BASELINE:
                raise
            if self.case.needs_baseline:
                raise _unproven(BaselineFailed(stopped.fault.message)) from None
            return Baseline(fault=stopped.fault)
        if candidate:
            self.replays["baseline"] = old
        return Baseline(comparison=old.comparison, movements=moved, kernel_seconds=seconds)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes += (note,)

    def _is_edit_shared(self, baseline: Side) -> bool:
        case = self.case
        if not case.edited or case.baseline_edited:
            return False
        return not baseline.runs_as(self.device, case.kernel)

    def _launch_for(self, baseline: Side) -> Launch | None:
        case = self.case
        if baseline.runs_as(self.device, case.kernel) and not (case.edited or case.baseline_edited):
            return None
        with self._step("launch", Origin.BASELINE):
            # A recipe's earlier launches run on the device, and may be what the candidate failed.
            launch = self.launch or case.launch_for(baseline, baseline)
            return baseline_launch(case, launch, self.device, baseline)

    def _blamed(self, produced: Produced, side: Origin) -> Produced:
        """With a failure of its second replay put down to `side`."""

        def refilled() -> Outputs:
            with self._step("launch", side):
                return produced.refilled()

        return replace(produced, refilled=refilled)

    def _time(self, first: Replay, device: Side, side: Origin = Origin.CANDIDATE) -> float:
        if not self.session.plan.rules.max_slowdown:
            return first.kernel_seconds
        # A first run pays for lazy loading, so each side gets its best of several.
        with self._step("launch", side):
            runs = (device.run(first.launch, timeout=self.time_limit) for _ in range(_TIMING_RUNS))
            return min(outputs.kernel_seconds for outputs in runs)

    def _check_repeats(self, first: Replay) -> None:
        runs = self.session.plan.settings.repeat
        if runs == 1:
            return
        seen = Counter([_summary(first)])
        for _ in range(runs - 1):
            self.device.close()  # wrong output can depend on the process
            again = replay(first.launch, self.device, self.time_limit)
            summary = _summary(again)
            if summary not in seen:
                self.replays.setdefault("repeat", again)
            seen[summary] += 1
        if len(seen) > 1:
            counts = ", ".join(f"{count} x {summary}" for summary, count in seen.most_common())
            message = f"{runs} replays in fresh workers gave {len(seen)} results: {counts}"
            raise _Stopped(Fault(Origin.CANDIDATE, message, state=State.FLAKY))

    def _check_races(self, launch: Launch) -> None:
        if self.session.plan.settings.races and not self.device.finds_races:
            # A baseline cannot excuse a launch that has a race, or that could not be checked.
            with self._step("race check", Origin.INPUT):
                self.session.race_finder.run(launch, timeout=self.time_limit)

    def _take_times(self, launch: Launch) -> None:
        for _ in range(self.session.plan.settings.time):
            seconds = self.device.run(launch, timeout=self.time_limit).kernel_seconds
            if not seconds:
                raise UsageError("--d4r-time cannot be met, as this device does not time kernels")
            self.kernel_times.append(seconds)

    def _keep(self, launch: Launch, outputs: Outputs) -> None:
        keep_outputs(launch, outputs, self._work_folder())
        self._has_kept = True

    def _work_folder(self) -> Path:
        plan = self.session.plan
        case = self.case
        folder = self.work
        assert folder
        if len(plan.switch_sets) > 1:
            folder /= safe_name(self.device.switches.name)
        if plan.selection.has_several_groups:
            folder /= case.group
        return folder / (case.folder or f"replay-{case.sequence:06}-{safe_name(case.kernel)}")


def _unproven(error: UnprovenError) -> _Stopped:
    return _Stopped(fault_of(error, "launch", Origin.INPUT))


def _forget_frames(error: Exception) -> None:
    """On Python 3.12, a context manager that catches an error closes a cycle with its traceback.

    The callers' frames, and the outputs in them, would stay until a garbage collection.
    """
    error.__traceback__ = None


def _summary(replayed: Replay) -> str:
    """Equal for two replays only if their bits are."""
    differences = replayed.comparison.differences
    if not differences:
        return "identical"
    differing = sum(each.errors.differing for each in differences if each.errors)
    bits = digest(*(f"{each.part.key} {each.bits}" for each in differences))
    return f"bits {bits[:8]} ({differing:,} {agreeing(differing, 'differs', 'differ')})"
