"""Checks, before anything is written, that no output of a run lies in one of its inputs."""

import codecs
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pytest_d4r.errors import D4rError, UsageError
from pytest_d4r.run.options import Options
from pytest_d4r.support.files import lies_in, refuse_inside

INPUT_OPTIONS = (
    *("capture", "suite", "recipe", "modules", "dll", "facts", "tex"),
    *("ptx", "known_failures", "texture", "against", "zluda", "install", "compiler", "native"),
)


def check_destinations(outputs: Mapping[str, Path], settings: Options) -> None:
    """`outputs` is keyed by the option that names each."""
    seen: dict[str, str] = {}
    for option, path in outputs.items():
        refuse_inside(path, _inputs_near(path, settings), option)
        other = seen.setdefault(os.path.realpath(path), option)
        if other != option and (path.is_file() or not path.exists()):
            raise UsageError(f"{other} and {option} both name {path}. Give each its own.")


def check_junit(path: Path) -> None:
    """pytest keeps no copy of what it replaces, which may be any file that a recipe reads."""
    with suppress(OSError), path.open("rb") as stream:  # pytest reports one that it cannot open
        head = stream.read(1024).removeprefix(codecs.BOM_UTF8).strip()
        if head and not head.startswith((b"<?xml", b"<testsuite")):
            raise UsageError(
                f"--junitxml would replace {path}, which is not XML. Name another file."
            )


def check_folder(path: Path, option: str) -> None:
    """That `path` is a folder, or can be made one."""
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not nearest.is_dir():
        raise UsageError(f"{option} takes a folder, and {nearest} is a file")


def _inputs_near(output: Path, settings: Options) -> Iterable[Path]:
    textures = (Path(text.partition("=")[2].rsplit(":", 2)[0]) for text in settings.tex)
    single = (settings.ptx, settings.known_failures, settings.texture, settings.root / "d4r.toml")
    # Each of these is absolute if it is a path, and otherwise a name.
    places = map(Path, (settings.against, settings.zluda, settings.install, settings.compiler))
    named = (
        *settings.recipe,
        *settings.modules,
        *settings.dll,
        *settings.facts,
        *textures,
        *single,
        *filter(Path.is_absolute, places),
        *(settings.native.glob("*.hsaco") if settings.native else ()),
    )
    # A folder of recipes or modules is often the project's own, which holds much else.
    yield from (path for path in named if path and path.is_file())
    for path in settings.capture:
        # Only now is it worth finding out whether this is a capture or a folder of them.
        if lies_in(output, path) or _is_in_a_capture(path):
            yield from _capture_roots(path)


def _is_in_a_capture(path: Path) -> bool:
    """Whether it may be a pack or one launch, so that its capture is a folder above it."""
    is_own = "launches" in (path.name, path.parent.name)
    return path.is_file() or path.name.startswith("replay") or is_own


def _capture_roots(path: Path) -> list[Path]:
    from pytest_d4r.sources.capture.folder import find_captures

    with suppress(D4rError):
        return [capture.root for capture, _ in find_captures(path)]
    return [path]  # the run will say what is wrong with it
