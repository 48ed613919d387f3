"""Reads the envelope files without NumPy, so that xdist's workers can start before it loads."""

from pathlib import Path

from pytest_d4r.errors import InputError
from pytest_d4r.support.text import read_text

SUFFIX = ".envelope"


def read_snapshot_files(folder: Path) -> dict[str, str]:
    """By `PROFILE/FILE`."""
    texts = {}
    for path in folder.glob(f"*/*{SUFFIX}"):
        try:
            text = read_text(path)
        except InputError as error:
            text = str(error)  # not TOML, so the launch that needs it fails
        texts[path.relative_to(folder).as_posix()] = text
    return texts
