"""Takes this machine's paths out of what people share: reports, packs and recordings.

A path is respelled so that it still leads to its file from the project's root, which keeps the
commands in a report usable. With the root /home/ann/zluda:

    /home/ann/zluda/captures/a  ->  ./captures/a
    /home/ann/.cache/x          ->  ~/.cache/x
    /scratch/ann/b              ->  ../../../scratch/${USER}/b
    /opt/rocm/lib               ->  as it is, since it is alike on every machine

Only folders that exist here count as the start of a path, so other text stays as it is.
"""

import dataclasses
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_SYSTEM_FOLDERS = ("bin", "dev", "etc", "lib", "lib64", "nix", "opt", "proc", "sbin", "sys", "usr")
_BEFORE_A_PATH = r"(?:(?<![\w./\\~})-])|(?<=-[IL])|(?<=file://))"
# A space does not end a folder's name: "zluda copy" is not in "zluda".
_REST_OF_A_PATH = r"""([/\\][\w./\\@+-]*|(?=[\n"',:;)]|\.(?:\s|$)|$))"""
_FILE_DIRECTIVE = re.compile(r'^([ \t]*\.file[ \t]+\d+[ \t]+")([^"\n]+)', re.MULTILINE)


def without_paths(value: T, root: Path | None = None) -> T:
    """Of text, or of records and containers that hold it. `root` is the working folder if None."""
    respelled: T = _Speller(root or Path.cwd()).value(value)
    return respelled


def without_source_paths(ptx: str) -> str:
    """Respells the `.file` lines that name the user's own files. No line moves.

    A vendor's module stays as it is, since d4r finds a native object by a hash of its text.
    """
    if ".file" not in ptx:
        return ptx
    own = [folder for folder in (Path.cwd(), _home()) if folder and folder != folder.parent]

    def respell(match: re.Match[str]) -> str:
        path = match[2].replace("\\\\", "\\")
        is_own = os.path.isfile(path) or any(map(Path(path).is_relative_to, own))
        if not (is_own and os.path.isabs(path)):
            return match[0]
        return match[1] + without_paths(path).replace("\\", "/")

    return _FILE_DIRECTIVE.sub(respell, ptx)


class _Speller:
    def __init__(self, root: Path) -> None:
        self._root = root

    @cached_property
    def _spellings(self) -> dict[str, str]:
        return _spellings(self._root)

    @cached_property
    def _path(self) -> re.Pattern[str]:
        starts = "|".join(map(re.escape, sorted(self._spellings, key=len, reverse=True)))
        return re.compile(f"{_BEFORE_A_PATH}({starts}){_REST_OF_A_PATH}")

    def value(self, value: Any) -> Any:
        """The very same object, if it holds no path."""
        if isinstance(value, str):
            if "/" not in value and "\\" not in value:
                return value
            return text if (text := self._path.sub(self._respell, value)) != value else value
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, PurePath):
            return type(value)(self.value(str(value))) if value.is_absolute() else value
        if isinstance(value, Mapping):
            changes = self._changes(value)
            return {**value, **changes} if changes else value
        if isinstance(value, list | tuple):
            if not (changes := self._changes(dict(enumerate(value)))):
                return value
            items = [changes.get(index, item) for index, item in enumerate(value)]
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, msgspec.Struct):
            changes = self._changes(msgspec.structs.asdict(value))
            return msgspec.structs.replace(value, **changes) if changes else value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            changes = self._changes(
                {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            )
            return dataclasses.replace(value, **changes) if changes else value
        return value

    def _changes(self, items: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: new for key, old in items.items() if (new := self.value(old)) is not old}

    def _respell(self, match: re.Match[str]) -> str:
        start = self._spellings[match[1]]
        return start + (match[2] if start == "." else _without_user(match[2]))


def _spellings(root: Path) -> dict[str, str]:
    """For each folder that a path may start with, what stands for it. A later row overrules."""
    real = Path(os.path.realpath(root))
    tops = []
    with suppress(OSError):
        tops = [Path(entry) for entry in os.scandir(real.anchor) if entry.is_dir()]
    rows = [(top, _without_user(os.path.relpath(top, real))) for top in (*tops, *real.parents)]
    rows += [(top, str(top)) for top in tops if top.name in _SYSTEM_FOLDERS]
    if home := _home():
        rows += [(home, "~"), (Path(os.path.realpath(home)), "~")]
    rows += [(root.absolute(), "."), (real, ".")]
    return {
        text: spelling.replace(os.sep, "/")
        for folder, spelling in rows
        if folder != folder.parent
        for text in (str(folder), folder.as_posix())
    }


def _home() -> Path | None:
    home = Path(os.path.expanduser("~"))
    return home if home.is_absolute() else None


def _without_user(path: str) -> str:
    """The shell puts the name back."""
    name, variable = ("USERNAME", "%USERNAME%") if sys.platform == "win32" else ("USER", "${USER}")
    user = os.environ.get(name, "")
    if user in ("", "root"):
        return path
    return re.sub(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", lambda _: variable, path)
