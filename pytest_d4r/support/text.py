"""Text on its way in from a file, and on its way out to a terminal.

`decode_text` is the one place where a file's bytes become text. It guesses no encoding, since a
wrong guess would be written back as other characters. `printable` is the one way out, since a
capture may be a stranger's. The rest are the words that messages share.
"""

import codecs
import difflib
import re
from collections.abc import Collection
from pathlib import Path

from pytest_d4r.errors import InputError
from pytest_d4r.support import limits
from pytest_d4r.support.files import read_bytes

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_LONE_CR = re.compile(r"\r(?!\n)")
# Controls, other line separators, marks that turn the direction of writing, and undecoded bytes.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# GitHub obeys `::name::` at the start of a line. It, Azure and TeamCity obey `##name[` anywhere.
_CI_COMMAND = re.compile(r"^([^\S\n]*+:):|(#)#(?=\w*+\[)", re.MULTILINE)
_BREAK_TO_MARGIN = re.compile(r"\n(?=\S)")
_DEEPEST_INDENT = 16
_TAIL_LINES = 40
_LONGEST_SUGGESTED = 200  # difflib's cost grows with the square of a word's length


def decode_text(data: bytes, source: object, *, keep_bytes: bool = False) -> str:
    """As UTF-8, or as a byte order mark says. A lone CR becomes LF, and CRLF stays.

    `keep_bytes` is for code that a compiler reads as bytes, where any may stand in a comment. They
    become surrogates, which encode back to the same bytes.
    """
    marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks))
    encoding = next(marked, "utf-8")
    try:
        text = data.decode(encoding, "surrogateescape" if keep_bytes else "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{source} is not valid {encoding.upper()}: line {line} has the byte "
            f"{data[error.start]:#04x}. Save it with the encoding UTF-8."
        ) from None
    if "\0" in text.rstrip("\0"):  # a C string ends in one
        raise InputError(
            f"{source} has NUL bytes, so it is damaged, or is UTF-16 with no byte order mark. "
            "Save it with the encoding UTF-8."
        )
    return _LONE_CR.sub("\n", text.removeprefix("\ufeff"))


def read_text(path: Path, limit: int = limits.TEXT_BYTES, *, keep_bytes: bool = False) -> str:
    return decode_text(read_bytes(path, limit), path, keep_bytes=keep_bytes)


def printable(*lines: str) -> str:
    """The lines joined, with `?` for whatever a terminal or a CI runner would obey.

    Only an argument can start a line at the margin: what follows a break inside one is indented.
    """
    return _CI_COMMAND.sub(r"\1\2?", "\n".join(map(_printable_line, lines)))


def _printable_line(line: str) -> str:
    line = _UNPRINTABLE.sub("?", line.replace("\r\n", "\n"))
    indent = min(len(line) - len(line.lstrip(" ")), _DEEPEST_INDENT) + 2
    return _BREAK_TO_MARGIN.sub("\n" + " " * indent, line)


def tail(log: str) -> str:
    return "\n".join(log.strip().splitlines()[-_TAIL_LINES:])


def listing(names: Collection[str], most: int = 30) -> str:
    shown = ", ".join(list(names)[:most]) or "(none)"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def suggest(word: str, valid: Collection[str]) -> str:
    """A sentence with the nearest spelling, or else with the choices."""
    if len(word) <= _LONGEST_SUGGESTED and (close := difflib.get_close_matches(word, valid, n=1)):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {listing(sorted(valid))}."


def counted(count: int, noun: str) -> str:
    """As in "1 launch" and "1,200 launches". `noun` is singular, and its last word is inflected."""
    return f"{count:,} {agreeing(count, noun, _plural(noun))}"


def agreeing(count: int, one: str, many: str) -> str:
    """For a verb or a pronoun, as in `agreeing(count, "differs", "differ")`."""
    return one if count == 1 else many


def _plural(noun: str) -> str:
    if noun.endswith(("s", "x", "ch", "sh")):
        return f"{noun}es"
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return f"{noun}s"
