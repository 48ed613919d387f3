"""The names by which a capture and its files are known. It loads no NumPy, and reads no file."""

import os
import re
from pathlib import Path

PACK_NAME = "capture.d4rpack"
LAUNCHES = "launches"
LAUNCH_FOLDER = re.compile(r"replay-([0-9]{1,18})-(.+)")  # in d4r's two layouts
_LAUNCH_FILE = re.compile(r"manifest\.txt|args\.bin|alloc-[0-9]+\.bin")
OWN_FOLDER = re.compile(r"([0-9]{1,18})-(.+)")  # in ours, under `LAUNCHES`
OWN_FILE = re.compile(r"launch\.json|.+\.(before|after)\.bin|texture-[0-9]+\.bin")


def is_capture(path: Path) -> bool:
    """Whether `path` is a capture's own folder, in any layout and however damaged.

    A folder of captures is none, and neither is the folder of one launch.
    """
    names = _names(path)
    if PACK_NAME in names:
        return True
    layouts = [
        (path, LAUNCH_FOLDER, _LAUNCH_FILE),
        (path / "replay", LAUNCH_FOLDER, _LAUNCH_FILE),
        (path / LAUNCHES, OWN_FOLDER, OWN_FILE),
    ]
    return any(
        any(map(file.fullmatch, _names(parent / name)))
        for parent, folder, file in layouts
        for name in filter(folder.fullmatch, names if parent is path else _names(parent))
    )


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []
