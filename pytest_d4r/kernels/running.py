"""Runs a call, and has it judged where there is something to judge. It decides nothing."""

from dataclasses import dataclass, field, replace

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.jit import Jit
from pytest_d4r.errors import D4rError, DeviceError, UsageError
from pytest_d4r.judge.evidence import Origin
from pytest_d4r.judge.outcome import Verdict, outcome
from pytest_d4r.judge.result import Result
from pytest_d4r.judge.rules import Bless
from pytest_d4r.judge.words import Outcome
from pytest_d4r.kernels.call import Call
from pytest_d4r.model import Launch, Module, Outputs
from pytest_d4r.ptx.names import find_kernel
from pytest_d4r.report.text import failure_text
from pytest_d4r.run.baselines import SameSides, baseline_launch, expecting_baseline
from pytest_d4r.run.cases import CALL, Case
from pytest_d4r.run.device import Side
from pytest_d4r.run.examination import Examination
from pytest_d4r.run.faults import fault_of
from pytest_d4r.run.replay import provenance_of
from pytest_d4r.run.results import result_of
from pytest_d4r.run.session import Session
from pytest_d4r.sources.call.sources import module_of
from pytest_d4r.sources.call.variable_types import VariableTypes
from pytest_d4r.sources.call.watching import Watch
from pytest_d4r.sources.capture.recording import with_expected

# Which of a test's calls stands for it in the reports. No pass may hide a failure.
_RANKS = [None, Outcome.SKIP, Outcome.PASS, Outcome.XFAIL, Outcome.FAIL]


class CallFailed(AssertionError):
    """A verdict as an exception that pytest shows at the test's line, and Hypothesis shrinks."""


@dataclass(frozen=True)
class CallTarget:
    """A kernel in the module that the candidate runs."""

    case: Case
    module: Module
    symbol: str
    types: VariableTypes


@dataclass(frozen=True)
class JournalEntry:
    examination: Examination
    launch: Launch
    verdict: Verdict | None  # None if it ran, and there was no baseline
    provenance: dict[str, str]
    outputs: Outputs | None = None  # if it has no verdict

    @property
    def rank(self) -> int:
        return _RANKS.index(self.verdict.outcome if self.verdict else None)

    @property
    def agrees(self) -> bool:
        """Whether the call ran and gave what was expected, whatever the rules make of that."""
        evidence = self.examination.evidence
        return not evidence.fault and not (evidence.comparison and evidence.comparison.unallowed)

    @property
    def recording(self) -> Launch | None:
        """With the outputs that a capture of it would expect, if there are any."""
        if self.outputs:
            return with_expected(self.launch, self.outputs)
        parts = self.launch.allocations + self.launch.surfaces
        return self.launch if parts and all(each.expected for each in parts) else None


@dataclass
class Journal:
    """The calls of the test that is running. Only the worst is kept, and of those the last.

    Hypothesis makes its smallest failing call last.
    """

    name: str = ""
    test: str = ""  # as the rerun command names it
    calls: int = 0
    worst: JournalEntry | None = None
    used_edit: bool = False
    notes: dict[str, None] = field(default_factory=dict)

    def add(self, entry: JournalEntry) -> None:
        if not self.worst or entry.rank >= self.worst.rank:
            self.worst = entry

    def result(self, entry: JournalEntry) -> Result:
        result = result_of(entry.examination, entry.verdict, self.test)
        if entry.outputs:
            notes = entry.launch.notes + entry.outputs.notes
            result = replace(result, notes=notes, kernel_seconds=entry.outputs.kernel_seconds)
        return replace(
            result,
            notes=tuple(dict.fromkeys((*result.notes, *self.notes))),
            envelope=None,
            calls=self.calls,
            is_edited=self.used_edit,
        )


@dataclass
class Journals:
    """Kernels may outlive a test, so they look up its journal for each call."""

    current: Journal = field(default_factory=Journal)


class CallRunner:
    def __init__(self, session: Session, device: Side, journals: Journals) -> None:
        self._session = session
        self._device = device
        self._baseline = session.baseline(device)
        self._journals = journals
        self._jit = Jit(session.plan.settings)
        self._provenance = provenance_of(device)
        # Under Hypothesis, a test makes its kernel anew for each example.
        self._types: dict[tuple[Source, Module], VariableTypes] = {}

    def target(self, source: Source, name: str) -> CallTarget:
        inputs = self._session.plan.inputs
        own = module_of(source, name, self._jit, self._device.info)
        case = Case(
            group="",
            option=CALL,
            source=source.path,
            sequence=1,
            kernel=name,
            frame=1,
            label="",
            own_module=lambda _: own,
            load=_no_launch,
            needs_baseline=True,
            edited=inputs.edited(name, replace(source, arch="")),
            baseline_edited=inputs.baseline_edited(name, replace(source, arch="")),
        )
        module = case.module(self._device)
        types = self._types.setdefault(
            (source, own), VariableTypes(source, self._jit, self._device.info)
        )
        return CallTarget(case, module, find_kernel(module, name), types)

    def run(self, target: CallTarget, launch: Launch, watch: Watch) -> Call:
        """Raises `CallFailed` for a verdict that gives the test no outputs to go on with."""
        journal = self._journals.current
        journal.calls += 1
        journal.used_edit |= bool(target.case.edited)
        inputs = self._session.plan.inputs
        launch = inputs.finish(launch, inputs.facts(launch.kernel, launch.sequence))
        case = replace(target.case, group=journal.name)
        entry = self._gated(case, launch, watch) or self._alone(case, launch)
        journal.add(entry)
        if entry.outputs:
            return Call(entry.launch, entry.outputs, entry.provenance)
        assert entry.verdict
        if entry.verdict.outcome in (Outcome.FAIL, Outcome.XFAIL):
            raise CallFailed(failure_text(journal.result(entry)))
        replayed = entry.examination.replayed
        assert replayed
        return Call(entry.launch, replayed.outputs, entry.provenance, is_compared=True)

    def _examination(self, case: Case, launch: Launch, baseline: Side | None) -> Examination:
        case = replace(case, load=lambda _: launch)
        examination = Examination(self._session, case, self._device, baseline)
        examination.work = None  # the plugin keeps one call of each test, as a capture
        return examination

    def _gated(self, case: Case, launch: Launch, watch: Watch) -> JournalEntry | None:
        """None if there is no baseline, or if the two sides are the same."""
        if not self._baseline:
            return None
        try:
            theirs = baseline_launch(case, launch, self._device, self._baseline)
            if not theirs:
                self._journals.current.notes[str(SameSides())] = None
                return None
            watched = watch.extended(launch, theirs)
        except D4rError as error:
            return self._faulty(case, launch, error)
        entry = self._compared(case, watched, self._baseline)
        if watched is launch or not entry.agrees:
            return entry
        # A launch sets the variables that it holds, which would hide a device that starts one
        # wrongly. So the call must also agree without them.
        plain = self._compared(case, launch, self._baseline)
        return entry if plain.agrees else plain

    def _compared(self, case: Case, launch: Launch, baseline: Side) -> JournalEntry:
        try:
            launch = expecting_baseline(case, launch, self._device, baseline)
        except D4rError as error:
            return self._faulty(case, launch, error)
        examination = self._examination(case, launch, baseline)
        return JournalEntry(examination, launch, _verdict(examination), provenance_of(baseline))

    def _alone(self, case: Case, launch: Launch) -> JournalEntry:
        try:
            outputs = self._device.run(launch)
        except DeviceError as error:
            return self._faulty(case, launch, error)
        settings = self._session.plan.settings
        if settings.repeat > 1 or (settings.races and not self._device.finds_races):
            checked = self._examination(case, with_expected(launch, outputs), None)
            # Agreeing with itself proves nothing of a call, so only a fault gets a verdict.
            if not checked.replayed:
                return JournalEntry(checked, launch, _verdict(checked), self._provenance)
        examination = self._examination(case, launch, None)
        assert examination.launch  # which tells its result what options apply
        return JournalEntry(examination, launch, None, self._provenance, outputs)

    def _faulty(self, case: Case, launch: Launch, error: D4rError) -> JournalEntry:
        examination = self._examination(case, launch, None)
        paths = [str(case.source), launch.module.origin]
        examination.fault = fault_of(error, "launch", Origin.CANDIDATE, paths)
        return JournalEntry(examination, launch, _verdict(examination), self._provenance)


def _verdict(examination: Examination) -> Verdict:
    """A test may make other calls on each run, so no envelope is made or used for one."""
    evidence = examination.evidence
    rules = replace(evidence.rules, bless=Bless.NEVER)
    return outcome(replace(evidence, rules=rules, envelope=None))


def _no_launch(_: object) -> Launch:
    raise UsageError("the kernel has not been called")
