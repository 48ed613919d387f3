"""Applies a kernel's recipe to its module."""

from collections import Counter
from dataclasses import dataclass

from pytest_d4r.binaries.modules import read_ptx
from pytest_d4r.build.texture.recipe import KernelRecipe, Splice
from pytest_d4r.errors import BuildError
from pytest_d4r.launch import Module
from pytest_d4r.ptx.calls import replace_with_call
from pytest_d4r.ptx.effects import family
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor, reachable
from pytest_d4r.ptx.roundf import replace_roundf

# An opcode, with the name that d4r counts it under and its function.
_STORES = {
    "sust.b.2d.b32.zero": ("b32", "d4r_sust_b32"),
    "sust.b.2d.v2.b16.zero": ("b16", "d4r_sust_v2b16"),
    "sust.b.2d.v4.b16.zero": ("v4b16", "d4r_sust_v4b16"),
    "sust.p.2d.v4.b32.zero": ("p", "d4r_sust_p_v4b32"),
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
    counts = Counter(dict.fromkeys((*(name for name, _ in _STORES.values()), "rz"), 0))
    source = read_ptx(recipe.ptx) if recipe.ptx else original
    if source.ptx.split() != original.ptx.split():
        counts["ptx"] = 1
    editor = Editor(ParsedModule(source.ptx, source.origin))
    for splice in recipe.splices:
        _splice(editor, kernel, splice)
        counts["splice"] += 1
    if recipe.declarations:
        editor.declare(f"\n{recipe.declarations}\n")
    editor = Editor(ParsedModule(editor.text(), source.origin))
    left = _replace_instructions(editor, kernel, recipe, counts)
    if not counts.total():
        raise BuildError(
            f"{kernel}: the recipe changes nothing in {source.origin}, so there is nothing to "
            "build." + "".join(f"\nleft as it was: {store}" for store in left)
        )
    return Rewritten(
        original, Module(editor.text(), f"{source.origin} (rewritten)"), dict(counts), left
    )


def _replace_instructions(
    editor: Editor, kernel: str, recipe: KernelRecipe, counts: Counter[str]
) -> list[str]:
    parsed, left, declarations = editor.parsed, [], {}
    calls = (_STORES if recipe.stores else {}) | {
        op: (name, name) for op, name in recipe.calls.items()
    }
    by_modifiers = {
        tuple(sorted(opcode.split("."))): call for opcode, call in calls.items() if "sust" in opcode
    }
    for function in reachable(parsed, kernel):
        for each in parsed.body(function).instructions:
            if call := calls.get(each.opcode) or by_modifiers.get(
                tuple(sorted(each.opcode.split(".")))
            ):
                declarations[call[1]] = replace_with_call(editor, each, call[1])
                counts[call[0]] += 1
            elif family(each) == "sust":
                left.append(f"line {each.line}: {parsed.statement(each)}")
        if recipe.roundf:
            counts["rz"] += replace_roundf(editor, function)
    for name, declaration in declarations.items():
        if name not in parsed.functions:
            editor.declare(declaration)
    return left


def _splice(editor: Editor, kernel: str, splice: Splice) -> None:
    parsed = editor.parsed
    text, body = parsed.text, parsed.entry(kernel).body_span or (0, 0)

    def line_start(number: int) -> int:
        lines = text.split("\n", number - 1)
        return len(text) - len(lines[-1]) if len(lines) == number else len(text)

    start = line_start(splice.first) if splice.first else body[0]
    end = line_start(splice.last + 1) if splice.last else body[1]
    # With `after`, the text that it names is the line that stays.
    seen = text[line_start(splice.first - 1) if splice.first and not splice.last else start :]
    at_the_cut = (
        seen.partition("\n")[0] if splice.first and not splice.last else seen[: end - start]
    )
    if not body[0] <= start <= end <= body[1]:
        raise splice.where.error(
            "", f"these lines are not inside {kernel} in {parsed.origin}. Is it another version?"
        )
    if "".join(splice.expect.split()) not in "".join(at_the_cut.split()):
        found = " ".join(at_the_cut.split())[:120]
        raise splice.where.error(
            "expect",
            f"this text is not at the cut in {parsed.origin}, which has `{found}`. Is it another "
            "version?",
        )
    editor.splice(start, end, f"\n{splice.ptx}\n")
