"""The folders that ZLUDA's `zluda_trace` writes. They hold modules, and no launch's memory."""

from pathlib import Path

from pytest_d4r.errors import UsageError


class OnlyModules(UsageError):
    """Such a folder was named as a capture."""


def is_trace(path: Path) -> bool:
    """One program's folder, or the ZLUDA_LOG_DIR above those."""
    logs = [*path.glob("log.txt"), *path.glob("*/log.txt")]
    return any(any(log.parent.glob("module_[0-9]*")) for log in logs)
