"""Keeps pytest from running anything that lies in a capture, which may be a stranger's.

This holds in every pytest run, so it imports little. A test that was passed over in silence could
turn a run green, so Python that pytest would run from a capture ends the run.
"""

import os
from fnmatch import fnmatch
from glob import glob
from pathlib import Path

import pytest

from pytest_d4r.sources.capture.layouts import is_capture

_CAPTURES = pytest.StashKey[dict[Path, bool]]()  # whether each folder is one


def refuse_initial_files(config: pytest.Config) -> None:
    """pytest is about to import conftest.py from each place for tests, and its `test*` folders."""
    here = config.invocation_params.dir
    named = config.known_args_namespace.file_or_dir
    if not named and here == config.rootpath:
        named = [
            each for place in config.getini("testpaths") for each in glob(place, recursive=True)
        ]
    places = [here / word.partition("::")[0] for word in named]
    files = [place for place in places if os.path.isfile(place)]
    folders = [place for place in places if os.path.isdir(place)] or [here] * (not files)
    folders += [inner for folder in folders for inner in folder.glob("test*")]
    folders += [file.parent for file in files]
    files += [each / "conftest.py" for folder in folders for each in (folder, *folder.parents)]
    for file in filter(os.path.isfile, [*files, *filter(None, [config.inipath])]):
        if _lies_in_a_capture(file.parent, config):
            raise pytest.UsageError(_refusal(file))


def is_passed_over(path: Path, config: pytest.Config) -> bool:
    """For a file or a folder that pytest is about to collect."""
    is_folder = path.is_dir()
    if not _lies_in_a_capture(path if is_folder else path.parent, config):
        return False
    patterns = ["conftest.py", *config.getini("python_files")]
    for file in path.rglob("*.py") if is_folder else [path]:
        if any(fnmatch(file.name, pattern) for pattern in patterns):
            raise pytest.Collector.CollectError(_refusal(file))
    return True


def _lies_in_a_capture(folder: Path, config: pytest.Config) -> bool:
    known = config.stash.setdefault(_CAPTURES, {})
    for each in (folder, *folder.parents):
        if each not in known:
            known[each] = is_capture(each)
        if known[each] or each == config.rootpath:  # a home folder may hold launches too
            return known[each]
    return False


def _refusal(file: Path) -> str:
    from pytest_d4r.support.text import printable

    return printable(
        f"{file} lies in a capture. A capture is data, and may hold nothing that pytest runs. "
        "If the file is yours, move it out. If not, delete it, and never start pytest there."
    )
