"""Locks between processes. The system frees one when its holder dies."""

from pathlib import Path
from typing import TYPE_CHECKING

from pytest_d4r.errors import UsageError
from pytest_d4r.support.files import reason

if TYPE_CHECKING:
    from filelock import FileLock


def exclusive(path: Path) -> "FileLock":
    from filelock import FileLock  # slow to import, and most runs take no lock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {reason(error)}. Choose a folder that you can write to."
        ) from None
    return FileLock(path)
