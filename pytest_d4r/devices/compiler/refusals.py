"""Finds the PTX statements that ZLUDA's parser says it does not know."""

import re
from dataclasses import dataclass

# zoc prints a statement as it is. d4r_emit panics, with the statement as a Rust string.
_FROM_ZOC = re.compile(r"PtxError::Unrecognized\w+: (.*?)(?=\nPtxError::|\n?\Z)", re.DOTALL)
_FROM_EMIT = re.compile(r'Unrecognized(?:Statement|Directive)\("((?:[^"\\]|\\.)*)"\)')
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_OPCODE = re.compile(r"(?:@!?\S+\s+)?([^\s;]+)")


@dataclass(frozen=True)
class Refusal:
    statement: str  # its first line
    line: int
    offset: int  # in the module's text

    @property
    def opcode(self) -> str:
        match = _OPCODE.match(self.statement)
        return match[1] if match else self.statement


def is_parse_error(log: str) -> bool:
    return "PtxError::" in log or bool(_FROM_EMIT.search(log))


def find_refusals(log: str, ptx: str) -> list[Refusal]:
    statements = _FROM_ZOC.findall(log) or [_unescaped(each) for each in _FROM_EMIT.findall(log)]
    refusals: list[Refusal] = []
    offset = 0
    line = 1
    # The parser reports in the order of the text, so equal statements each find their own place.
    for statement in filter(None, map(str.strip, statements)):
        first_line = statement.splitlines()[0]
        found = _find(ptx, first_line, offset + 1 if refusals else 0)
        if found >= 0:
            line += ptx.count("\n", offset, found)
            offset = found
            refusals.append(Refusal(first_line, line, offset))
    return refusals


def _find(ptx: str, text: str, start: int) -> int:
    """As `str.find`, but not in a comment."""
    found = ptx.find(text, start)
    while found >= 0 and "//" in ptx[ptx.rfind("\n", 0, found) + 1 : found]:
        found = ptx.find(text, found + 1)
    return found


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text)
