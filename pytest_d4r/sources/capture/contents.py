"""A digest of a capture's launches, which is the same on any machine and under any name."""

import os
from pathlib import Path

from pytest_d4r.sources.capture.facts import FACTS_NAME
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.capture.store import PackStore
from pytest_d4r.support.digests import digest, file_digest
from pytest_d4r.support.outputs import MARKER

WHOLE_BYTES = 256 << 20  # a folder with more is not read whole, as each shard would read it all
_END_BYTES = 64 << 10
_BULK_SUFFIXES = (".bin", ".log")


def capture_digest(capture: Capture) -> str:
    """A pack's index has the digests of all its blocks. A folder's modules do not go in."""
    if isinstance(capture.store, PackStore):
        return capture.store.digest
    root = capture.root
    tops = [FACTS_NAME, "run/run.log", "dump", *(entry.folder for entry in capture.entries)]
    files = sorted({file for top in tops for file in _files(root / top)})
    sizes = {file: file.stat().st_size for file in files}
    is_large = sum(sizes.values()) > WHOLE_BYTES
    words = []
    for file, size in sizes.items():
        is_sampled = is_large and file.suffix in _BULK_SUFFIXES and size > 2 * _END_BYTES
        words.append(file.relative_to(root).as_posix())
        words.append(_ends_digest(file, size) if is_sampled else contents_digest(file))
    if is_large:
        # A recording of ours lists the digests that its files had, which covers their middles.
        words.append(contents_digest(root / MARKER))
    return digest(*words)


def contents_digest(path: Path) -> str:
    """Empty for a file that cannot be read. The launch that needs it will say so."""
    return file_digest(path) if os.path.isfile(path) and os.access(path, os.R_OK) else ""


def _files(top: Path) -> list[Path]:
    """Without hidden ones, which a file manager may leave on one machine."""
    found = [top, *top.glob("*"), *top.glob("gpu-output/*")]
    return [path for path in found if not path.name.startswith(".") and os.path.isfile(path)]


def _ends_digest(path: Path, size: int) -> str:
    try:
        with path.open("rb", buffering=0) as stream:
            head = stream.read(_END_BYTES)
            stream.seek(size - _END_BYTES)
            return digest(str(size), head, stream.read(_END_BYTES))
    except OSError:
        return ""
