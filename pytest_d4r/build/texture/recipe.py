"""A texture recipe: what to build, and how each kernel's module is rewritten.

A rewritten module calls d4r's helpers. Linked with the same helpers in PTX, it runs on any device.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pytest_d4r.errors import BuildError, UnprovenError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.amdgpu import TARGETS
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.ptx.grammar import IDENTIFIER
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor, reachable, replace_roundf, replace_with_call
from pytest_d4r.ptx.syntax import family
from pytest_d4r.support.files import user_path
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import listing
from pytest_d4r.zluda.switches import PREFIX

SHADER_MODES = ("cu", "wgp")
_VERSION = 1
_PATHS = ("binary", "helper", "hip_root", "zluda_root", "output_directory")
_KERNEL_KEYS = (
    "name",
    "stores",
    "roundf",
    "calls",
    "splice",
    "declarations",
    "ptx",
    "ptx_helpers",
    "helper",
    "helper_flags",
    "switches",
)
# The DLSS kernels that are built when a recipe names none.
_BUILT_IN_NAMES = [
    f"hiluma_engine_{stage}_depth{depth}_mv{motion}_{light}{variant}_v2_rel"
    for stage, variant in (("input", ""), ("output", ""), ("output", "_max"))
    for depth, motion, light in product(("inv", "reg"), ("hi", "lo"), ("hdr", "ldr"))
]


@dataclass(frozen=True)
class Splice:
    """Lines `first` to `last` give way to `ptx`. 0 stands for the edge of the kernel's body."""

    where: Table
    first: int
    last: int
    expect: str
    ptx: str


@dataclass(frozen=True)
class KernelRecipe:
    pattern: str
    stores: bool = True
    roundf: bool = True
    calls: Mapping[str, str] = field(default_factory=dict)  # an opcode to its function
    splices: tuple[Splice, ...] = ()
    declarations: str = ""
    ptx: Path | None = None
    ptx_helpers: Path | None = None
    helper: Path | None = None
    helper_flags: tuple[str, ...] = ()
    switches: Mapping[str, str | None] = field(default_factory=dict)  # None unsets one


@dataclass(frozen=True)
class TextureRecipe:
    kernels: tuple[KernelRecipe, ...] = tuple(map(KernelRecipe, _BUILT_IN_NAMES))
    only: tuple[str, ...] = ()
    binary: Path | None = None
    helper: Path | None = None
    hip_root: Path | None = None
    zluda_root: Path | None = None
    output_directory: Path | None = None
    gpu_arch: str = "gfx1201"
    shader_mode: str = "cu"

    def chosen(self, defined: Collection[str]) -> dict[str, KernelRecipe]:
        """For each kernel to build, the first entry that names it."""
        covered: dict[str, KernelRecipe] = {}
        for kernel in self.kernels:
            for name in defined:
                if fnmatchcase(name, kernel.pattern):
                    covered.setdefault(name, kernel)
        for pattern in self.only:
            if not (matching := [name for name in defined if fnmatchcase(name, pattern)]):
                raise UsageError(
                    f"no kernel of {self.binary} matches {pattern!r}. It has: {listing(defined)}"
                )
            if covered.keys().isdisjoint(matching):
                raise UsageError(
                    f"the recipe does not cover {matching[0]}. Write a file like this, and pass "
                    "it as --recipe:\n"
                    f'  version = 1\n  kind = "texture"\n  [[kernel]]\n  name = "{matching[0]}"'
                )
        if not covered:
            raise UsageError(
                f"the recipe covers no kernel of {self.binary}. It has: {listing(defined)}"
            )
        wanted = self.only or ("*",)
        return {
            name: covered[name]
            for name in sorted(covered)
            if any(fnmatchcase(name, pattern) for pattern in wanted)
        }


def read_texture_recipe(path: Path) -> TextureRecipe:
    root = Table.read(path)
    root.check_version(_VERSION)
    root.choice("kind", {"texture": None})
    root.only("version", "kind", "only", "gpu_arch", "shader_mode", "kernel", *_PATHS)
    return TextureRecipe(
        kernels=tuple(map(_kernel, root.tables("kernel"))) or TextureRecipe.kernels,
        only=root.texts("only"),
        **{key: _path(root, key) for key in _PATHS},
        gpu_arch=root.choice("gpu_arch", {name: name for name in TARGETS}, TextureRecipe.gpu_arch),
        shader_mode=root.choice("shader_mode", {name: name for name in SHADER_MODES}, "cu"),
    )


def _path(table: Table, key: str) -> Path | None:
    return user_path(table.text(key), Path(table.source).parent) if key in table else None


def _kernel(table: Table) -> KernelRecipe:
    table.only(*_KERNEL_KEYS)
    calls = table.table("calls")
    switches = table.table("switches")
    for opcode in calls:
        if not re.fullmatch(IDENTIFIER, calls.text(opcode)):
            raise calls.error(opcode, "must be the name of a function")
    for key in switches:
        if not key.startswith("D4R_"):
            raise switches.error(
                key, f"is not a switch. Write its whole name, as in {PREFIX}WAVE64."
            )
    return KernelRecipe(
        pattern=table.text("name"),
        stores=table.flag("stores", "ptx" not in table),
        roundf=table.flag("roundf"),
        calls={opcode: calls.text(opcode) for opcode in calls},
        splices=tuple(map(_splice, table.tables("splice"))),
        declarations=table.text("declarations", ""),
        ptx=_path(table, "ptx"),
        ptx_helpers=_path(table, "ptx_helpers"),
        helper=_path(table, "helper"),
        helper_flags=table.texts("helper_flags"),
        switches={key: _switch_value(value) for key, value in switches.data.items()},
    )


def _switch_value(value: object) -> str | None:
    if isinstance(value, bool):
        return "1" if value else None
    return str(value)


def _splice(table: Table) -> Splice:
    table.only("lines", "after", "body", "expect", "ptx")
    if sum(key in table for key in ("lines", "after", "body")) != 1:
        raise table.error(
            "", "takes one of `lines = [FIRST, LAST]`, `after = LINE` and `body = true`"
        )
    first = last = 0
    if "lines" in table:
        first = table.array("lines").integer("[0]", least=1)
        last = table.array("lines").integer("[1]", least=first)
    elif "after" in table:
        first = table.integer("after", least=1) + 1
    if not table.text("expect").strip():
        raise table.error("expect", "is empty, so it would accept any version of the module")
    return Splice(table, first, last, expect=table.text("expect"), ptx=table.text("ptx"))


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
        _apply_splice(editor, kernel, splice)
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


def _apply_splice(editor: Editor, kernel: str, splice: Splice) -> None:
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


_FROM_THE_DRIVER = ("vprintf", "__assertfail", "malloc", "free")


def _definitions_in(path: Path) -> dict[str, str]:
    helpers = ParsedModule(read_ptx(path).ptx, str(path))
    return {
        name: helpers.text[function.start : function.body_span[1] + 1]
        for name, function in helpers.functions.items()
        if function.body_span
    }


def link(edited: Module, own_helpers: Path | None) -> Module:
    """Puts each helper's definition in the place of its declaration."""
    definitions = _definitions_in(Path(__file__).with_name("helpers.ptx"))
    if own_helpers:
        definitions |= _definitions_in(own_helpers)
    editor = Editor(ParsedModule(edited.ptx, edited.origin))
    for name, function in editor.parsed.functions.items():
        if function.body_span or name in _FROM_THE_DRIVER:
            continue
        if name not in definitions:
            raise UnprovenError(
                f"{edited.origin} calls {name}, which has no PTX to check it with. Write it in a "
                "file, and name that as `ptx_helpers` in the recipe."
            )
        declaration_end = edited.ptx.index(";", function.start) + 1
        editor.splice(function.start, declaration_end, definitions[name])
    return Module(editor.text(), edited.origin)
