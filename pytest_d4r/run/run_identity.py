"""What the shards of one run have in common, and no other run has.

No path goes in, as each machine has its own.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_d4r import __version__
from pytest_d4r.build.compilers import Source
from pytest_d4r.errors import D4rError
from pytest_d4r.run.cases import Case
from pytest_d4r.run.options import OPTIONS, Options
from pytest_d4r.run.plan import Plan
from pytest_d4r.sources.capture.contents import contents_digest
from pytest_d4r.sources.recipe.contents import source_digest
from pytest_d4r.support.digests import digest


def launches_digest(plan: Plan) -> str:
    """Of the launches of all shards, and of the files that they are made of. It reads those."""
    return digest(*sorted(f"{case.id} {_contents(case)}" for case in plan.selection.everything))


def _contents(case: Case) -> str:
    try:
        return case.contents_digest()
    except D4rError:
        return ""  # its item will report that


def run_identity(plan: Plan, launches: Iterable[str], sides: Iterable[str]) -> str:
    """`launches` stand for those of all shards."""
    words = [__version__, repr(replace(plan.narrowing, shard=None)), repr(plan.rules)]
    for name, option in OPTIONS.items():
        if option.reruns and option.kind in ("flag", "int", "text") and name != "tex":
            words.append(f"{name} {getattr(plan.settings, name)}")
    words += [switches.fingerprint for switches in plan.switch_sets]
    return digest(*words, *_named_files(plan), *sides, *sorted(launches))


def _named_files(plan: Plan) -> Iterator[str]:
    """The files that options name, and that judge a launch or take a part in it."""
    settings = plan.settings
    inputs = plan.inputs
    yield from (f"facts {contents_digest(path)}" for path in inputs.fact_files)
    if settings.known_failures:
        yield f"known failures {contents_digest(settings.known_failures)}"
    for side, edit in (("candidate", inputs.forced), ("baseline", inputs.baseline_edit)):
        if edit:
            yield f"{side} {source_digest(Source(edit.path))}"
    for offset, (shape, blob) in inputs.supplies.textures.items():
        yield f"texture {offset} {shape} {digest(blob.array)}"
    if settings.native:
        for path in sorted(settings.native.glob("*.hsaco")):
            yield f"{path.name} {contents_digest(path)}"
    yield from (source_digest(Source(path)) for path in _texture_sources(settings))


def _texture_sources(settings: Options) -> list[Path]:
    """Not the objects, since each shard builds its own."""
    if not settings.texture:
        return []
    from pytest_d4r.build.texture.recipe import read_texture_recipe

    recipe = read_texture_recipe(settings.texture)
    paths = [settings.texture, recipe.helper]
    for kernel in recipe.kernels:
        paths += [kernel.ptx, kernel.ptx_helpers, kernel.helper]
    return list(dict.fromkeys(filter(None, paths)))
