"""What a bisection ends in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Answer:
    is_found: bool
    lines: Sequence[str]
    reproduce: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)  # for --json
