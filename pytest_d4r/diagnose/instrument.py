"""Rewrites a kernel to write the operands and results of its probes to a trace.

The kernel gains the parameters of `PARAMETERS`. Blocks outside the traced ones leave at once. The
trace starts with a copy of the directory, which shows this device's handles and addresses. Then
each thread has a row: its count of words, a cell for scratch, and its records. Records past the
room land in spare words after it, so the count still tells how much room was needed.

The reference also reads the suspect's trace, as its feed. Where the record at its own place is of
the same probe and operands, it notes its own result, and goes on with the suspect's. So the two
stay in step past every legal difference. It works out the probe's aids too:

- For a sum, what it would be with either term fused. A register that can hold a product has two
  shadows, which hold the factors.
- For a matrix product, the same one of the operands' magnitudes, which scales its error bound.
- For an atomic, what it leaves in its cell, given what the suspect found there. The cell is XORed
  with both. Over a chain of updates those cancel, so it ends as the suspect's does, in any order.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from pytest_d4r.diagnose.dataflow import Dataflow, Declared, declared, rounded_to_nearest
from pytest_d4r.diagnose.probes import (
    REFERENCE,
    Freedom,
    Kernel,
    Probe,
    Register,
    fused_sum,
    words_of,
)
from pytest_d4r.ptx.grammar import blank_comments
from pytest_d4r.ptx.rewrite import Editor, guard_of
from pytest_d4r.ptx.syntax import (
    TYPE_BYTES,
    Address,
    Function,
    Instruction,
    Name,
    Operand,
    Vector,
    family,
    flatten,
    register_type,
    spell,
    types_in,
)

PARAMETERS = {
    "area": "u64",
    "feed": "u64",
    "directory": "u64",
    "first": "u32",  # the first block that is traced
    "blocks": "u32",
    "room": "u32",  # words for each thread's records
}
ROW_HEAD = 4  # words before a row's records
_SCRATCH = "[d4r_area+8]"
# ZLUDA cannot parse a range of registers that shares its declaration with other names.
_REGISTERS = (
    ".reg .b64 d4r_area, d4r_feed, d4r_directory, d4r_at, d4r_from, d4r_cell; "
    ".reg .b32 d4r_first, d4r_blocks, d4r_room, d4r_used, d4r_t, d4r_u, d4r_v; "
    ".reg .pred d4r_p, d4r_is_fed, d4r_is_shared; .reg .b32 d4r_sizes_<32>; "
    + " ".join(f".reg .b{bits} d4r_word{bits}_<8>;" for bits in (16, 32, 64))
)
_FUSING_REGISTERS = ".reg .pred d4r_q; " + " ".join(
    f".reg .b{bits} d4r_fused{bits}_<4>;" for bits in (16, 32, 64)
)
_ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F80_0000, "f64": 0x3FF0 << 48}
_WITHOUT_SIGNS = {"f16": 0x7FFF7FFF, "bf16": 0x7FFF7FFF, "e4m3": 0x7F7F7F7F, "e5m2": 0x7F7F7F7F}
_MATRIX_TYPE = re.compile(r"\.(b?f16|t?f32|e4m3|e5m2)\b")


def spare_words(probes: Mapping[int, Probe]) -> int:
    """Enough for any one record, and even, since a row's scratch cell takes 64 bits."""
    return 2 * (max((probe.words for probe in probes.values()), default=0) // 2 + 1)


def instrument(kernel: Kernel, side: int, probes: Mapping[int, Probe], directory_words: int) -> str:
    """`probes` are by their number, from 1."""
    editor = Editor(kernel.parsed)
    added = (f".param .{kind} d4r_{name}_given" for name, kind in PARAMETERS.items())
    add_parameters(editor, kernel.entry, ", ".join(added))
    has_callees = len(kernel.flows) > 1
    if has_callees:  # they cannot see the kernel's parameters
        editor.declare(f".global .align 8 .b8 d4r_given[{8 * len(PARAMETERS)}];")
    for function, flow in kernel.flows.items():
        assert function.body_span
        setup = _setup(function, directory_words, spare_words(probes), has_callees=has_callees)
        editor.insert(function.body_span[0], " ".join([_REGISTERS, *setup]))
        # An unset register could have one value in the trace, and another where it is used.
        editor.insert(flow.prologue_end, flow.set_unset(0))
    shadows = _Shadows(kernel, editor) if side == REFERENCE else None
    for number, probe in probes.items():
        _, instruction, is_present = probe.sites[side]
        # Callees append to the same row, so then the count lives in memory.
        statements = ["ld.global.u32 d4r_used, [d4r_area];"] if has_callees else []
        statements += _open_record(number, probe, instruction if is_present else None)
        if not is_present:
            editor.insert(instruction.start, " ".join([*statements, *_store_results(probe), ""]))
            continue
        if shadows and probe.freedom:
            statements += _fed(number, probe, kernel, shadows)
        else:
            statements += [*_run(probe, instruction, kernel), *_store_results(probe)]
        _put(editor, instruction, statements)
    return editor.text()


def fused(kernel: Kernel, choices: Mapping[Probe, int | None]) -> str:
    """The module with each of these sums fused with the product in that term, or with none."""
    editor = Editor(kernel.parsed)
    shadows = _Shadows(kernel, editor)
    for probe, term in choices.items():
        instruction = probe.sites[REFERENCE].instruction
        target, kind = probe.results[0]
        statements = [*shadows.fused_sums(probe), _spelled(instruction, is_closed=True)]
        if term is not None:
            statements.append(
                f"{guard_of(instruction)}mov.{kind} {target}, {fused_sum(term, probe)};"
            )
        _put(editor, instruction, statements)
    return editor.text()


def _put(editor: Editor, instruction: Instruction, statements: list[str]) -> None:
    newlines = "\n" * editor.parsed.text.count("\n", instruction.start, instruction.end)
    editor.splice(instruction.start, instruction.end, " ".join(statements) + newlines)


def _spelled(instruction: Instruction, *, is_closed: bool = False) -> str:
    opcode = rounded_to_nearest(instruction.opcode) if is_closed else instruction.opcode
    return f"{guard_of(instruction)}{opcode} {', '.join(map(spell, instruction.operands))};"


def add_parameters(editor: Editor, entry: Function, added: str) -> None:
    assert entry.body_span
    head = blank_comments(editor.parsed.text[entry.start : entry.body_span[0]])
    named = re.search(rf"\.entry\s+{re.escape(entry.name)}\s*(\([^)]*)?", head)
    assert named
    if not named[1]:  # it has no list of parameters
        added = f"({added})"
    elif entry.parameters:
        added = f", {added}"
    editor.insert(entry.start + named.end(), added)


def _setup(
    function: Function, directory_words: int, spare: int, *, has_callees: bool
) -> Iterator[str]:
    """Leaves the thread's row in `d4r_area`, and the way from there to its feed in `d4r_feed`."""

    def fold(index: str, sides: str) -> Iterator[str]:
        for axis in "zyx":
            yield f"mov.u32 d4r_u, %{sides}.{axis}; mov.u32 d4r_v, %{index}.{axis};"
            yield "mad.lo.u32 d4r_t, d4r_t, d4r_u, d4r_v;"

    for number, (name, kind) in enumerate(PARAMETERS.items()):
        if function.is_entry:
            yield f"ld.param.{kind} d4r_{name}, [d4r_{name}_given];"
        else:
            yield f"ld.global.{kind} d4r_{name}, [d4r_given+{8 * number}];"
        if function.is_entry and has_callees:
            yield f"st.global.{kind} [d4r_given+{8 * number}], d4r_{name};"
    yield "mov.u32 d4r_t, 0; mov.u32 d4r_used, 0;"
    yield from fold("ctaid", "nctaid")
    yield "sub.u32 d4r_t, d4r_t, d4r_first;"
    if function.is_entry:
        yield "setp.ge.u32 d4r_p, d4r_t, d4r_blocks; @d4r_p exit;"
        for at in range(0, 4 * directory_words, 4):
            yield f"ld.global.u32 d4r_u, [d4r_directory+{at}];"
            yield f"st.global.u32 [d4r_area+{at}], d4r_u;"
    yield from fold("tid", "ntid")
    yield "sub.u64 d4r_feed, d4r_feed, d4r_area;"
    yield f"add.u64 d4r_area, d4r_area, {4 * directory_words};"
    yield f"add.u32 d4r_u, d4r_room, {ROW_HEAD + spare}; shl.b32 d4r_u, d4r_u, 2;"
    yield "mad.wide.u32 d4r_area, d4r_t, d4r_u, d4r_area;"


def _open_record(number: int, probe: Probe, instruction: Instruction | None) -> Iterator[str]:
    """A record's head is twice its probe's number, plus 1 if the guard holds."""
    yield "min.u32 d4r_t, d4r_used, d4r_room; mad.wide.u32 d4r_at, d4r_t, 4, d4r_area;"
    yield f"add.u32 d4r_used, d4r_used, {probe.words}; st.global.u32 [d4r_area], d4r_used;"
    head = str(2 * number + 1)
    if instruction and (guard := instruction.guard):
        heads = (2 * number, head) if guard.negated else (head, 2 * number)
        yield f"selp.u32 d4r_v, {heads[0]}, {heads[1]}, {guard.text};"
        head = "d4r_v"
    yield f"st.global.u32 [d4r_at+{4 * ROW_HEAD}], {head};"
    yield from stores(probe.operands, "d4r_at", ROW_HEAD + 1)


def _first_result(probe: Probe) -> int:
    return ROW_HEAD + 1 + words_of(probe.operands)


def _store_results(probe: Probe) -> list[str]:
    return stores(probe.results, "d4r_at", _first_result(probe))


def _run(probe: Probe, instruction: Instruction, kernel: Kernel) -> list[str]:
    """The instruction as it is written, and what fills the probe's own result registers."""
    statement = kernel.parsed.statement(instruction)
    if probe.reads_back:
        return [statement, *_read_back(probe, instruction)]
    if probe.freedom is not Freedom.ATOMIC_ORDER:
        return [statement]
    found, kind = probe.results[0]
    if target := _atomic_target(instruction):
        return [statement, f"{guard_of(instruction)}mov.{kind} {found}, {target};"]
    return [_atomic_into(found, instruction, guard_of(instruction))]


def _read_back(probe: Probe, store: Instruction) -> Iterator[str]:
    place = store.operands[0]
    size = TYPE_BYTES[types_in(store)[-1]]
    assert isinstance(place, Address)
    space = _space(store)
    volatile = "" if "local" in space else ".volatile"  # local memory has no volatile loads
    for n, each in enumerate(probe.results):
        address = spell(Address(place.base, place.offset + size * n))
        yield f"{guard_of(store)}ld{volatile}{space}.b{8 * size} {each.name}, {address};"


def _space(instruction: Instruction) -> str:
    words = instruction.opcode.split(".")
    return "".join(f".{each}" for each in words if each.startswith(("global", "shared", "local")))


def _fed(number: int, probe: Probe, kernel: Kernel, shadows: "_Shadows") -> Iterator[str]:
    instruction = probe.sites[REFERENCE].instruction
    yield f"add.u64 d4r_from, d4r_at, d4r_feed; ld.global.u32 d4r_t, [d4r_from+{4 * ROW_HEAD}];"
    yield "setp.le.u32 d4r_p, d4r_used, d4r_room;"
    yield f"setp.eq.and.u32 d4r_is_fed, d4r_t, {2 * number + 1}, d4r_p;"
    if instruction.guard:
        yield f"setp.eq.and.u32 d4r_is_fed, d4r_v, {2 * number + 1}, d4r_is_fed;"
    if probe.checks_its_feed:
        for position, (name, kind) in enumerate(probe.operands):
            theirs = Register(f"d4r_word{kind[1:]}_0", kind)
            word = ROW_HEAD + 1 + words_of(probe.operands[:position])
            yield from loads([theirs], "d4r_from", word)
            yield f"setp.eq.and.{kind} d4r_is_fed, {theirs.name}, {name}, d4r_is_fed;"
    feed = loads(probe.results, "d4r_from", _first_result(probe), guard="@d4r_is_fed ")
    if probe.freedom is Freedom.ATOMIC_ORDER:
        yield from [*feed, *_fed_atomic(probe, instruction), *_store_results(probe)]
    else:
        if probe.freedom is Freedom.FUSING:
            yield from [*shadows.fused_sums(probe), _spelled(instruction, is_closed=True)]
        elif probe.freedom is Freedom.TENSOR:
            yield from [*_product_of_sizes(probe, instruction), _spelled(instruction)]
        else:
            yield kernel.parsed.statement(instruction)
        yield from [*_store_results(probe), *feed]
    yield from stores(probe.aids, "d4r_at", _first_result(probe) + words_of(probe.results))


def matrix_types(opcode: str) -> list[str]:
    """Of d, a, b and c. With f16 factors, `wmma` writes only the first and the last."""
    types = _MATRIX_TYPE.findall(opcode)
    return types if len(types) == 4 else [types[0], "f16", "f16", types[-1]]


def _product_of_sizes(probe: Probe, instruction: Instruction) -> Iterator[str]:
    taken = len(probe.aids)
    matrices: list[Operand] = [Vector(tuple(Name(each.name) for each in probe.aids))]
    for matrix, kind in zip(instruction.operands[1:], matrix_types(probe.opcode)[1:], strict=False):
        names = [f"d4r_sizes_{taken + n}" for n in range(len(flatten(matrix)))]
        taken += len(names)
        mask = _WITHOUT_SIGNS.get(kind, 0x7FFFFFFF)
        for name, item in zip(names, flatten(matrix), strict=True):
            yield f"mov.b32 {name}, {spell(item)}; and.b32 {name}, {name}, {mask};"
        matrices.append(Vector(tuple(map(Name, names))))
    yield _spelled(instruction._replace(operands=(*matrices, *instruction.operands[4:])))


def atomic_operands(instruction: Instruction) -> tuple[Operand, ...]:
    """Its address, and then its values."""
    return instruction.operands[1:] if family(instruction) == "atom" else instruction.operands


def _atomic_target(instruction: Instruction) -> str:
    target = instruction.operands[0]
    return spell(target) if register_type(instruction, target) else ""


def _atomic_into(target: str, instruction: Instruction, guard: str) -> str:
    opcode = f"atom.{instruction.opcode.partition('.')[2]}"
    return f"{guard}{opcode} {target}, {', '.join(map(spell, atomic_operands(instruction)))};"


def _fed_atomic(probe: Probe, instruction: Instruction) -> Iterator[str]:
    (found, kind), (left, _), (seen, _) = probe.results[0], *probe.aids[:2]
    place, *values = atomic_operands(instruction)
    assert isinstance(place, Address)
    space = _space(instruction)
    base = place.base.text if place.base else "0"
    is_narrow = place.base and register_type(instruction, place.base) == "b32"
    yield f"{'cvt.u64.u32' if is_narrow else 'mov.u64'} d4r_cell, {base};"
    yield f"add.s64 d4r_cell, d4r_cell, {place.offset};"
    if space:
        yield f"setp.ne.u32 d4r_is_shared, {int('shared' in space)}, 0;"
    else:
        yield "isspacep.shared d4r_is_shared, d4r_cell;"

    listed = ", ".join(map(spell, values))
    on_scratch = f"atom.{instruction.opcode.partition('.')[2]}".replace(space or "\0", ".global")
    yield f"st.global.{kind} {_SCRATCH}, {found}; {on_scratch} {left}, {_SCRATCH}, {listed};"
    yield f"ld.global.{kind} {left}, {_SCRATCH};"
    if probe.opcode.endswith(".f32"):  # only global memory flushes denormals
        yield f"@d4r_is_shared add.rn.f32 {left}, {found}, {spell(values[0])};"
    yield f"xor.{kind} {seen}, {found}, {left};"
    yield f"@d4r_is_fed atom{space}.xor.{kind} {seen}, {spell(place)}, {seen};"

    holds = "setp.eq.u32 d4r_p, 0, 0;"
    if instruction.guard:
        holds = "and.b32 d4r_v, d4r_v, 1; setp.eq.u32 d4r_p, d4r_v, 1;"
    yield f"{holds} @d4r_is_fed setp.ne.u32 d4r_p, 0, 0;"
    yield _atomic_into(found, instruction, "@d4r_p ")
    if target := _atomic_target(instruction):
        yield f"{guard_of(instruction)}mov.{kind} {target}, {found};"


class _Shadows:
    """Keeps the two factors of each product beside it, wherever it is moved.

    Nothing clears a shadow when its register gets another value. A sum checks instead that the
    factors still give its term.
    """

    def __init__(self, kernel: Kernel, editor: Editor) -> None:
        self._names: dict[Declared, str] = {}
        for function, products in kernel.products.items():
            assert function.body_span
            declarations = [_FUSING_REGISTERS]
            for register in products.types:
                name = self._names[register] = f"d4r_factors{len(self._names)}_"
                declarations.append(f".reg .b{8 * TYPE_BYTES[register.variable.type]} {name}<2>;")
            editor.insert(function.body_span[0], f" {' '.join(declarations)}")
            flow = kernel.flows[function]
            for index in sorted(products.sources):
                kind = products.types[flow.writes[index][0]]
                statements = self._follow(flow, index, kind)
                editor.insert(flow.instructions[index].start, " ".join([*statements, ""]))

    def _shadow(self, instruction: Instruction, operand: Operand, factor: int) -> str:
        register = declared(instruction, operand)
        return f"{self._names[register]}{factor}" if register in self._names and register else ""

    def _follow(self, flow: Dataflow, index: int, kind: str) -> Iterator[str]:
        instruction = flow.instructions[index]
        target, *sources = instruction.operands
        written = instruction.opcode.rpartition(".")[2]
        bits = 8 * TYPE_BYTES[written]
        move = f"{guard_of(instruction)}mov.{written if written in ('f32', 'f64') else f'b{bits}'}"

        def shadows(operand: Operand, factor: int) -> str:
            """Anything else is itself times one."""
            items = flatten(operand)
            repeats = max(bits // len(items) // (8 * TYPE_BYTES[kind]), 1)
            one = "0x" + f"{_ONES[kind]:X}" * repeats
            names = [
                self._shadow(instruction, each, factor)
                or (one if factor and operand is not target else spell(each))
                for each in items
            ]
            return f"{{{', '.join(names)}}}" if isinstance(operand, Vector) else names[0]

        for factor in (0, 1):
            if family(instruction) == "mul":
                yield f"{move} {shadows(target, factor)}, {spell(sources[factor])};"
            elif family(instruction) == "neg" and not factor:
                negate = f"{guard_of(instruction)}neg.{written}"
                yield f"{negate} {shadows(target, 0)}, {shadows(sources[0], 0)};"
            else:
                copy = f"{guard_of(instruction)}mov.b{bits}"
                yield f"{copy} {shadows(target, factor)}, {shadows(sources[0], factor)};"

    def fused_sums(self, probe: Probe) -> Iterator[str]:
        """Where a term is no product, its fused sum is the plain one."""
        instruction = probe.sites[REFERENCE].instruction
        name, _, modifiers = instruction.opcode.partition(".")
        written = modifiers.rpartition(".")[2]
        kind = probe.results[0].type
        terms = instruction.operands[1:]
        product, negated = fused_sum(2, probe), fused_sum(3, probe)
        for term, operand in enumerate(terms):
            result = fused_sum(term, probe)
            yield f"{name}.rn.{modifiers} {result}, {', '.join(map(spell, terms))};"
            first, second = (self._shadow(instruction, operand, factor) for factor in (0, 1))
            if not first:
                continue
            yield f"mul.rn.{modifiers.replace('sat.', '')} {product}, {first}, {second};"
            yield f"setp.eq.{kind} d4r_q, {product}, {spell(operand)};"
            addend = spell(terms[1 - term])
            if name == "sub":
                yield f"neg.{written} {negated}, {first if term else addend};"
                first, addend = (negated, addend) if term else (first, negated)
            yield f"@d4r_q fma.rn.{modifiers} {result}, {first}, {second}, {addend};"


def stores(registers: Sequence[Register], base: str, word: int) -> list[str]:
    """Statements that write each register to whole words. They use d4r_t and d4r_u."""
    statements = []
    for register in registers:
        name, kind = register
        place = f"[{base}+{4 * word}]"
        if kind == "pred":
            statements += [f"selp.u32 d4r_t, 1, 0, {name};", f"st.global.u32 {place}, d4r_t;"]
        elif kind == "b64":  # a record is aligned only to a word
            statements += [
                f"mov.b64 {{d4r_t, d4r_u}}, {name};",
                f"st.global.u32 {place}, d4r_t;",
                f"st.global.u32 [{base}+{4 * word + 4}], d4r_u;",
            ]
        else:
            statements.append(f"st.global.{kind} {place}, {name};")
        word += register.words
    return statements


def loads(registers: Sequence[Register], base: str, word: int, guard: str = "") -> list[str]:
    """The inverse of `stores`."""
    statements = []
    for register in registers:
        name, kind = register
        place = f"[{base}+{4 * word}]"
        if kind == "pred":
            statements += [
                f"ld.global.u32 d4r_t, {place};",
                f"{guard}setp.ne.u32 {name}, d4r_t, 0;",
            ]
        elif kind == "b64":
            statements += [
                f"ld.global.u32 d4r_t, {place};",
                f"ld.global.u32 d4r_u, [{base}+{4 * word + 4}];",
                f"{guard}mov.b64 {name}, {{d4r_t, d4r_u}};",
            ]
        else:
            statements.append(f"{guard}ld.global.{kind} {name}, {place};")
        word += register.words
    return statements
