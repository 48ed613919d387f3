"""What looks like launches under a named folder, and belongs to no capture that is replayed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_d4r.sources.capture.d4r_layout import index_dumps
from pytest_d4r.sources.capture.folder import SEARCH_DEPTH
from pytest_d4r.sources.capture.layouts import LAUNCH_FOLDER
from pytest_d4r.sources.capture.own_layout import LAUNCHES, MANIFEST
from pytest_d4r.sources.capture.store import PACK_NAME

_PACK_SUFFIX = Path(PACK_NAME).suffix
_PARTS = ("replay", LAUNCHES, "dump")  # the folders of a capture that hold its launches' files
_OF_A_LAUNCH = ("manifest.txt", "args.bin")
_NOT_FOUND = (
    f"it holds a capture, but lies inside another or more than {SEARCH_DEPTH} folders down. "
    "Name it too."
)


@dataclass(frozen=True)
class Stray:
    path: Path
    why: str

    def __str__(self) -> str:
        return f"{self.path} is not replayed: {self.why} Mend it, or move it away."


def find_strays(named: Mapping[Path, Sequence[Path]]) -> list[Stray]:
    """`named` has the roots of the captures found under each path. Hidden names are passed over."""
    real_roots = {os.path.realpath(root) for roots in named.values() for root in roots}
    strays: dict[str, Stray] = {}
    for path in named:
        for stray in _walk(path, real_roots, SEARCH_DEPTH):
            strays.setdefault(os.path.realpath(stray.path), stray)
    return list(strays.values())


def _walk(folder: Path, roots: set[str], depth: int) -> Iterator[Stray]:
    """Links are followed as far down as the search for captures follows them."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except NotADirectoryError:
        return
    except OSError:
        yield Stray(folder, "it cannot be listed.")
        return
    if not entries and 0 <= depth < SEARCH_DEPTH and not _in_a_capture(folder, roots):
        yield Stray(folder, "it is empty, as a submodule is until it is fetched.")
    if stray := _as_stray(folder, [entry.name for entry in entries], roots):
        yield stray
    for entry in entries:
        path = Path(entry)
        if entry.name.startswith(".") or LAUNCH_FOLDER.fullmatch(entry.name):
            continue
        if depth > 0 and entry.is_symlink() and not os.path.exists(path):
            yield Stray(path, "it is a link that leads nowhere.")
        elif entry.is_dir(follow_symlinks=depth > 0):
            if not (entry.name in _PARTS and os.path.realpath(folder) in roots):
                yield from _walk(path, roots, depth - 1)
            elif entry.name == "replay":
                others = (each for each in path.iterdir() if not LAUNCH_FOLDER.fullmatch(each.name))
                yield from filter(None, map(_as_misnamed, others))
            if stray := _as_misnamed(path):
                yield stray
        elif path.suffix.lower() == _PACK_SUFFIX and entry.name != PACK_NAME:
            yield Stray(path, f"a pack must be named {PACK_NAME}, in a folder of its own.")


def _as_misnamed(folder: Path) -> Stray | None:
    if folder.name.startswith(".") or not all((folder / name).is_file() for name in _OF_A_LAUNCH):
        return None
    return Stray(folder, "it holds a launch, and is not named replay-NUMBER-KERNEL.")


def _in_a_capture(folder: Path, roots: set[str]) -> bool:
    return not roots.isdisjoint(map(os.path.realpath, folder.parents))


def _as_stray(folder: Path, names: list[str], roots: set[str]) -> Stray | None:
    owner = folder.parent if folder.name in _PARTS else folder
    if not roots.isdisjoint(map(os.path.realpath, (folder, owner))):
        return None
    if PACK_NAME in names:
        return Stray(folder, f"its pack is empty, or {_NOT_FOUND}")
    if _holds_launches(folder, names):
        return Stray(owner, _NOT_FOUND)
    # Beside `replay`, the dumps are those of a capture that is reported by itself.
    if index_dumps(names) and not any(owner.glob("replay/replay-*")):
        return Stray(owner, "it has outputs and no inputs, which D4R_CUDA_REPLAY_DUMP_DIR records.")
    return None


def _holds_launches(folder: Path, names: list[str]) -> bool:
    if folder.name == LAUNCHES:
        return any(os.path.isfile(folder / name / MANIFEST) for name in names)
    # --d4r-work gives its folders such names too, and they have no manifest.
    launches = filter(LAUNCH_FOLDER.fullmatch, names)
    return any(os.path.isfile(folder / name / "manifest.txt") for name in launches)
