"""Applies a kernel's recipe to its module."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from pytest_d4r.build.texture.recipe import KernelRecipe, Splice
from pytest_d4r.errors import BuildError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.ptx.calls import replace_with_call
from pytest_d4r.ptx.effects import family
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor, reachable
from pytest_d4r.ptx.roundf import replace_roundf


class _Call(NamedTuple):
    counted_as: str  # for a store, the name that d4r counts it under
    function: str


_STORES = {
    "sust.b.2d.b32.zero": _Call("b32", "d4r_sust_b32"),
    "sust.b.2d.v2.b16.zero": _Call("b16", "d4r_sust_v2b16"),
    "sust.b.2d.v4.b16.zero": _Call("v4b16", "d4r_sust_v4b16"),
    "sust.p.2d.v4.b32.zero": _Call("p", "d4r_sust_p_v4b32"),
}


@dataclass(frozen=True)
class Rewritten:
    original: Module
    edited: Module
    counts: dict[str, int]
    stores_left: list[str]

    def describe(self) -> list[str]:
        counts = " ".join(f"{name}={count}" for name, count in self.counts.items())
        return [f"rewrites: {counts}", *(f"left as it was: {store}" for store in self.stores_left)]


def rewrite(original: Module, kernel: str, recipe: KernelRecipe) -> Rewritten:
    # These are reported even when they stay at 0.
    counts = Counter({call.counted_as: 0 for call in _STORES.values()})
    counts["rz"] = 0
    source = read_ptx(recipe.ptx) if recipe.ptx else original
    if source.ptx.split() != original.ptx.split():
        counts["ptx"] = 1
    editor = Editor(ParsedModule(source.ptx, source.origin))
    for splice in recipe.splices:
        _splice(editor, kernel, splice)
        counts["splice"] += 1
    if recipe.declarations:
        editor.declare(f"\n{recipe.declarations}\n")
    # It is parsed again, so that the instructions that were spliced in are rewritten too.
    editor = Editor(ParsedModule(editor.text(), source.origin))
    left = _replace_instructions(editor, kernel, recipe, counts)
    if not counts.total():
        problem = (
            f"{kernel}: the recipe changes nothing in {source.origin}, "
            "so there is nothing to build."
        )
        raise BuildError("\n".join([problem, *(f"left as it was: {store}" for store in left)]))
    return Rewritten(
        original=original,
        edited=Module(editor.text(), f"{source.origin} (rewritten)"),
        counts=dict(counts),
        stores_left=left,
    )


def _in_any_order(opcode: str) -> tuple[str, ...]:
    """Compilers write a store's modifiers in different orders."""
    return tuple(sorted(opcode.split(".")))


def _replace_instructions(
    editor: Editor, kernel: str, recipe: KernelRecipe, counts: Counter[str]
) -> list[str]:
    """Adds to `counts`, and returns the surface stores that it left as they were."""
    parsed = editor.parsed
    calls = dict(_STORES) if recipe.stores else {}
    calls |= {opcode: _Call(name, name) for opcode, name in recipe.calls.items()}
    stores = {_in_any_order(opcode): call for opcode, call in calls.items() if "sust" in opcode}
    left = []
    declarations = {}
    for function in reachable(parsed, kernel):
        for each in parsed.body(function).instructions:
            if call := calls.get(each.opcode) or stores.get(_in_any_order(each.opcode)):
                declarations[call.function] = replace_with_call(editor, each, call.function)
                counts[call.counted_as] += 1
            elif family(each) == "sust":
                left.append(f"line {each.line}: {parsed.statement(each)}")
        if recipe.roundf:
            counts["rz"] += replace_roundf(editor, function)
    for name, declaration in declarations.items():
        if name not in parsed.functions:
            editor.declare(declaration)
    return left


def _line_start(text: str, number: int) -> int:
    """The offset of a line, counted from 1. Past the last line, it is the end of the text."""
    lines = text.split("\n", number - 1)
    if len(lines) < number:
        return len(text)
    return len(text) - len(lines[-1])


def _splice(editor: Editor, kernel: str, splice: Splice) -> None:
    parsed = editor.parsed
    text = parsed.text
    body_start, body_end = parsed.entry(kernel).body_span or (0, 0)
    start = _line_start(text, splice.first) if splice.first else body_start
    end = _line_start(text, splice.last + 1) if splice.last else body_end
    if splice.first and not splice.last:
        # With `after`, the text that it names is the line that stays.
        at_the_cut = text[_line_start(text, splice.first - 1) :].partition("\n")[0]
    else:
        at_the_cut = text[start:end]
    if not body_start <= start <= end <= body_end:
        raise splice.where.error(
            "", f"these lines are not inside {kernel} in {parsed.origin}. Is it another version?"
        )
    if "".join(splice.expect.split()) not in "".join(at_the_cut.split()):
        found = " ".join(at_the_cut.split())[:120]
        raise splice.where.error(
            "expect",
            f"this text is not at the cut in {parsed.origin}, which has `{found}`. "
            "Is it another version?",
        )
    editor.splice(start, end, f"\n{splice.ptx}\n")
