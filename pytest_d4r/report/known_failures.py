"""The file of launches that are known to fail, by profile."""

import json
from pathlib import Path

import tomli_w

from pytest_d4r.errors import InputError
from pytest_d4r.report.documents import JSON_VERSION
from pytest_d4r.support import limits
from pytest_d4r.support.files import read_text, write_atomic
from pytest_d4r.support.tables import Table

_VERSION = 1
_KIND = "known-failures"
KnownFailures = dict[str, dict[str, str]]  # profile to launch id to reason


def read_known_failures(path: Path) -> KnownFailures:
    root = Table.read(path)
    root.check_version(_VERSION)
    profiles = root.only("version", "kind", "profiles").table("profiles")
    tables = {profile: profiles.table(profile) for profile in profiles}
    return {profile: {key: table.text(key) for key in table} for profile, table in tables.items()}


def update_known_failures(path: Path, report: Path) -> tuple[int, int]:
    """Adds a run's failures and drops its passes; the rest stays. Returns both counts."""
    try:
        run = Table({"": json.loads(read_text(report, limits.MODULE_BYTES))}, str(report)).table("")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{report} is not a report from --d4r-json: {error}") from None
    run.check_version(JSON_VERSION)
    known = read_known_failures(path) if path.exists() else {}
    added = dropped = 0
    for result in run.tables("results"):
        listed, name = known.setdefault(result.text("profile"), {}), result.text("id")
        state, reasons = result.text("state"), result.texts("reasons")
        if state in ("error", "unproven", "flaky", "regressed"):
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
