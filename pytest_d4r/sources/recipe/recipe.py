"""Reading a recipe into variants, each a module and a chain of steps.

Each combination of `[matrix]`, and each table that `generate` yields, is a variant. For each frame,
the values take the place of `$name` and `${arithmetic}`, and only then are the keys' types checked.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_d4r.build import passes
from pytest_d4r.build.compilers import Source
from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.model import Module, Tolerance
from pytest_d4r.ptx.names import instances_among
from pytest_d4r.sources.capture.d4r_layout import check_shape
from pytest_d4r.sources.capture.facts import FACTS_NAME, parse_tolerance
from pytest_d4r.sources.capture.folder import Capture, absent_path, folder_listing
from pytest_d4r.sources.recipe.arguments import Argument, parse_arguments, parse_bindings
from pytest_d4r.sources.recipe.functions import UserFunction, existing_file, forget_modules
from pytest_d4r.sources.recipe.resources import Resource, parse_resources
from pytest_d4r.support import limits
from pytest_d4r.support.arithmetic import evaluate
from pytest_d4r.support.files import reason, user_path
from pytest_d4r.support.sources import CXX_SUFFIXES
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import suggest

VERSION = 1
_BUILD_KEYS = ("source", "defines", "includes", "flags", "standard", "arch", "passes", "cubin")
_KEYS = (*_BUILD_KEYS, "buffers", "images", "variables", "launch", "frames", "expect", "split")
_LAUNCH_KEYS = ("kernel", "grid", "block", "shared", "args", "reference", "tolerance", "check")
_NOT_RECIPES = (FACTS_NAME, "pyproject.toml")
_REFERENCE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([^{}]*)\}")
_WORD = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")  # but not a function's name


@dataclass(frozen=True, eq=False)
class RecipeStep:
    """One `[[launch]]` in one frame."""

    where: Table
    sequence: int
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: tuple[Argument, ...]
    bindings: tuple[Argument, ...]
    resources: Mapping[str, Resource]
    values: Mapping[str, Any]  # the matrix's, and `frame`
    reference: UserFunction | None
    tolerance: Tolerance | None
    is_checked: bool
    lanes: int
    tolerances: Mapping[str, Tolerance]  # by output, in place of `tolerance`

    def tolerance_of(self, output: str) -> Tolerance | None:
        return self.tolerances.get(output, self.tolerance)


@dataclass(frozen=True, eq=False)
class Variant:
    """A recipe with one choice of its matrix's values, and one output of its generator."""

    source: Source | Module
    passes: tuple[passes.Pass, ...]
    cubin: bool
    steps: tuple[RecipeStep, ...]
    expect: Path | None
    name: str  # from a generator
    suffix: str  # the matrix's values
    split: bool  # whether each kernel gets a module of its own
    python_files: tuple[Path, ...] = ()  # of its generator and its passes

    def needs_baseline(self, step: RecipeStep) -> bool:
        """Whether nothing else says what the step should give."""
        return step.is_checked and not (step.reference or self.expect)

    def label(self, step: RecipeStep) -> str:
        """Empty where the kernel's name says it all."""
        if not (self.name or self.suffix):
            return ""
        return (self.name or step.kernel) + self.suffix


def find_recipes(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise absent_path(path)
    if found := sorted(_search(path)):
        return found
    raise UsageError(f"{path} holds no recipe (a .toml file). It holds: {folder_listing(path)}")


def _search(top: Path) -> Iterator[Path]:
    seen = set()
    for folder, inner, names in os.walk(top, onerror=_refuse_unlisted, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        real = os.path.realpath(folder)
        if (
            real in seen or Capture(Path(folder)).entries
        ):  # a capture is data: nothing in it may run
            inner.clear()
            continue
        seen.add(real)
        for name in names:
            path = Path(folder, name)
            if name.startswith(".") or path.suffix != ".toml" or name in _NOT_RECIPES:
                continue
            if "kind" not in Table.read(path):  # our other files, such as texture recipes, have one
                yield path


def _refuse_unlisted(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}, which may hold recipes: {reason(error)}")


def read_recipe(path: Path) -> list[Variant]:
    root = Table.read(path)
    forget_modules(root.source)
    root.check_version(VERSION)
    root.only("version", "matrix", "generate", *_KEYS)
    variants: list[Variant] = []
    for values in combinations(root.table("matrix")):
        for body in _bodies(root, values):
            first = variants[-1].steps[-1].sequence + 1 if variants else 1
            limits.check(first, limits.MATRIX_ITEMS, f"{path}: the number of launches")
            variants.append(_variant(body, values, first))
    return variants


def _bodies(root: Table, values: Mapping[str, Any]) -> Iterator[Table]:
    """The recipe itself, or each table that its generator yields, laid over it."""
    if "generate" not in root:
        yield root
        return
    generate = UserFunction.named(root, "generate")
    made = generate.call_with(values)
    if not (made and isinstance(made, list) and all(isinstance(each, dict) for each in made)):
        raise generate.error("must yield at least one dict of recipe keys")
    for number, body in enumerate(made):
        own = Table(body, root.source, f"generate[{body.get('name', number)}]")
        own.only(*_KEYS, "name", "ptx")
        yield Table({**root.data, **own.data}, own.source, own.place)


def _part(body: Table, keys: tuple[str, ...], values: Mapping[str, Any]) -> Table:
    """Those keys of `body`, with `values` put in place of each `$name`."""
    data = {key: body.data[key] for key in keys if key in body}
    return substitute(Table(data, body.source, body.place), values)


def _steps(body: Table, values: Mapping[str, Any], first: int) -> list[RecipeStep]:
    """The launches of every frame, numbered from `first`."""
    steps: list[RecipeStep] = []
    for frame in range(1, body.integer("frames", 1, least=1, most=10_000) + 1):
        now = {**values, "frame": frame}
        part = _part(body, ("buffers", "images", "variables", "launch"), now)
        resources = parse_resources(part)
        if not (launches := part.tables("launch")):
            raise body.error("launch", "missing. Add a [[launch]].")
        for table in launches:
            steps.append(_step(table, first + len(steps), resources, now))
    return steps


def _variant(body: Table, values: Mapping[str, Any], first: int) -> Variant:
    steps = _steps(body, values, first)
    build = _part(body, (*_BUILD_KEYS, "expect"), values)
    name = body.text("name", "")
    if build.flag("cubin") and body.flag("split"):
        raise body.error("split", "cannot be used with `cubin`, which holds every kernel")
    source: Source | Module
    if "ptx" in body:
        source = Module(body.text("ptx"), f"{body.source}[{name}]")
    else:
        source = _source(build, steps)
    folder = Path(body.source).parent
    pass_names = build.array("passes")
    # A value that is not a list is the same in every variant, so labels leave it out.
    axes = [key for key in values if isinstance(body.table("matrix").value(key), list)]
    functions = [
        UserFunction.named(pass_names, key) for key in pass_names if _is_python(pass_names, key)
    ]
    if "generate" in body:
        functions.append(UserFunction.named(body, "generate"))
    return Variant(
        source=source,
        passes=tuple(_pass(pass_names, key) for key in pass_names),
        cubin=build.flag("cubin"),
        steps=tuple(steps),
        expect=user_path(build.text("expect"), folder) if "expect" in build else None,
        name=name,
        suffix="".join(f"+{key}={values[key]}" for key in axes),
        split=body.flag("split"),
        python_files=tuple(function.path for function in functions),
    )


def _source(build: Table, steps: list[RecipeStep]) -> Source:
    path = existing_file(build, "source", build.text("source"))
    defines = build.table("defines")
    if path.suffix not in (*CXX_SUFFIXES, ".ptx"):
        raise build.error("source", "must be a .cu or a .ptx file, or a header")
    folder = Path(build.source).parent
    return Source(
        path,
        defines=tuple((name, _macro_text(value)) for name, value in defines.data.items()),
        includes=tuple(user_path(name, folder) for name in build.texts("includes")),
        flags=build.texts("flags"),
        standard=build.text("standard", "c++20"),
        arch=build.text("arch", ""),
        instances=instances_among(step.kernel for step in steps),
    )


def _macro_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _is_python(named: Table, key: str) -> bool:
    return ":" in named.text(key)


def _pass(named: Table, key: str) -> passes.Pass:
    if not _is_python(named, key):
        return named.choice(key, passes.BUILT_IN)
    function = UserFunction.named(named, key)

    def rewrite(ptx: str) -> str:
        if not isinstance(rewritten := function(ptx), str):
            raise function.error("must return the PTX as a string")
        return rewritten

    # Python can read any file, variable or program, so no key could show that its result is fresh.
    return passes.Pass("", rewrite)


def _step(
    table: Table, sequence: int, resources: Mapping[str, Resource], values: Mapping[str, Any]
) -> RecipeStep:
    table.only(*_LAUNCH_KEYS, "lanes", "tolerances", "bind")
    tolerances = table.table("tolerances").only(*resources)
    grid = _sides(table, "grid")
    block = _sides(table, "block")
    shared_bytes = table.integer("shared", 0)
    check_shape(grid, block, shared_bytes, f"{table.source}: {table.place}")
    arguments = parse_arguments(table.array("args"), resources)
    return RecipeStep(
        where=table,
        sequence=sequence,
        kernel=table.text("kernel"),
        grid=grid,
        block=block,
        shared_bytes=shared_bytes,
        arguments=arguments,
        bindings=parse_bindings(table.table("bind"), resources, arguments),
        resources=resources,
        values=values,
        reference=UserFunction.named(table, "reference") if "reference" in table else None,
        tolerance=parse_tolerance(table.table("tolerance")) if "tolerance" in table else None,
        is_checked=table.flag("check", True),
        lanes=table.integer("lanes", 0),
        tolerances={name: parse_tolerance(tolerances.table(name)) for name in tolerances},
    )


def _sides(table: Table, key: str) -> tuple[int, int, int]:
    table.value(key)  # this raises if it is missing
    items = table.array(key)
    if not 1 <= len(items.data) <= 3:
        raise table.error(key, "takes a number, or a list of up to three")
    x, y, z = (items.integer(f"[{axis}]", 1, least=1) for axis in range(3))
    return x, y, z


def combinations(matrix: Table) -> Iterator[dict[str, Any]]:
    axes = {name: list(matrix.array(name).data.values()) for name in matrix}
    for name, values in axes.items():
        if not values or not all(isinstance(value, int | float | str) for value in values):
            raise matrix.error(name, "must be a list of numbers or strings, with at least one")
    count = math.prod(map(len, axes.values()))
    limits.check(count, limits.MATRIX_ITEMS, f"{matrix.source}: the size of the matrix")
    return (dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*axes.values()))


def substitute(table: Table, values: Mapping[str, Any], depth: int = 0) -> Table:
    limits.check(depth, limits.NESTING, f"{table.source}: the depth of {table.place[:40]}")
    data = {key: _substituted(table, key, values, depth) for key in table}
    return Table(data, table.source, table.place)


def _substituted(table: Table, key: str, values: Mapping[str, Any], depth: int) -> Any:
    def lookup(name: str) -> Any:
        if name not in values:
            raise table.error(key, f"${name} is not in [matrix]. {suggest(name, values)}")
        return values[name]

    def resolve(match: re.Match[str]) -> Any:
        name, expression = match.groups()
        if name:
            return lookup(name)
        if expression.isidentifier():
            return lookup(expression)
        number = evaluate(_WORD.sub(lambda word: f"({lookup(word[0])})", expression))
        if number is None:
            raise table.error(key, f"{match[0]} is not arithmetic")
        return number

    value = table.data[key]
    if isinstance(value, dict):
        return substitute(table.table(key), values, depth + 1).data
    if isinstance(value, list):
        return list(substitute(table.array(key), values, depth + 1).data.values())
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return resolve(whole)  # so that a number stays a number
    return _REFERENCE.sub(lambda match: str(resolve(match)), value)
