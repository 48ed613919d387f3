"""Which inputs a run's options name, so that no output of the run lies in one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_d4r.errors import D4rError
from pytest_d4r.run.options import Options
from pytest_d4r.sources.capture.layouts import is_capture
from pytest_d4r.support.outputs import Output, claim

INPUT_OPTIONS = (
    *("capture", "suite", "recipe", "modules", "dll", "facts", "tex"),
    *("ptx", "known_failures", "texture", "against", "zluda", "install", "compiler", "native"),
)


def claim_outputs(outputs: Sequence[Output], options: Options, *inputs: Path) -> list[str]:
    """`outputs.claim`, against all that the options name as input, and against `inputs`."""
    return claim(outputs, [*inputs, *_input_files(options), *_captures_near(outputs, options)])


def _input_files(options: Options) -> Iterable[Path]:
    textures = (Path(text.partition("=")[2].rsplit(":", 2)[0]) for text in options.tex)
    single = (options.ptx, options.known_failures, options.texture, options.root / "d4r.toml")
    # Each of these is absolute if it is a path, and otherwise a name.
    places = map(Path, (options.against, options.zluda, options.install, options.compiler))
    named = (
        *options.recipe,
        *options.modules,
        *options.dll,
        *options.facts,
        *textures,
        *single,
        *filter(Path.is_absolute, places),
        *(options.native.glob("*.hsaco") if options.native else ()),
    )
    # A folder of recipes or modules is often the project's own, which holds much else.
    return (path for path in named if path and path.is_file())


def _captures_near(outputs: Sequence[Output], options: Options) -> Iterator[Path]:
    # Opening captures loads NumPy, and is needless unless an output lies in some capture.
    folders = {Path(os.path.realpath(output.path)) for output in outputs}
    if not any(map(is_capture, folders.union(*(each.parents for each in folders)))):
        return
    from pytest_d4r.sources.capture.folder import find_captures

    for path in options.capture:
        try:
            yield from [capture.root for capture, _ in find_captures(path)]
        except D4rError:  # the run will say what is wrong with it
            yield path
