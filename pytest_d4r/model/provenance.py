"""What a recording says of the device that made it."""

from collections.abc import Iterable


def recording_device(provenance: Iterable[tuple[str, str]]) -> str:
    """As `--device` names it. Empty if the recording does not say."""
    facts = dict(provenance)
    kind = facts.get("device", "")
    # The CPU device names a driver only when its approximations are Hopper's.
    return "cpu:nearest" if kind == "cpu" and not facts.get("driver") else kind
