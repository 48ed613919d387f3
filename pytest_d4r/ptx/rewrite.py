"""Edits of parsed PTX that keep the rest of the text, and its line numbers, as they were.

Two edits are ready-made: an instruction as the call of an external function, and `roundf` without
an explicit rounding mode.
"""

from collections.abc import Iterator, Sequence

from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.syntax import (
    TYPE_BYTES,
    Address,
    Function,
    Instruction,
    Name,
    Operand,
    family,
    names_in,
    register_type,
    spell,
    split_operands,
    types_in,
)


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
        self.overwrite(instruction, f"{{ {' '.join(statements)} }}")

    def overwrite(self, instruction: Instruction, text: str) -> None:
        newlines = "\n" * self.parsed.text.count("\n", instruction.start, instruction.end)
        self.splice(instruction.start, instruction.end, text + newlines)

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


def replace_with_call(editor: Editor, instruction: Instruction, function: str) -> str:
    """The operands become its arguments, in order. Returns the declaration that it needs."""
    results, sources = split_operands(instruction)
    types = _argument_types(instruction, sources)
    result_types = [register_type(instruction, each) for each in results]
    has_offset = any(isinstance(each, Address) and each.offset for each in instruction.operands)
    if len(results) > 1 or has_offset or not {*types, *result_types} <= {"b16", "b32", "b64"}:
        raise editor.parsed.error(
            instruction.line,
            f"`{editor.parsed.statement(instruction)}` cannot become a call: "
            "that takes at most one result, no address offset, "
            "and only values of 16, 32 or 64 bits. Use a splice.",
        )
    statements = _moves_to_registers(instruction, sources, types)
    if results:
        statements.append(f".param .{result_types[0]} d4r_r;")
    for n, kind in enumerate(types):
        statements.append(f".param .{kind} d4r_a{n}; st.param.{kind} [d4r_a{n}], d4r_v{n};")
    arguments = ", ".join(f"d4r_a{n}" for n in range(len(types)))
    if results:
        statements.append(f"call (d4r_r), {function}, ({arguments});")
        statements.append(f"ld.param.{result_types[0]} {spell(results[0])}, [d4r_r];")
    else:
        statements.append(f"call {function}, ({arguments});")
    editor.replace(instruction, _under_guard(instruction, statements))
    returns = f"(.param .{result_types[0]} d4r_result) " if results else ""
    parameters = ", ".join(f".param .{kind} d4r_p{n}" for n, kind in enumerate(types))
    return f".extern .func {returns}{function}({parameters});"


def _moves_to_registers(
    instruction: Instruction, sources: list[Operand], types: list[str]
) -> list[str]:
    """Each source goes to a register `d4r_vN` that has its argument's width."""
    statements = []
    for n, (source, kind) in enumerate(zip(sources, types, strict=True)):
        held = register_type(instruction, source) or kind
        move = f"mov.{kind}" if held == kind else f"cvt.u{kind[1:]}.u{held[1:]}"
        statements.append(f".reg .{kind} d4r_v{n}; {move} d4r_v{n}, {spell(source)};")
    return statements


def _under_guard(instruction: Instruction, statements: list[str]) -> list[str]:
    """The stores that pass arguments take no guard, so a branch skips them."""
    guard = instruction.guard
    if not guard:
        return statements
    skip = f"d4r_skip_{instruction.start}"
    unless = spell(Name(guard.text, negated=not guard.negated))
    return [f"@{unless} bra {skip};", "{", *statements, "}", f"{skip}:"]


def _argument_types(instruction: Instruction, sources: list[Operand]) -> list[str]:
    named = types_in(instruction)
    own = f"b{8 * TYPE_BYTES[named[-1]]}" if named else "b32"
    if family(instruction) == "sust" and ".2d." in instruction.opcode:
        handle_and_coordinates = ["b64", "b32", "b32"]
        return handle_and_coordinates + [own] * (len(sources) - 3)
    return [register_type(instruction, each) or own for each in sources]


_SUMS = {"add.rz.f32", "add.rz.ftz.f32", "add.ftz.rz.f32"}
_TRUNCATIONS = {"cvt.rzi.f32.f32", "cvt.rzi.ftz.f32.f32"}


def replace_roundf(editor: Editor, function: Function) -> int:
    """One explicit rounding mode slows a whole kernel under ZLUDA, so this removes `roundf`'s.

    Compilers emit `add.rz t, x, h` with h = copysign(0.5, x), and then `cvt.rzi d, t`. The rewrite
    adds to nearest, finds that sum's exact error, and steps toward zero where it rounded outward.
    That is `add.rz` bit for bit for any operands, so nothing needs to be proved about h.
    """
    instructions = editor.parsed.body(function).instructions
    truncated = {each.operands[1:] for each in instructions if each.opcode in _TRUNCATIONS}
    sums = [
        each
        for each in instructions
        if each.opcode in _SUMS
        and len(each.operands) == 3
        and each.operands[:1] in truncated
        and names_in(each.operands[0])
    ]
    for each in sums:
        editor.replace(each, _sum_toward_zero(each))
    return len(sums)


def _sum_toward_zero(add: Instruction) -> list[str]:
    target, a, b = map(spell, add.operands)
    ftz = ".ftz" if ".ftz" in add.opcode else ""
    # `.rn` is the default mode. It is spelled out so that no product is fused into these sums.
    return [
        ".reg .b32 d4r_a, d4r_b, d4r_big, d4r_small, d4r_sum, d4r_part; .reg .pred d4r_p;",
        f"mov.f32 d4r_a, {a}; mov.f32 d4r_b, {b};",
        f"add.rn{ftz}.f32 d4r_sum, d4r_a, d4r_b;",
        "abs.f32 d4r_big, d4r_a; abs.f32 d4r_small, d4r_b;",
        "setp.ge.f32 d4r_p, d4r_big, d4r_small;",
        "selp.b32 d4r_big, d4r_a, d4r_b, d4r_p; selp.b32 d4r_small, d4r_b, d4r_a, d4r_p;",
        # With |big| >= |small|, sum - big is exact: it is what the sum took from `small`.
        f"sub.rn{ftz}.f32 d4r_part, d4r_sum, d4r_big;",
        "and.b32 d4r_a, d4r_sum, 0x80000000;",
        "xor.b32 d4r_part, d4r_part, d4r_a; xor.b32 d4r_small, d4r_small, d4r_a;",
        f"setp.gt{ftz}.f32 d4r_p, d4r_part, d4r_small;",
        "xor.b32 d4r_a, d4r_sum, d4r_a; setp.ne.and.u32 d4r_p, d4r_a, 0, d4r_p;",
        "@d4r_p sub.u32 d4r_sum, d4r_sum, 1;",
        f"{guard_of(add)}mov.b32 {target}, d4r_sum;",
    ]
