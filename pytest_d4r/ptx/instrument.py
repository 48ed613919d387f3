"""Makes a kernel write the operands and results of its instructions to a trace.

The kernel gains parameters for the trace's address, the first traced block, the number of traced
blocks, and each thread's room in words. Other blocks leave at once. A thread's part of the trace
is its count of words, the launch's image handles, and its records. Records past the room land in
spare words after it, so the count still tells how much was needed.
"""

import re
from collections.abc import Mapping, Sequence

from pytest_d4r.ptx.grammar import blank_comments
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.probes import Probe, Register
from pytest_d4r.ptx.rewrite import Editor, guard_of, reachable
from pytest_d4r.ptx.syntax import TYPE_BYTES, Address, Function, Instruction, spell, types_in

SPARE_WORDS = 128
_CONTROLS = ("first", "blocks", "room")
# ZLUDA cannot parse a range of registers that shares its declaration with other names.
_REGISTERS = (
    ".reg .b64 d4r_area, d4r_at; .reg .pred d4r_p; "
    ".reg .b32 d4r_first, d4r_blocks, d4r_room, d4r_t, d4r_u, d4r_v; "
    ".reg .b16 d4r_back1_<8>; .reg .b16 d4r_back2_<8>; "
    ".reg .b32 d4r_back4_<8>; .reg .b64 d4r_back8_<8>;"
)


def header_words(handles: Sequence[int]) -> int:
    return 1 + len(handles)


def instrument(
    parsed: ParsedModule,
    kernel: str,
    side: int,
    probes: Mapping[int, Probe],
    handles: Sequence[int],
) -> str:
    """`probes` are by their number, from 1. `handles` are argument offsets."""
    editor = Editor(parsed)
    entry = parsed.entry(kernel)
    header = header_words(handles)
    callees = [function for function in reachable(parsed, kernel) if function is not entry]
    _add_parameters(editor, entry)
    setup = [
        "ld.param.u64 d4r_area, [d4r_trace];",
        *(f"ld.param.u32 d4r_{name}, [d4r_{name}_given];" for name in _CONTROLS),
    ]
    if callees:  # they cannot see the kernel's parameters
        editor.declare(".global .align 8 .b8 d4r_controls[24];")
        setup += [f"st.global.{kind} {place}, {name};" for kind, name, place in _control_places()]
    _begin_with(editor, entry, [*setup, *_find_area(entry, header), *_note_handles(entry, handles)])
    fetch = [f"ld.global.{kind} {name}, {place};" for kind, name, place in _control_places()]
    for callee in callees:
        _begin_with(editor, callee, [*fetch, *_find_area(callee, header)])
    for number, probe in probes.items():
        _, instruction, is_present = probe.sites[side]
        before, after = _record(
            number, probe, instruction=instruction if is_present else None, header=header
        )
        if is_present:
            editor.insert(instruction.start, f"{before} ")
            editor.insert(instruction.end, f" {after}")
        else:
            editor.insert(instruction.start, f"{before} {after} ")
    return editor.text()


def _begin_with(editor: Editor, function: Function, statements: list[str]) -> None:
    assert function.body_span
    editor.insert(function.body_span[0], " ".join([_REGISTERS, *statements]))


def _add_parameters(editor: Editor, entry: Function) -> None:
    assert entry.body_span
    head = blank_comments(editor.parsed.text[entry.start : entry.body_span[0]])
    added = ", ".join(
        [".param .u64 d4r_trace", *(f".param .u32 d4r_{name}_given" for name in _CONTROLS)]
    )
    named = re.search(rf"\.entry\s+{re.escape(entry.name)}\s*(\([^)]*)?", head)
    assert named
    if not named[1]:  # it has no list of parameters
        added = f"({added})"
    elif entry.parameters:
        added = f", {added}"
    editor.insert(entry.start + named.end(), added)


def _control_places() -> list[tuple[str, str, str]]:
    """The type, the register and the address of each value that the kernel leaves for callees."""
    places = [("u64", "d4r_area", "[d4r_controls+0]")]
    for index, name in enumerate(_CONTROLS):
        places.append(("u32", f"d4r_{name}", f"[d4r_controls+{8 + 4 * index}]"))
    return places


def _find_area(function: Function, header: int) -> list[str]:
    """Moves `d4r_area` from the start of the trace to the thread's own part."""

    def fold(index: str, sides: str) -> list[str]:
        return [
            f"mov.u32 d4r_u, %{sides}.{axis}; mov.u32 d4r_v, %{index}.{axis}; "
            "mad.lo.u32 d4r_t, d4r_t, d4r_u, d4r_v;"
            for axis in "zyx"
        ]

    # Untraced blocks never reach a callee, and ZLUDA cannot translate `exit` in one.
    leave = ["setp.ge.u32 d4r_p, d4r_t, d4r_blocks; @d4r_p exit;"] if function.is_entry else []
    return [
        "mov.u32 d4r_t, 0;",
        *fold("ctaid", "nctaid"),
        "sub.u32 d4r_t, d4r_t, d4r_first;",
        *leave,
        *fold("tid", "ntid"),
        # With no room, all threads share one area, and the kernel just runs.
        "min.u32 d4r_u, d4r_room, 1; mul.lo.u32 d4r_t, d4r_t, d4r_u;",
        f"add.u32 d4r_u, d4r_room, {header + SPARE_WORDS}; shl.b32 d4r_u, d4r_u, 2;",
        "mad.wide.u32 d4r_area, d4r_t, d4r_u, d4r_area;",
    ]


def _note_handles(entry: Function, handles: Sequence[int]) -> list[str]:
    layout = list(zip(entry.parameters, entry.parameter_layout(), strict=True))
    statements = []
    for word, offset in enumerate(handles, 1):
        for parameter, (start, size) in layout:
            if start <= offset < start + size:
                statements.append(f"ld.param.u32 d4r_t, [{parameter.name}+{offset - start}];")
                statements.append(f"st.global.u32 [d4r_area+{4 * word}], d4r_t;")
    return statements


def _record(
    number: int, probe: Probe, instruction: Instruction | None, header: int
) -> tuple[str, str]:
    """The statements before the instruction, and those after it."""
    ran = "mov.u32 d4r_t, 1;"
    if instruction and (guard := instruction.guard):
        choices = "0, 1" if guard.negated else "1, 0"
        ran = f"selp.u32 d4r_t, {choices}, {guard.text};"
    before = [
        "ld.global.u32 d4r_t, [d4r_area];",
        f"add.u32 d4r_u, d4r_t, {probe.words};",
        "st.global.u32 [d4r_area], d4r_u;",
        "min.u32 d4r_t, d4r_t, d4r_room; mad.wide.u32 d4r_at, d4r_t, 4, d4r_area;",
        f"mov.u32 d4r_t, {number}; st.global.u32 [d4r_at+{4 * header}], d4r_t;",
        f"{ran} st.global.u32 [d4r_at+{4 * header + 4}], d4r_t;",
        *stores(probe.operands, "d4r_at", header + 2),
    ]
    after = _read_back(probe, instruction) if probe.reads_back and instruction else []
    after += stores(probe.results, "d4r_at", header + 2 + probe.operand_words)
    return " ".join(before), " ".join(after)


def _read_back(probe: Probe, store: Instruction) -> list[str]:
    place = store.operands[0]
    size = TYPE_BYTES[types_in(store)[-1]]
    assert isinstance(place, Address)
    space = "".join(
        f".{word}"
        for word in store.opcode.split(".")
        if word.startswith(("global", "shared", "local"))
    )
    volatile = "" if "local" in space else ".volatile"  # local memory has no volatile loads
    load = f"{guard_of(store)}ld{volatile}{space}.b{8 * size}"
    return [
        f"{load} {each.name}, {spell(Address(place.base, place.offset + size * n))};"
        for n, each in enumerate(probe.results)
    ]


def stores(registers: Sequence[Register], base: str, word: int) -> list[str]:
    """Statements that write each register to whole words. They use d4r_t and d4r_u."""
    lines = []
    for name, kind in registers:
        place = f"[{base}+{4 * word}]"
        if kind == "pred":
            lines.append(f"selp.u32 d4r_t, 1, 0, {name}; st.global.u32 {place}, d4r_t;")
        elif kind == "b64":
            lines.append(
                f"mov.b64 {{d4r_t, d4r_u}}, {name}; "
                f"st.global.u32 {place}, d4r_t; "
                f"st.global.u32 [{base}+{4 * word + 4}], d4r_u;"
            )
        else:
            lines.append(f"st.global.{kind} {place}, {name};")
        word += Register(name, kind).words
    return lines
