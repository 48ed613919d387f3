"""From differences and an envelope to a verdict."""

from dataclasses import dataclass
from enum import StrEnum

from pytest_d4r.compare.envelope import Bounds, Envelope
from pytest_d4r.compare.outputs import Comparison, Difference
from pytest_d4r.compare.spans import layout
from pytest_d4r.launch import Launch


class State(StrEnum):
    """Worst first."""

    ERROR = "error"
    UNPROVEN = "unproven"
    FLAKY = "flaky"
    REGRESSED = "regressed"
    DRIFTED = "drifted"
    WITHIN = "within"
    ALLOWED = "allowed"
    EMPTY = "empty"
    IDENTICAL = "identical"

    @property
    def fails(self) -> bool:
        return self in (State.ERROR, State.UNPROVEN, State.FLAKY, State.REGRESSED)


@dataclass(frozen=True)
class Verdict:
    state: State
    reasons: tuple[str, ...] = ()


def judge(launch: Launch, comparison: Comparison, envelope: Envelope | None) -> Verdict:
    if not comparison.shows_change:
        reason = "the expected outputs equal the inputs, or every change is ignored"
        return Verdict(State.EMPTY, (f"nothing is proved: {reason}",))
    unallowed = [each for each in comparison.differences if not each.is_allowed]
    if not unallowed:
        return Verdict(State.ALLOWED if comparison.differences else State.IDENTICAL)
    if beyond := _beyond_tolerance(unallowed):
        return Verdict(State.REGRESSED, beyond)
    if envelope is None:
        return Verdict(State.REGRESSED, ("it differs and has no snapshot",))
    if envelope.layout != layout(launch):
        then, now = ("; ".join(each) or "none" for each in (envelope.layout, layout(launch)))
        reason = f"its snapshot was made with other types or ignores ({then}), not these ({now})"
        return Verdict(State.REGRESSED, (reason,))
    reasons: list[str] = []
    for difference in unallowed:
        if bounds := envelope.outputs.get(difference.key):
            reasons += [f"{difference.title}: {r}" for r in bounds.breaches(Bounds.of(difference))]
        else:
            reasons.append(f"{difference.title} differs, and did not when it was blessed")
    if reasons:
        return Verdict(State.REGRESSED, tuple(reasons))
    if {d.key: d.bits for d in unallowed} == {key: b.bits for key, b in envelope.outputs.items()}:
        return Verdict(State.WITHIN)
    return Verdict(State.DRIFTED, ("inside the envelope, with other bits than were blessed",))


def refusals(comparison: Comparison, psnr_floor: float, *, forced: bool) -> tuple[str, ...]:
    """Why these outputs must not be blessed."""
    unallowed = [each for each in comparison.differences if not each.is_allowed]
    if beyond := _beyond_tolerance(unallowed):
        return (*beyond, "nothing is blessed beyond a declared tolerance")
    reasons = [f"{each.title}: {why}" for each in unallowed if (why := _broken(each, psnr_floor))]
    if reasons and not forced:
        return (*reasons, "not blessed: --d4r-force-update blesses it all the same")
    return ()


def _beyond_tolerance(differences: list[Difference]) -> tuple[str, ...]:
    return tuple(
        f"{each.title}: {each.errors.beyond_tolerance:,} beyond the declared tolerance"
        for each in differences
        if each.tolerance and each.errors and each.errors.beyond_tolerance
    )


def _broken(difference: Difference, psnr_floor: float) -> str:
    errors = difference.errors
    if difference.wrote_nothing:
        return "nothing was written"
    if errors and errors.newly_nonfinite:
        return f"{errors.newly_nonfinite:,} new NaNs or infinities"
    if errors and difference.element and errors.psnr < psnr_floor:
        return f"PSNR {errors.psnr:.1f} dB is below the floor of {psnr_floor:g} dB"
    return ""
