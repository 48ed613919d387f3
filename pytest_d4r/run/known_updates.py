"""Brings a file of known failures up to date with a run's JSON report."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_d4r.judge.evidence import KnownFailure
from pytest_d4r.judge.known_failures import KIND, VERSION, KnownFailures, parse_pin, pin_to_plain
from pytest_d4r.judge.words import FAILING_STATES, State
from pytest_d4r.report.merging import read_report
from pytest_d4r.support.files import user_path, write_output
from pytest_d4r.support.outputs import refuse_inside
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import read_text
from pytest_d4r.support.toml_edits import revise

_REASON_LENGTH = 120


@dataclass
class ListChanges:
    added: int = 0
    dropped: int = 0
    pinned: int = 0  # entries that were there, and now say something else


def update_known_failures(path: Path, report: Path, pattern: str = "") -> ListChanges:
    """Adds a run's failures and drops its passes; the rest stays.

    New entries go under `pattern`, or else under the profile that they failed on.
    """
    refuse_inside(path, [report], "the list")
    run = read_report(report)
    if path.exists():
        text = read_text(path)
    else:
        text = f"version = {VERSION}"
        sources = {result.text("source", "") for result in run.tables("results")}
        places = [user_path(os.path.expandvars(each), Path()) for each in sources if each]
        refuse_inside(path, places, "the list")
    root = Table.parse(text, path)
    known = KnownFailures.parse(root)
    tables = {key: dict(table) for key, table in root.table("profiles").data.items()}
    changes = ListChanges()
    for result in run.tables("results"):
        name = result.text("id")
        profile = result.text("profile")
        state = result.text("state")
        holders = [key for key in known.tables_for(profile) if name in tables[key]]
        if state in FAILING_STATES:
            table = tables.setdefault(holders[0] if holders else pattern or profile, {})
            entry = _entry(result, known.find(profile, name))
            if entry is not None and entry != table.get(name):
                if name in table:
                    changes.pinned += 1
                else:
                    changes.added += 1
                table[name] = entry
        elif state not in ("", State.EMPTY) and holders:
            changes.dropped += 1
            for key in holders:
                del tables[key][name]
    _write(path, text, tables)
    return changes


def drop_known_failures(path: Path, entries: Iterable[tuple[str, str]]) -> None:
    """Each entry is a table's key and an id."""
    text = read_text(path)
    tables = dict(Table.parse(text, path).table("profiles").data)
    for key, name in entries:
        tables.get(key, {}).pop(name, None)
    _write(path, text, tables)


def _write(path: Path, old_text: str, tables: dict[str, dict[str, Any]]) -> None:
    profiles = {key: dict(sorted(table.items())) for key, table in tables.items() if table}
    write_output(path, revise(old_text, {"version": VERSION, "kind": KIND, "profiles": profiles}))


def _entry(result: Table, old: KnownFailure | None) -> dict[str, Any] | str | None:
    """None if the result has nothing to add."""
    state = result.text("state")
    first_line = next(iter(result.texts("reasons")), "").partition("\n")[0][:_REASON_LENGTH]
    if "pin" not in result:  # a report of release 0.1.0 gives only the verdict
        return None if old else f"{state}: {first_line}"
    if result.data["pin"] is None:  # the launch was lost with its worker, and never judged
        return None
    entry = pin_to_plain(parse_pin(result.table("pin"), ""))
    # `reason` is the user's to write. A version 1 entry's words become it.
    if old and old.reason != old.state:
        return {"reason": old.reason, **entry}
    return entry
