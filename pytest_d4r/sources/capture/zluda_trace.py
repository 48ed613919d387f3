"""The folders that ZLUDA's `zluda_trace` writes. They hold modules, and no launch's memory."""

from pathlib import Path

from pytest_d4r.errors import UsageError
from pytest_d4r.sources.capture.store import FolderStore


class OnlyModules(UsageError):
    """Such a folder was named as a capture."""


def is_trace(path: Path) -> bool:
    """One program's folder, or the ZLUDA_LOG_DIR above those.

    Its modules are read by their paths, so this raises if one is a link out of it.
    """
    logs = [*path.glob("log.txt"), *path.glob("*/log.txt")]
    if not any(any(log.parent.glob("module_[0-9]*")) for log in logs):
        return False
    for file in path.rglob("[!.]*"):
        if file.is_file():
            FolderStore(path).confine(file.relative_to(path).as_posix())
    return True
