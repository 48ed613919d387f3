"""Work that a run does once, however many workers ask for it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import cache_root, write_atomic


class Once:
    """Workers that share a `run_id` and a machine share the work, through a note in the cache."""

    def __init__(self, run_id: str, cache_dir: Path | None) -> None:
        self._run_id = run_id
        self._cache_dir = cache_dir
        self._notes: dict[str, dict[str, Any]] = {}

    def do(self, name: str, work: Callable[[], Any]) -> Any:
        """`work` returns plain data. A failure is shared too, so that none waits for it twice."""
        if name not in self._notes:
            self._notes[name] = self._shared(name, work) if self._run_id else _attempt(work)
        note = self._notes[name]
        if "error" in note:
            raise UsageError(note["error"])
        return note["value"]

    def _shared(self, name: str, work: Callable[[], Any]) -> dict[str, Any]:
        from pytest_d4r.support.locks import exclusive
        from pytest_d4r.support.outputs import mark_cache

        folder = mark_cache(cache_root(self._cache_dir) / "runs" / digest(self._run_id))
        path = folder / f"{digest(name)}.json"
        with exclusive(path.with_suffix(".lock")):
            if not path.exists():
                write_atomic(path, json.dumps(_attempt(work)))
            note: dict[str, Any] = json.loads(path.read_bytes())
        return note


def _attempt(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": work()}
    except D4rError as error:
        return {"error": str(error)}
