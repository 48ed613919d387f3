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
from typing import Literal, NamedTuple

from pytest_d4r.errors import BuildError, UnprovenError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.amdgpu import TARGETS
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.ptx.grammar import IDENTIFIER
from pytest_d4r.ptx.parser import ParsedModule
from pytest_d4r.ptx.rewrite import Editor, reachable, replace_roundf, replace_with_call
from pytest_d4r.ptx.syntax import family
from pytest_d4r.support.files import user_path
from pytest_d4r.support.schema import Number, Place, Positive, Schema, read_toml
from pytest_d4r.support.text import listing, suggest
from pytest_d4r.zluda.switches import PREFIX

SHADER_MODES = ("cu", "wgp")
_VERSION = 1
_PATHS = ("binary", "helper", "hip_root", "zluda_root", "output_directory")
# The DLSS kernels that are built when a recipe names none.
_BUILT_IN_NAMES = [
    f"hiluma_engine_{stage}_depth{depth}_mv{motion}_{light}{variant}_v2_rel"
    for stage, variant in (("input", ""), ("output", ""), ("output", "_max"))
    for depth, motion, light in product(("inv", "reg"), ("hi", "lo"), ("hdr", "ldr"))
]


@dataclass(frozen=True)
class Splice:
    """Lines `first` to `last` give way to `ptx`. 0 stands for the edge of the kernel's body."""

    where: Place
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


class _SpliceTable(Schema):
    expect: str
    ptx: str
    lines: tuple[Positive, Positive] | None = None
    after: Positive | None = None
    body: bool = False

    def __post_init__(self) -> None:
        if sum(map(bool, (self.lines, self.after, self.body))) != 1:
            raise ValueError(
                "takes one of `lines = [FIRST, LAST]`, `after = LINE` and `body = true`"
            )
        if self.lines and self.lines[0] > self.lines[1]:
            raise ValueError("the last of its `lines` comes before the first")
        if not self.expect.strip():
            raise ValueError("`expect` is empty, so it would accept any version of the module")


class _KernelTable(Schema):
    name: str
    stores: bool | None = None  # by default, unless it has `ptx`
    roundf: bool = False
    calls: dict[str, str] = {}
    splice: tuple[_SpliceTable, ...] = ()
    declarations: str = ""
    ptx: str | None = None
    ptx_helpers: str | None = None
    helper: str | None = None
    helper_flags: tuple[str, ...] = ()
    switches: dict[str, Number | bool | str] = {}


class _RecipeFile(Schema):
    version: int
    kind: Literal["texture"]
    kernel: tuple[_KernelTable, ...] = ()
    only: tuple[str, ...] = ()
    binary: str | None = None
    helper: str | None = None
    hip_root: str | None = None
    zluda_root: str | None = None
    output_directory: str | None = None
    gpu_arch: str = TextureRecipe.gpu_arch
    shader_mode: Literal["cu", "wgp"] = "cu"


def read_texture_recipe(path: Path) -> TextureRecipe:
    where = Place(str(path))
    file = read_toml(path, _RecipeFile, version=_VERSION)
    if file.gpu_arch not in TARGETS:
        hint = suggest(file.gpu_arch, TARGETS)
        raise where.at("gpu_arch").error(f"unknown value {file.gpu_arch!r}. {hint}")
    kernels = (_kernel(each, where.at("kernel", index)) for index, each in enumerate(file.kernel))
    return TextureRecipe(
        kernels=tuple(kernels) or TextureRecipe.kernels,
        only=file.only,
        **{key: _path(getattr(file, key), where) for key in _PATHS},
        gpu_arch=file.gpu_arch,
        shader_mode=file.shader_mode,
    )


def _path(text: str | None, where: Place) -> Path | None:
    return None if text is None else user_path(text, Path(where.source).parent)


def _kernel(table: _KernelTable, where: Place) -> KernelRecipe:
    for opcode, function in table.calls.items():
        if not re.fullmatch(IDENTIFIER, function):
            raise where.at("calls", opcode).error("must be the name of a function")
    for key in table.switches:
        if not key.startswith("D4R_"):
            problem = f"is not a switch. Write its whole name, as in {PREFIX}WAVE64."
            raise where.at("switches", key).error(problem)
    splices = (_splice(each, where.at("splice", index)) for index, each in enumerate(table.splice))
    return KernelRecipe(
        pattern=table.name,
        stores=table.ptx is None if table.stores is None else table.stores,
        roundf=table.roundf,
        calls=table.calls,
        splices=tuple(splices),
        declarations=table.declarations,
        ptx=_path(table.ptx, where),
        ptx_helpers=_path(table.ptx_helpers, where),
        helper=_path(table.helper, where),
        helper_flags=table.helper_flags,
        switches={key: _switch_value(value) for key, value in table.switches.items()},
    )


def _switch_value(value: object) -> str | None:
    if isinstance(value, bool):
        return "1" if value else None
    return str(value)


def _splice(table: _SpliceTable, where: Place) -> Splice:
    first, last = table.lines or (table.after + 1 if table.after else 0, 0)
    return Splice(where, first, last, expect=table.expect, ptx=table.ptx)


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
            f"these lines are not inside {kernel} in {parsed.origin}. Is it another version?"
        )
    if "".join(splice.expect.split()) not in "".join(at_the_cut.split()):
        found = " ".join(at_the_cut.split())[:120]
        raise splice.where.at("expect").error(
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
