"""Rewrites of a compiler's output."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor, replace_roundf

# The newest PTX that each driver accepts, where that is not (major - 4).minor.
_PTX_OF_DRIVER = {(12, 6): (8, 5), (12, 7): (8, 6), (12, 8): (8, 7), (12, 9): (8, 8)}
_VERSION = re.compile(r"^(\s*\.version\s+)(\d+)\.(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Pass:
    key: str  # changes whenever the rewrite may. With none, the rewrite runs on every build.
    rewrite: Callable[[str], str]


def _strip_line_info(ptx: str) -> str:
    return re.sub(r"^[ \t]*\.(loc|file)\s.*\n", "", ptx, flags=re.MULTILINE)


def _roundf(ptx: str) -> str:
    editor = Editor(ParsedModule(ptx, "the compiled module"))
    for function in editor.parsed.functions.values():
        if function.body_span:
            replace_roundf(editor, function)
    return editor.text()


BUILT_IN = {
    "strip_line_info": Pass("strip_line_info", _strip_line_info),
    "roundf": Pass("roundf", _roundf),
}


def newest_ptx(driver: tuple[int, int]) -> tuple[int, int]:
    major, minor = driver
    return _PTX_OF_DRIVER.get(driver, (major - 4, minor))


def hold_version(ptx: str, newest: tuple[int, int]) -> str:
    """Lowers `.version`. The driver then refuses only an instruction that it lacks, by name."""

    def held(match: re.Match[str]) -> str:
        major, minor = min((int(match[2]), int(match[3])), newest)
        return f"{match[1]}{major}.{minor}"

    return _VERSION.sub(held, ptx, count=1)
