"""Limits on how a launch's outputs may differ: what an envelope and a known failure both hold."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from pytest_d4r.judge.outputs import Comparison, Difference

CEILINGS = {
    "max_abs": "largest absolute error",
    "max_ulp": "largest ULP error",
    "share": "share that differs",
    "nan": "NaN count",
    "inf": "infinity count",
    "nonfinite": "count of non-finite mismatches",
}
_DIGITS = 4


@dataclass(frozen=True)
class Bounds:
    """For one output. With no `limits`, only the very same `bits` pass."""

    bits: str
    limits: Mapping[str, float]
    mask: str = ""
    nonfinite_bits: str = ""
    # With no type: how many bytes differ, of how many changed ones. They are for the reader.
    counts: tuple[int, int] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, difference: Difference) -> "Bounds":
        errors = difference.errors
        if not difference.part.element:
            assert errors, "only a surface can be partly written, and each has a type"
            return cls(difference.bits, {}, counts=(errors.differing, errors.measured))
        limits = {name: getattr(errors, name, 0) for name in CEILINGS}
        limits["psnr"] = errors.psnr if errors else math.inf
        mask = difference.written.mask if difference.written else ""
        return cls(difference.bits, limits, mask, difference.nonfinite_bits)

    def widened(self) -> "Bounds":
        """To four digits, so that the file reads well and does not hang on a last bit."""
        limits = dict(self.limits)
        for name, value in limits.items():
            if isinstance(value, float):
                rounding = ROUND_FLOOR if name == "psnr" else ROUND_CEILING
                limits[name] = float(Context(_DIGITS, rounding).create_decimal(repr(value)))
        return replace(self, limits=limits)

    def breaches(self, now: "Bounds", limit_is: str) -> Iterator[str]:
        """`limit_is` says how the limits came about, as "blessed" does."""
        if now.mask != self.mask:
            yield f"other texels are written than when it was {limit_is}"
        if not (self.limits and now.limits):
            if now.bits != self.bits:
                yield "it has no element type, so its bits are pinned, and they changed"
            return
        # The very same bits need no such digest, and a version 1 file has none.
        if now.bits != self.bits and now.nonfinite_bits not in ("", self.nonfinite_bits):
            yield f"its NaNs and infinities are not where or what they were when it was {limit_is}"
        for name, label in CEILINGS.items():
            value = now.limits[name]
            if value > self.limits[name]:
                yield f"{label} {value:.6g} is above the {limit_is} {self.limits[name]:.6g}"
        psnr = now.limits["psnr"]
        if psnr < self.limits["psnr"]:
            yield f"PSNR {psnr:.2f} dB is below the {limit_is} {self.limits['psnr']} dB"


@dataclass(frozen=True)
class Envelope:
    layout: tuple[str, ...]
    outputs: Mapping[str, Bounds]
    # By surface: the texels written by a candidate that dropped stores, and was blessed in a gate.
    masks: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def around(cls, comparison: Comparison) -> "Envelope":
        outputs = {each.part.key: Bounds.of(each).widened() for each in comparison.unallowed}
        return cls(comparison.layout, outputs)

    def breaches(self, comparison: Comparison, limit_is: str) -> list[str]:
        if not _same_layout(self.layout, comparison.layout):
            then = "; ".join(self.layout) or "none"
            now = "; ".join(comparison.layout) or "none"
            return [f"it was {limit_is} with other types or ignores ({then}), not these ({now})"]
        reasons = []
        for difference in comparison.unallowed:
            title = difference.part.title
            if bounds := self.outputs.get(difference.part.key):
                for reason in bounds.breaches(Bounds.of(difference), limit_is):
                    reasons.append(f"{title}: {reason}")
            else:
                reasons.append(f"{title} differs, and did not when it was {limit_is}")
        return reasons

    def holds(self, comparison: Comparison) -> bool:
        """Whether these are the very bits that it was drawn around."""
        unallowed = comparison.unallowed
        return len(unallowed) == len(self.outputs) and all(map(self.holds_bits_of, unallowed))

    def holds_bits_of(self, difference: Difference) -> bool:
        bounds = self.outputs.get(difference.part.key)
        return bounds is not None and bounds.bits == difference.bits

    def holds_mask(self, key: str, mask: str) -> bool:
        bounds = self.outputs.get(key)
        return mask == self.masks.get(key) or (bounds is not None and mask == bounds.mask)


def _same_layout(then: tuple[str, ...], now: tuple[str, ...]) -> bool:
    """An allocation that was ignored whole has no bounds, so comparing more of it is safe.

    Envelopes of release 0.1.0 need this: it ignored a pointer's whole allocation.
    """

    def subject(line: str) -> str:
        return line.partition(":")[0]

    subjects = [subject(line) for line in then]
    unbounded = {
        subject(line)
        for line in then
        if re.search(r"bytes 0-\d+ ignored", line) and subjects.count(subject(line)) == 1
    }
    kept_then = [line for line in then if subject(line) not in unbounded]
    kept_now = [line for line in now if subject(line) not in unbounded]
    return kept_then == kept_now
