"""The file of launches that are known to fail, by profile."""

from pathlib import Path

import tomli_w

from pytest_d4r.compare.verdict import State
from pytest_d4r.report.documents import JSON_VERSION
from pytest_d4r.support import limits
from pytest_d4r.support.files import write_atomic
from pytest_d4r.support.tables import Table

_VERSION = 1
_KIND = "known-failures"
_FAILING = [state for state in State if state.fails]
KnownFailures = dict[str, dict[str, str]]  # profile to launch id to reason


def read_known_failures(path: Path) -> KnownFailures:
    root = Table.read(path)
    root.check_version(_VERSION)
    profiles = root.only("version", "kind", "profiles").table("profiles")
    tables = {profile: profiles.table(profile) for profile in profiles}
    return {profile: {key: table.text(key) for key in table} for profile, table in tables.items()}


def update_known_failures(path: Path, report: Path) -> tuple[int, int]:
    """Adds a run's failures and drops its passes; the rest stays. Returns both counts."""
    run = Table.read_json(report, "is not a report from --d4r-json: {}", limits.MODULE_BYTES)
    run.check_version(JSON_VERSION)
    known = read_known_failures(path) if path.exists() else {}
    added = dropped = 0
    for result in run.tables("results"):
        listed, name = known.setdefault(result.text("profile"), {}), result.text("id")
        state, reasons = result.text("state"), result.texts("reasons")
        if state in _FAILING:
            added += name not in listed
            listed.setdefault(name, f"{state}: {(*reasons, '')[0].partition(chr(10))[0][:120]}")
        elif state and name in listed:
            dropped += 1
            del listed[name]
    profiles = {
        profile: dict(sorted(rows.items())) for profile, rows in sorted(known.items()) if rows
    }
    write_atomic(path, tomli_w.dumps({"version": _VERSION, "kind": _KIND, "profiles": profiles}))
    return added, dropped
