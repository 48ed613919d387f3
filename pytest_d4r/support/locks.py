"""Locks between processes. The system frees one when its holder dies."""

from pathlib import Path

from filelock import FileLock

from pytest_d4r.errors import UsageError
from pytest_d4r.support.files import reason


def exclusive(path: Path) -> FileLock:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {reason(error)}. Choose a folder that you can write to."
        ) from None
    return FileLock(path)
