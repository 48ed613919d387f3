"""The only place that says whether a launch passes, fails, is skipped or is expected to fail."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_d4r.judge.blessing import after_blessing, beyond_tolerance
from pytest_d4r.judge.code import Kernels, changed_kernels, growth
from pytest_d4r.judge.envelopes import Envelope
from pytest_d4r.judge.evidence import Baseline, Evidence, Fault, KnownFailure, Origin
from pytest_d4r.judge.movement import Movement
from pytest_d4r.judge.outputs import Comparison
from pytest_d4r.judge.words import FAILING_STATES, Direction, Outcome, State
from pytest_d4r.support.text import agreeing, listing

_TIMER_NOISE = 20e-6  # seconds
_NEEDLESS = "its envelope is no longer needed, and would let the old difference back in"
_UPDATE_LIST = "`d4r known-failures` updates the list"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    state: State
    direction: Direction | None = None
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    tag: str = ""  # why the outcome is not what the state and the direction suggest
    blessed: Envelope | None = None  # to be stored in place of the launch's envelope


def outcome(evidence: Evidence) -> Verdict:
    if evidence.code is not None:
        verdict = _of_code(evidence, evidence.code)
    elif evidence.fault:
        verdict = _of_fault(evidence.fault, evidence.baseline)
    else:
        assert evidence.comparison
        verdict = _of_outputs(evidence, evidence.comparison)
    if evidence.known:
        return _with_known_failure(verdict, evidence, evidence.known)
    return verdict


def direction_of(movements: Sequence[Movement]) -> Direction:
    if any(each.unranked for each in movements):
        return Direction.FURTHER
    fell = any(each.fell for each in movements)
    if any(each.rose for each in movements):
        return Direction.MIXED if fell else Direction.FURTHER
    return Direction.CLOSER if fell else Direction.SAME


def _of_fault(fault: Fault, baseline: Baseline | None) -> Verdict:
    failed = Verdict(Outcome.FAIL, fault.state, reasons=(fault.message,))
    if baseline is None or fault.origin is Origin.INPUT:
        return failed
    if baseline.fault and fault.state is not State.FLAKY:
        return _not_compared(failed, baseline.fault)
    return replace(failed, direction=Direction.NEW_ERROR)


def _not_compared(verdict: Verdict, baseline_fault: Fault) -> Verdict:
    reasons = (*verdict.reasons, f"the baseline failed: {baseline_fault.message}")
    return replace(
        verdict, outcome=Outcome.XFAIL, direction=Direction.NOT_COMPARED, reasons=reasons
    )


def _of_code(evidence: Evidence, code: Kernels) -> Verdict:
    """A module may compile in part, so the two sides are held together kernel by kernel."""
    alone = Verdict(Outcome.PASS, State.COMPILED)
    if evidence.fault:
        alone = _of_fault(evidence.fault, None)
    baseline = evidence.baseline
    if not baseline:
        return alone
    if lost := [name for name in baseline.code if name not in code]:
        reasons = (*alone.reasons, f"the baseline compiled {listing(lost, 8)}")
        return Verdict(Outcome.FAIL, alone.state, Direction.NEW_ERROR, reasons)
    changed = changed_kernels(baseline.code, code)
    if limit := evidence.rules.max_growth:
        grown = [f"{k}: {why}" for k in changed for why in growth(baseline.code[k], code[k], limit)]
        if grown:
            return Verdict(Outcome.FAIL, alone.state, Direction.GREW, tuple(grown))
    if evidence.fault:
        return _of_fault(evidence.fault, baseline)
    if baseline.fault:
        reason = f"the baseline failed: {baseline.fault.message}"
        return replace(alone, direction=Direction.CLOSER, reasons=(reason,))
    return replace(alone, direction=Direction.CHANGED if changed else Direction.SAME)


def _of_outputs(evidence: Evidence, comparison: Comparison) -> Verdict:
    blessed, refusals = after_blessing(evidence, comparison, _has_moved_away(evidence.baseline))
    envelope = blessed or evidence.envelope
    verdict = _against_capture(comparison, envelope)
    if evidence.baseline:
        verdict = _against_baseline(verdict, evidence, evidence.baseline, envelope)
    if refusals:
        return replace(verdict, outcome=Outcome.FAIL, reasons=refusals, tag="not blessed")
    verdict = replace(verdict, blessed=blessed)
    if verdict.outcome is not Outcome.PASS:
        return verdict
    if envelope and _is_needless(envelope, comparison, evidence.baseline):
        note = f"{_NEEDLESS}; --snapshot-update removes it"
        if evidence.rules.strict:
            return replace(verdict, outcome=Outcome.FAIL, reasons=(note,), tag="needless envelope")
        verdict = replace(verdict, notes=(*verdict.notes, note), tag="needless envelope")
    if verdict.state is State.DRIFTED and evidence.rules.strict:
        reason = "--d4r-strict wants the very bits that were blessed"
        return replace(verdict, outcome=Outcome.FAIL, reasons=(*verdict.reasons, reason))
    return verdict


def _has_moved_away(baseline: Baseline | None) -> bool:
    movements = baseline.movements if baseline else ()
    return direction_of(movements) in (Direction.FURTHER, Direction.MIXED)


def _is_needless(envelope: Envelope, comparison: Comparison, baseline: Baseline | None) -> bool:
    if envelope.outputs:
        return not comparison.unallowed
    # Only a gate can tell whether the texels of a pinned mask still go unwritten.
    return bool(envelope.masks and baseline and not _has_moved_away(baseline))


def _against_capture(comparison: Comparison, envelope: Envelope | None) -> Verdict:
    if comparison.is_empty:
        reason = "the expected outputs equal the inputs, or every change is ignored"
        return Verdict(Outcome.SKIP, State.EMPTY, reasons=(f"nothing is proved: {reason}",))
    if not comparison.unallowed:
        return Verdict(Outcome.PASS, State.ALLOWED if comparison.differences else State.IDENTICAL)
    if beyond := beyond_tolerance(comparison):
        return Verdict(Outcome.FAIL, State.REGRESSED, reasons=beyond)
    if envelope is None:
        return Verdict(Outcome.FAIL, State.REGRESSED, reasons=("it differs and has no snapshot",))
    if breaches := envelope.breaches(comparison, "blessed"):
        return Verdict(Outcome.FAIL, State.REGRESSED, reasons=tuple(breaches))
    if envelope.holds(comparison):
        return Verdict(Outcome.PASS, State.WITHIN)
    reason = "inside the envelope, with other bits than were blessed"
    return Verdict(Outcome.PASS, State.DRIFTED, reasons=(reason,))


def _against_baseline(
    alone: Verdict, evidence: Evidence, baseline: Baseline, envelope: Envelope | None
) -> Verdict:
    """`alone` is the verdict that the launch would get with no baseline."""
    if baseline.fault:
        if alone.outcome is Outcome.FAIL:
            return _not_compared(alone, baseline.fault)
        reason = f"the baseline failed: {baseline.fault.message}"
        return replace(alone, direction=Direction.CLOSER, reasons=(*alone.reasons, reason))
    direction = direction_of(baseline.movements)
    verdict = Verdict(Outcome.PASS, alone.state, direction)
    if _has_moved_away(baseline):
        if not _are_blessed(alone.state, baseline.movements, envelope):
            return replace(verdict, outcome=Outcome.FAIL, reasons=(_moved(baseline.movements),))
        verdict = replace(verdict, tag="blessed")
    if slower := _slowdown(evidence, baseline):
        return Verdict(Outcome.FAIL, alone.state, Direction.SLOWER, (slower,))
    if alone.state is State.EMPTY:
        return replace(verdict, outcome=Outcome.SKIP, reasons=alone.reasons)
    return verdict


def _are_blessed(state: State, movements: Sequence[Movement], envelope: Envelope | None) -> bool:
    """Whether a person has accepted these very bits, and these very unwritten texels."""
    if envelope is None or state in (State.REGRESSED, State.DRIFTED):
        return False
    return all(envelope.holds_mask(each.key, each.mask) for each in movements if each.dropped)


def _moved(movements: Sequence[Movement]) -> str:
    rose = sum(each.rose for each in movements)
    fell = sum(each.fell for each in movements)
    words = f"the error rose in {rose:,} of the elements and fell in {fell:,}"
    if unranked := sum(each.unranked for each in movements):
        untyped = (
            f"{unranked:,} of the bytes with no type changed, and "
            f"{agreeing(unranked, 'it still differs', 'they still differ')} from the capture. "
            "Give them a type, so that they can be ranked"
        )
        return f"{untyped}; {words}" if rose or fell else untyped
    return words


def _slowdown(evidence: Evidence, baseline: Baseline) -> str:
    limit = evidence.rules.max_slowdown
    if not limit:
        return ""
    now = evidence.kernel_seconds
    was = baseline.kernel_seconds
    if not (now and was):
        return "--d4r-max-slowdown cannot be checked, as one of the sides does not time kernels"
    if now <= was * limit + _TIMER_NOISE:
        return ""
    return f"it takes {now * 1e3:.3f} ms and took {was * 1e3:.3f} ms, over the limit of {limit:g}x"


def _with_known_failure(verdict: Verdict, evidence: Evidence, known: KnownFailure) -> Verdict:
    if verdict.state is State.EMPTY:
        return verdict
    if verdict.state not in FAILING_STATES:
        stale = f"it is listed as a known failure ({known.reason}) and passes; {_UPDATE_LIST}"
        if verdict.direction:  # a patch that mends a launch must get through the gate
            return replace(verdict, notes=(*verdict.notes, stale))
        return replace(verdict, outcome=Outcome.FAIL, reasons=(stale,), tag="listed as failing")
    # What the baseline does right is no known failure, whatever the list says.
    if verdict.direction and verdict.state is not State.FLAKY:
        return verdict
    if changes := _changes_from(known, verdict.state, evidence):
        headline = f"it is a known failure ({known.reason}), and now fails otherwise or worse"
        reasons = (headline, *changes, *verdict.reasons)
        return replace(verdict, reasons=reasons, tag="not as known")
    notes = verdict.notes
    if not (known.error or known.envelope or known.state is State.FLAKY):
        notes += (f"its known failure is not pinned, so a worse one would pass; {_UPDATE_LIST}",)
    if evidence.comparison and known.envelope and not known.envelope.holds(evidence.comparison):
        drift = f"it fails inside its listed limits, with other bits; {_UPDATE_LIST}"
        if evidence.rules.strict:
            return replace(verdict, reasons=(drift, *verdict.reasons), tag="not as known")
        notes += (drift,)
    reasons = (f"known failure ({known.reason})", *verdict.reasons)
    return replace(verdict, outcome=Outcome.XFAIL, reasons=reasons, notes=notes, tag="known")


def _changes_from(known: KnownFailure, state: State, evidence: Evidence) -> list[str]:
    if known.state not in (None, state):
        return [f"its verdict was {known.state}, and is {state}"]
    if evidence.fault and not evidence.fault.kind.startswith(known.error):
        return [f"its error was `{known.error}`, and is `{evidence.fault.kind}`"]
    if evidence.comparison and known.envelope:
        return known.envelope.breaches(evidence.comparison, "listed")
    return []
