"""Whether a candidate is nearer to the expected outputs than a baseline."""

from enum import StrEnum

from pytest_d4r.compare.outputs import Comparison, Difference


class Direction(StrEnum):
    FURTHER = "further"
    NEW_ERROR = "new error"
    SLOWER = "slower"
    NOT_COMPARED = "not compared"
    CLOSER = "closer"
    SAME = "same"

    @property
    def blocks(self) -> bool:
        return self in (Direction.FURTHER, Direction.NEW_ERROR, Direction.SLOWER)


def direction(baseline: Comparison, candidate: Comparison) -> tuple[Direction, tuple[str, ...]]:
    """One output that moved away outweighs any number that came closer."""
    old = {each.key: each for each in baseline.differences}
    moved = [d for d in candidate.differences if d.key not in old or d.bits != old[d.key].bits]
    if reasons := tuple(f"{d.title}: {why}" for d in moved if (why := _worse(old.get(d.key), d))):
        return Direction.FURTHER, reasons
    new = {each.key: each for each in candidate.differences}
    closer = any(
        key not in new or _worse(new[key], was)
        for key, was in old.items()
        if (key not in new or new[key].bits != was.bits)
    )
    return Direction.CLOSER if closer else Direction.SAME, ()


def _worse(old: Difference | None, new: Difference) -> str:
    if new.is_allowed and (old is None or old.is_allowed):
        return ""
    if old is None:
        return "differs, and was identical on the baseline"
    if not new.element:
        return "changed, and with no element type it cannot be ranked. Give it one in d4r.toml."
    if new.written and (not old.written or new.written.elements < old.written.elements):
        return "fewer texels are written than on the baseline"
    for name, label in (("nonfinite", "non-finite mismatches"), ("squared", "squared error")):
        was, now = getattr(old.errors, name, 0), getattr(new.errors, name, 0)
        if now > was:
            return f"{label} rose from {was:.6g} to {now:.6g}"
    return ""
