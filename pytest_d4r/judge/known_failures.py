"""The file of launches that are known to fail, by profile, and how each of them fails."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pytest_d4r.judge.envelopes import ENVELOPE_KEYS, Envelope, envelope_to_plain, parse_envelope
from pytest_d4r.judge.evidence import Evidence, KnownFailure
from pytest_d4r.judge.words import FAILING_STATES, State
from pytest_d4r.support.schema import Place
from pytest_d4r.support.tables import Table

VERSION = 3
KIND = "known-failures"
_STATES = {state.value: state for state in FAILING_STATES}
_LEADING_VERDICT = re.compile(rf"({'|'.join(_STATES)})\b")


@dataclass(frozen=True)
class KnownFailures:
    profiles: Mapping[str, Mapping[str, KnownFailure]]  # by a profile or a pattern, then by id

    @classmethod
    def read(cls, path: Path) -> "KnownFailures":
        return cls.parse(Table.read(path))

    @classmethod
    def parse(cls, root: Table) -> "KnownFailures":
        root.check_version(VERSION)
        tables = root.only("version", "kind", "profiles").table("profiles")
        profiles = {}
        for profile in tables:
            table = tables.table(profile)
            profiles[profile] = {name: _parse_entry(table, name) for name in table}
        return cls(profiles)

    def tables_for(self, profile: str) -> list[str]:
        """The keys that apply to a profile. Its own comes before any pattern."""
        patterns = [key for key in self.profiles if key != profile and fnmatchcase(profile, key)]
        return [profile, *patterns] if profile in self.profiles else patterns

    def find(self, profile: str, launch_id: str) -> KnownFailure | None:
        for key in self.tables_for(profile):
            if launch_id in self.profiles[key]:
                return self.profiles[key][launch_id]
        return None


def _parse_entry(table: Table, name: str) -> KnownFailure:
    if isinstance(table.value(name), dict):
        entry = table.table(name)
        return parse_pin(entry, entry.text("reason", ""))
    reason = table.text(name)  # as version 1 has them all
    verdict = _LEADING_VERDICT.match(reason)
    return KnownFailure(reason, _STATES[verdict[1]] if verdict else None)


def parse_pin(entry: Table, reason: str) -> KnownFailure:
    state = entry.choice("verdict", _STATES)
    if state is State.REGRESSED:
        entry.only("reason", "verdict", *ENVELOPE_KEYS)
        envelope = parse_envelope(entry.data, Place(entry.source, entry.place))
        return KnownFailure(reason or state, state, envelope=envelope)
    entry.only("reason", "verdict", "error")
    return KnownFailure(reason or state, state, error=entry.text("error", ""))


def pin_to_plain(known: KnownFailure) -> dict[str, Any]:
    plain: dict[str, Any] = {"verdict": str(known.state)}
    if known.error:
        plain["error"] = known.error
    if known.envelope:
        plain |= envelope_to_plain(known.envelope)
    return plain


def pin_of(evidence: Evidence) -> KnownFailure:
    """The entry that covers this very failure, and none that is worse."""
    if evidence.fault:
        return KnownFailure("", evidence.fault.state, error=evidence.fault.kind)
    assert evidence.comparison
    return KnownFailure("", State.REGRESSED, envelope=Envelope.around(evidence.comparison))
