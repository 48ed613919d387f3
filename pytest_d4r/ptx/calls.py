"""Turns instructions into calls of external functions."""

from pytest_d4r.ptx.effects import family, register_type, split_operands, types_in
from pytest_d4r.ptx.rewrite import Editor
from pytest_d4r.ptx.syntax import TYPE_BYTES, Address, Instruction, Name, Operand, spell


def replace_with_call(editor: Editor, instruction: Instruction, function: str) -> str:
    """The operands become its arguments, in order. Returns the declaration that it needs."""
    results, sources = split_operands(instruction)
    types = _argument_types(instruction, sources)
    result_types = [register_type(instruction, each) for each in results]
    has_offset = any(isinstance(each, Address) and each.offset for each in instruction.operands)
    if len(results) > 1 or has_offset or not {*types, *result_types} <= {"b16", "b32", "b64"}:
        raise editor.parsed.error(
            instruction.line,
            f"`{editor.parsed.statement(instruction)}` cannot become a call: that takes at most "
            "one "
            "result, no address offset, and only values of 16, 32 or 64 bits. Use a splice.",
        )
    setup, passing = [], []
    for n, (source, kind) in enumerate(zip(sources, types, strict=True)):
        held = register_type(instruction, source) or kind
        move = f"mov.{kind}" if held == kind else f"cvt.u{kind[1:]}.u{held[1:]}"
        setup.append(f".reg .{kind} d4r_v{n}; {move} d4r_v{n}, {spell(source)};")
        passing.append(f".param .{kind} d4r_a{n}; st.param.{kind} [d4r_a{n}], d4r_v{n};")
    call = f"{function}, ({', '.join(f'd4r_a{n}' for n in range(len(types)))});"
    returns = f"(.param .{result_types[0]} d4r_result) " if results else ""
    if results:
        fetch = f"ld.param.{result_types[0]} {spell(results[0])}, [d4r_r];"
        statements = [
            *setup,
            f".param .{result_types[0]} d4r_r;",
            *passing,
            f"call (d4r_r), {call}",
            fetch,
        ]
    else:
        statements = [*setup, *passing, f"call {call}"]
    if guard := instruction.guard:  # the stores that pass arguments take no guard
        skip, unless = f"d4r_skip_{instruction.start}", spell(Name(guard.text, not guard.negated))
        statements = [f"@{unless} bra {skip};", "{", *statements, "}", f"{skip}:"]
    editor.replace(instruction, statements)
    parameters = ", ".join(f".param .{kind} d4r_p{n}" for n, kind in enumerate(types))
    return f".extern .func {returns}{function}({parameters});"


def _argument_types(instruction: Instruction, sources: list[Operand]) -> list[str]:
    own = [f"b{8 * TYPE_BYTES[name]}" for name in types_in(instruction)] or ["b32"]
    if family(instruction) == "sust" and ".2d." in instruction.opcode:
        return ["b64", "b32", "b32", *own[-1:] * (len(sources) - 3)]
    return [register_type(instruction, each) or own[-1] for each in sources]
