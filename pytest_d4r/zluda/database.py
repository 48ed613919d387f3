"""ZLUDA's cache of compiled modules, an SQLite file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import blake3

from pytest_d4r.errors import InputError
from pytest_d4r.launch import Module

_BUSY_SECONDS = 120


def module_key(module: Module) -> str:
    return blake3.blake3(module.image).hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(
            sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None)
        ) as database:
            database.execute("pragma synchronous = normal")
            yield database
    except sqlite3.Error as error:
        raise InputError(
            f"cannot use ZLUDA's cache {path}: {error}. If it is damaged, or from another "
            "version of ZLUDA, delete it or choose another cache."
        ) from None


def _columns(database: sqlite3.Connection, schema: str = "main") -> list[str]:
    """Without the row's id, which means nothing in another file."""
    rows = database.execute(f"pragma {schema}.table_info(modules)").fetchall()
    keys = [row for row in rows if row[5]]
    row_id = keys[0] if len(keys) == 1 and keys[0][2].lower() == "integer" else None
    return ['"{}"'.format(row[1].replace('"', '""')) for row in rows if row is not row_id]


def count_rows(path: Path) -> dict[str, int]:
    """By module. One module has a row for each build, GPU and switch set that compiled it."""
    if not path.is_file():
        return {}
    with _opened(path) as database:
        query = "select hash, count(*) from modules group by hash"
        return dict(database.execute(query)) if _columns(database) else {}


def copy_rows(source: Path, target: Path, key: str | None = None) -> None:
    """One module's rows, or all, in one transaction."""
    if not source.is_file():
        return
    with _opened(source) as origin:
        if not (columns := ", ".join(_columns(origin))):
            return
        with _opened(target) as database:
            if not _columns(database):
                # The whole file, so that ZLUDA finds its triggers and its record of migrations.
                origin.backup(database)
                database.execute("pragma journal_mode = wal")
                return
            database.execute("attach ? as origin", (str(source),))
            chosen = f"select {columns} from origin.modules where hash = coalesce(?, hash)"
            # Not `or ignore`, which would also drop a row that does not fit the table.
            database.execute(
                f"insert into modules ({columns}) {chosen} on conflict do nothing", (key,)
            )


def delete_rows(path: Path) -> None:
    if count_rows(path):
        with _opened(path) as database:
            database.execute("delete from modules")
