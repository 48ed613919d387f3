"""A module's outline is parsed at once, and a function's body when it is first asked for."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

from pytest_d4r.errors import InputError
from pytest_d4r.model import Module
from pytest_d4r.ptx.grammar import (
    IDENTIFIER,
    LINKAGES,
    SPACES,
    PtxSyntaxError,
    Tokens,
    blank_comments,
    call_operands,
    declare,
    integer,
    label_list,
    operand,
    skip_brackets,
)
from pytest_d4r.ptx.syntax import Body, Function, Instruction, Name, Operand, Scope, Variable
from pytest_d4r.support import limits
from pytest_d4r.support.text import suggest

_BRACE = re.compile(r"[{}]")
# The lookahead leaves out a kernel that is only declared.
_ENTRY = re.compile(rf"\.entry\s+((?>{IDENTIFIER}))(?!\s*+(?:\([^()]*+\))?\s*+;)")
_FILE = re.compile(r'\.file\s+\d+\s*"[^"]*"(?:\s*,\s*\w+)*')
# What can follow a prototype that has no `;`, as CUDA 3 and 4 wrote them.
_TOP_LEVEL = {"", "@"} | {
    f".{word}" for word in (*LINKAGES, *SPACES, "entry", "func", "file", "section", "alias")
}
# The lookbehind leaves out a modifier, as in `ld.global`.
_GLOBAL_DECLARATION = re.compile(r"\.global(?<![\w:].{7})(?!\s+\.align\s+\d+\s+\w)")
_LABEL_LISTS = (".branchtargets", ".calltargets")
_PASSED_OVER = (".pragma", ".callprototype")
_NAME = re.compile(IDENTIFIER, re.ASCII)
_STATEMENT = re.compile(
    rf"""\s*+(?:
        (?P<label>(?>{IDENTIFIER}))\s*+:(?!:)
      | (?P<instruction>
            (?:@\s*(?P<negated>!?)\s*(?P<guard>(?>{IDENTIFIER}))\s*)?
            (?P<opcode>[a-z]\w*+(?:\s*\.(?:\w|::)++)*+) (?P<operands>[^;]*+);)
      | (?P<brace>[{{}}])
      | (?P<ignored>;|@@DWARF[^\n]*|\.target\s+\w+(?:\s*,\s*\w+)*|\.loc\s+\d+\s+\d+\s+\d+
            (?:\s*,\s*function_name[^,]*,\s*inlined_at\s+\d+\s+\d+\s+\d+)?)
      | (?P<directive>\.[^;]*+);
      | (?P<stray>\S)
      | (?P<end>\Z)  # or else space at the end would be searched again from each of its characters
    )""",
    re.VERBOSE | re.ASCII,
)
# Commas inside brackets do not separate operands.
_OPERAND_TEXT = re.compile(r"(?:[^,\[{]++|\[[^\]]*+\]?|\{[^}]*+\}?)++")


def entry_names(text: str) -> list[str]:
    """The defined kernels, also of a module that does not parse: a driver may still accept it."""
    return list(dict.fromkeys(_ENTRY.findall(blank_comments(text))))


@lru_cache(maxsize=16)
def parse(module: Module) -> "ParsedModule":
    return ParsedModule(module.ptx, module.origin)


class ParsedModule:
    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        self.origin = origin
        self.version = ""
        self.target = ""
        self.address_bits = 64
        self.header_end = 0  # where declarations may be added
        self.scope = Scope()
        self.functions: dict[str, Function] = {}
        self._code = blank_comments(text)
        self._bodies: dict[str, Body] = {}
        self._operands: dict[str, Operand] = {}
        self._variables = 0
        self._counted = (0, 1)  # the last position whose line was asked for, and that line
        tokens = Tokens(self._code)
        try:
            while tokens.next:
                self._top_level(tokens)
        except PtxSyntaxError as error:
            raise self.error(self._line(tokens.start), str(error)) from None

    @cached_property
    def entries(self) -> list[str]:
        """The kernels that are defined. One that is only declared is launched from another."""
        return [name for name, each in self.functions.items() if each.is_entry and each.body_span]

    @cached_property
    def has_globals(self) -> bool:
        """Whether one launch can leave state behind for the next."""
        return _GLOBAL_DECLARATION.search(self._code) is not None

    def entry(self, name: str) -> Function:
        if name not in self.entries:
            raise InputError(f"{self.origin} has no kernel {name!r}. {suggest(name, self.entries)}")
        return self.functions[name]

    def body(self, function: Function) -> Body:
        if function.name not in self._bodies:
            self._bodies[function.name] = self._parse_body(function)
        return self._bodies[function.name]

    def body_text(self, function: Function) -> str:
        """Without its comments."""
        return self._code[slice(*function.body_span)] if function.body_span else ""

    def statement(self, instruction: Instruction) -> str:
        """The instruction's text on one line."""
        return " ".join(self._code[instruction.start : instruction.end].split())

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.origin}:{line}: {problem}")

    def _line(self, position: int) -> int:
        """Counts on from the last answer, since counting from the top would be quadratic."""
        counted, line = self._counted if position >= self._counted[0] else (0, 1)
        self._counted = (position, line + self._code.count("\n", counted, position))
        return self._counted[1]

    def _count(self, declared: list[Variable]) -> list[Variable]:
        """`name<N>` declares many in a few characters, so a module's total has a limit."""
        self._variables += len(declared)
        if self._variables > limits.NUMBERED_NAMES + len(self.text):
            raise PtxSyntaxError(
                f"it is past the limit of {limits.NUMBERED_NAMES:,} numbered names"
            )
        return declared

    def _top_level(self, tokens: Tokens) -> None:
        start = tokens.start
        word = tokens.next
        if word in (".version", ".target", ".address_size"):
            self._header(tokens)
        elif word == ".file" and (file := _FILE.match(self._code, start)):
            tokens.seek(file.end())
        elif word in (".file", ".loc", "@"):
            newline = self._code.find("\n", start)
            tokens.seek(len(self._code) if newline < 0 else newline + 1)
        elif word == ".section":
            while tokens.next != "{":
                tokens.take()
            self._skip_block(tokens)
        elif word == ".alias":
            self._alias(tokens)
        elif word in (".pragma", ";"):
            tokens.skip_past(";")
        else:
            while tokens.next[1:] in LINKAGES:
                tokens.take()
            if tokens.next in (".entry", ".func"):
                self._function(tokens, start)
            else:
                tokens.seek(start)
                self._count(declare(tokens, self.scope, self._line(start)))
                tokens.expect(";")

    def _alias(self, tokens: Tokens) -> None:
        tokens.take()
        alias = tokens.name()
        tokens.expect(",")
        target = tokens.name()
        if target not in self.functions:
            raise PtxSyntaxError(f"{target} is not a function")
        self.functions[alias] = self.functions[target]

    def _header(self, tokens: Tokens) -> None:
        word = tokens.take()
        self.header_end = tokens.end
        value = tokens.take()
        while tokens.accept(","):
            self.header_end = tokens.end
            tokens.take()
        if word == ".version":
            self.version = value
        elif word == ".target":
            self.target = value
        else:
            self.address_bits = 32 if value == "32" else 64

    def _function(self, tokens: Tokens, start: int) -> None:
        line = self._line(start)
        is_entry = tokens.take() == ".entry"
        if tokens.accept(".attribute"):
            skip_brackets(tokens)
        results = self._parameters(tokens, line)
        name = tokens.name()
        parameters = self._parameters(tokens, line)
        blocks = {}
        grid_counts_clusters = False
        while tokens.next not in ("{", ";") and tokens.next not in _TOP_LEVEL:
            word = tokens.take()
            if word == ".pragma":
                tokens.skip_past(";")
            elif word in (".maxntid", ".reqntid", ".reqnctapercluster"):
                blocks[word] = _block_sides(tokens)
            elif word == ".blocksareclusters":
                grid_counts_clusters = True
        span = None
        if tokens.next == "{":
            span = self._skip_block(tokens)
        elif not tokens.accept(";") and is_entry:
            raise tokens.unexpected(f"the body of {name}")
        if span or name not in self.functions:
            self.functions[name] = Function(
                name,
                is_entry=is_entry,
                parameters=parameters,
                results=results,
                line=line,
                start=start,
                body_span=span,
                largest_block=blocks.get(".maxntid", ()),
                required_block=blocks.get(".reqntid", ()),
                required_cluster=blocks.get(".reqnctapercluster", (1, 1, 1)),
                grid_counts_clusters=grid_counts_clusters,
            )

    def _parameters(self, tokens: Tokens, line: int) -> tuple[Variable, ...]:
        parameters: list[Variable] = []
        if tokens.accept("("):
            while not tokens.accept(")"):
                if parameters:
                    tokens.expect(",")
                parameters += self._count(declare(tokens, Scope(), line, several=False))
        return tuple(parameters)

    def _skip_block(self, tokens: Tokens) -> tuple[int, int]:
        start = tokens.end
        depth = 1
        for brace in _BRACE.finditer(self._code, start):
            depth += 1 if brace[0] == "{" else -1
            if depth > limits.NESTING:
                raise PtxSyntaxError(f"braces nest more than {limits.NESTING} deep")
            if not depth:
                tokens.seek(brace.end())
                return start, brace.start()
        raise PtxSyntaxError("this `{` is never closed. Is the file cut off?")

    def _parse_body(self, function: Function) -> Body:
        if not function.body_span:
            raise self.error(function.line, f"{function.name} is declared but not defined")
        signature = function.parameters + function.results
        outer = Scope(self.scope, variables={each.name: each for each in signature})
        scope = Scope(outer)
        body = Body(instructions=[], scopes=[outer, scope])
        label = ""  # the last one, which names a list of branch targets that follows it
        enclosing: list[Scope] = []  # to go back to at each `}`
        hidings = 0
        is_in_use = False  # whether an instruction may already have looked into `scope`
        line = function.line
        self._counted = (function.start, line)
        try:
            for match in _STATEMENT.finditer(self._code, *function.body_span):
                kind = match.lastgroup or ""
                line = self._line(match.start(kind))
                if kind == "instruction":
                    body.instructions.append(self._instruction(match, scope, line))
                    is_in_use = True
                elif kind == "label":
                    label = match[kind]
                    scope.labels[label] = len(body.instructions)
                elif kind == "directive" and ".func" in match[kind].split(maxsplit=2)[:2]:
                    prototype = Tokens(self._code)
                    prototype.seek(match.start(kind))
                    self._top_level(prototype)
                elif kind == "directive":
                    if is_in_use and _hides_a_name(match[kind], scope):
                        hidings += 1
                        if hidings > limits.REDECLARATIONS:  # each makes every later lookup longer
                            raise PtxSyntaxError(
                                f"past the limit of {limits.REDECLARATIONS:,} redeclarations"
                            )
                        # A declaration holds only from its place on. Labels hold in all the block.
                        scope = Scope(scope, labels=scope.labels, label_lists=scope.label_lists)
                        body.scopes.append(scope)
                        is_in_use = False
                    self._count(_directive(match[kind], scope, label=label, line=line))
                elif match[kind] == "{":
                    enclosing.append(scope)
                    scope = Scope(scope)
                    body.scopes.append(scope)
                    is_in_use = False
                elif match[kind] == "}" and enclosing:
                    scope = enclosing.pop()
                    is_in_use = True
                elif kind == "stray" and not " " < match[kind] <= "~":
                    raise PtxSyntaxError(f"the character {match[kind]!a} is not allowed in PTX")
                elif kind not in ("ignored", "end"):
                    raise PtxSyntaxError("not a statement. Is a `;` missing?")
        except PtxSyntaxError as error:
            raise self.error(line, str(error)) from None
        return body

    def _instruction(self, match: re.Match[str], scope: Scope, line: int) -> Instruction:
        negated, guard, opcode, text = match.group("negated", "guard", "opcode", "operands")
        opcode = "".join(opcode.split())
        if opcode.startswith("call"):
            operands = call_operands(Tokens(text))
        else:
            # Most operands recur, and looking one up is much quicker than parsing it.
            known = self._operands
            operands = tuple([known.get(each) or self._operand(each) for each in _pieces(text)])
        predicate = Name(guard, bool(negated)) if guard else None
        start, end = match.span("instruction")
        return Instruction(
            opcode, operands, guard=predicate, scope=scope, line=line, start=start, end=end
        )

    def _operand(self, text: str) -> Operand:
        parsed: Operand
        if _NAME.fullmatch(text) and text != "WARP_SZ":
            parsed = Name(text)
        else:
            tokens = Tokens(text)
            parsed = operand(tokens)
            if tokens.next:
                raise tokens.unexpected("`,` or `;`")
        self._operands[text] = parsed
        return parsed


def _block_sides(tokens: Tokens) -> tuple[int, ...]:
    sides = [integer(tokens)]
    while tokens.accept(","):
        sides.append(integer(tokens))
    return (*sides, 1, 1)[:3]


def _hides_a_name(directive: str, scope: Scope) -> bool:
    tokens = Tokens(directive)
    if tokens.next in (*_LABEL_LISTS, *_PASSED_OVER):
        return False
    trial = Scope(scope)
    declare(tokens, trial, line=0)
    return trial.hides_a_name()


def _pieces(text: str) -> Iterator[str]:
    """The text of each operand."""
    is_flat = "[" not in text and "{" not in text
    pieces = text.split(",") if is_flat else _OPERAND_TEXT.findall(text)
    return filter(None, map(str.strip, pieces))


def _directive(text: str, scope: Scope, label: str, line: int) -> list[Variable]:
    tokens = Tokens(text)
    if tokens.next in _LABEL_LISTS:
        if scope.labels.pop(label, None) is None:
            raise PtxSyntaxError(f"{tokens.next} needs a label")
        earlier = sum(map(len, scope.label_lists.values())) if "<" in text else 0
        scope.label_lists[label] = tuple(label_list(tokens, earlier))
    elif tokens.next not in _PASSED_OVER:
        declared = declare(tokens, scope, line)
        if tokens.next:
            raise tokens.unexpected("`;`")
        return declared
    return []
