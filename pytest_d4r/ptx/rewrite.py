"""Edits of parsed PTX that keep the rest of the text, and its line numbers, as they were."""

from collections.abc import Iterator, Sequence

from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.syntax import Function, Instruction, names_in, spell


class Editor:
    def __init__(self, parsed: ParsedModule) -> None:
        self.parsed = parsed
        self._edits: list[tuple[int, int, str]] = []

    def splice(self, start: int, end: int, text: str) -> None:
        self._edits.append((start, end, text))

    def insert(self, position: int, text: str) -> None:
        self.splice(position, position, text)

    def replace(self, instruction: Instruction, statements: Sequence[str]) -> None:
        """The statements get a scope of their own, so they can declare registers."""
        newlines = "\n" * self.parsed.text.count("\n", instruction.start, instruction.end)
        self.splice(instruction.start, instruction.end, f"{{ {' '.join(statements)} }}{newlines}")

    def declare(self, text: str) -> None:
        self.insert(self.parsed.header_end, f" {text}")

    def text(self) -> str:
        pieces = []
        position = 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            if start < position:
                line = self.parsed.text.count("\n", 0, start) + 1
                raise self.parsed.error(line, "two edits overlap here")
            pieces += [self.parsed.text[position:start], text]
            position = end
        return "".join([*pieces, self.parsed.text[position:]])


def guard_of(instruction: Instruction) -> str:
    return f"@{spell(instruction.guard)} " if instruction.guard else ""


def reachable(parsed: ParsedModule, kernel: str) -> Iterator[Function]:
    """The kernel, and every defined function that it may call."""
    pending = [parsed.entry(kernel)]
    seen = set(pending)
    while pending:
        function = pending.pop()
        yield function
        for name in _referenced(parsed, function):
            callee = parsed.functions.get(name)
            if callee and callee.body_span and not callee.is_entry and callee not in seen:
                seen.add(callee)
                pending.append(callee)


def _referenced(parsed: ParsedModule, function: Function) -> Iterator[str]:
    if all(other.is_entry for other in parsed.functions.values()):
        return  # there is nothing to call, so the body need not be parsed
    names: set[str] = set()
    for instruction in parsed.body(function).instructions:
        for operand in instruction.operands:
            names.update(each.text for each in names_in(operand))
    pending = sorted(names)
    while pending:
        name = pending.pop()
        yield name
        if table := parsed.scope.variables.get(name):  # its initial values can name functions too
            for value in table.initializer:
                fresh = [each.text for each in names_in(value) if each.text not in names]
                names.update(fresh)
                pending += fresh
