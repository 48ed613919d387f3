"""A digest of the files that a recipe is made of. Nothing is compiled or run for it."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.headers import paths_in
from pytest_d4r.sources.capture.contents import capture_digest, contents_digest
from pytest_d4r.sources.capture.folder import Capture
from pytest_d4r.sources.recipe.recipe import Variant
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import read_bytes

_INCLUDE = re.compile(rb'#\s*(?:include|embed)\s*["<]([^">\n\0]+)[">]')


def recipe_digest(path: Path, variants: Sequence[Variant]) -> str:
    """No path goes in. The order of the files, which is the recipe's, says which is which."""
    words = [contents_digest(path)]
    for source in dict.fromkeys(variant.source for variant in variants):
        words.append(source_digest(source) if isinstance(source, Source) else source.digest)
    named = dict.fromkeys(file for variant in variants for file in _named_files(variant))
    words += map(contents_digest, _reached(named, _imported))
    recordings = dict.fromkeys(variant.expect for variant in variants)
    words += [capture_digest(Capture(folder)) for folder in recordings if folder]
    return digest(*words)


def source_digest(source: Source) -> str:
    """With each header that it may include from its own folders, whatever `#if` says."""
    in_flags = [Path(name) for name in paths_in(source.flags)]
    folders = [*source.folders, *filter(os.path.isdir, in_flags)]
    files = [source.path, *filter(os.path.isfile, in_flags)]
    return digest(*map(contents_digest, _reached(files, partial(_included, folders))))


def _named_files(variant: Variant) -> Iterator[Path]:
    yield from variant.python_files
    for step in variant.steps:
        if step.reference:
            yield step.reference.path
        yield from filter(None, (each.fill_file for each in step.resources.values()))


def _reached(files: Iterable[Path], named_by: Callable[[Path], Iterable[Path]]) -> list[Path]:
    """Those of `files` that exist, then those that they name, and so on."""
    reached: dict[str, Path] = {}
    waiting = list(files)
    for file in waiting:
        real = os.path.realpath(file)
        if real not in reached and os.path.isfile(file):
            reached[real] = file
            waiting += named_by(file)
    return list(reached.values())


def _included(folders: Sequence[Path], file: Path) -> Iterator[Path]:
    for name in _INCLUDE.findall(read_bytes(file, limits.MODULE_BYTES)):
        for folder in (file.parent, *folders):
            yield folder / os.fsdecode(name)


def _imported(file: Path) -> Iterator[Path]:
    """Where the modules that it imports would be, if they are its neighbours."""
    if file.suffix != ".py":
        return
    try:
        tree = ast.parse(read_bytes(file))
    except (SyntaxError, ValueError):
        return  # the launch that needs it will say so
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(file.parent, alias.name)
        elif isinstance(node, ast.ImportFrom):
            folder = file.parent.joinpath(*[".."] * max(node.level - 1, 0))
            for alias in node.names:
                yield from _module_files(folder, f"{node.module or ''}.{alias.name}")


def _module_files(folder: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        yield folder / f"{part}.py"
        folder /= part
        yield folder / "__init__.py"
