"""The names by which a capture and its files are known. It loads no NumPy, and reads no file."""

import os
import re
from pathlib import Path

PACK_NAME = "capture.d4rpack"
LAUNCHES = "launches"
LAUNCH_FOLDER = re.compile(r"replay-([0-9]{1,18})-(.+)")  # in d4r's two layouts
OWN_FOLDER = re.compile(r"([0-9]{1,18})-(.+)")  # in ours, under `LAUNCHES`
OWN_FILE = re.compile(r"launch\.json|.+\.(before|after)\.bin|texture-[0-9]+\.bin")


def is_capture(path: Path) -> bool:
    """Whether `path` is a capture's own folder, in any layout and however damaged.

    A folder of captures is none, and neither is the folder of one launch.
    """
    names = _names(path)
    if PACK_NAME in names:
        return True
    if any(_folders(parent, LAUNCH_FOLDER) for parent in (path, path / "replay")):
        return True
    launches = _folders(path / LAUNCHES, OWN_FOLDER)
    return any(OWN_FILE.fullmatch(name) for folder in launches for name in _names(folder))


def _folders(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    named = (parent / name for name in _names(parent) if pattern.fullmatch(name))
    return [path for path in named if not os.path.isfile(path)]


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []
