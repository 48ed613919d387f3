"""Finding a build's offline compiler, and what tells one compiler from another."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_d4r.errors import UsageError
from pytest_d4r.support.digests import digest, file_digest, stamp
from pytest_d4r.zluda.discovery import (
    CARGO_FOLDERS,
    built_file,
    installs_root,
    is_script,
    own_libraries,
)

SOURCE = "module.ptx"  # the names in a compile's scratch folder
OUTPUT = "out"
_EXAMPLES = [f"{folder}/examples" for folder in CARGO_FOLDERS]
_FOLDERS = ("", *CARGO_FOLDERS, *_EXAMPLES, "examples", "bin", "zluda")


@dataclass(frozen=True)
class Dialect:
    arguments: Callable[[str], list[str]]  # for a target
    assembly: str  # the files that it writes
    code_object: str
    lenient_flag: str = ""  # makes it skip what it cannot parse, as a release library does


# By the program's name. d4r's comes first: a build that has it is d4r's.
DIALECTS = {
    "d4r_emit": Dialect(lambda target: [SOURCE, OUTPUT, target], "asm.s", "module.hsaco"),
    "zoc": Dialect(
        lambda target: ["--arch", target, "--output-dir", OUTPUT, SOURCE],
        assembly="module.asm",
        code_object="module.elf",
        lenient_flag="--ignore-errors",
    ),
}


@dataclass(frozen=True)
class OfflineCompiler:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.name]

    @cached_property
    def is_script(self) -> bool:
        """A script's digest says nothing of the compiler that it starts."""
        return is_script(self.path)

    @cached_property
    def _snapshot(self) -> tuple[str, str]:
        before = stamp(self.path)
        return before, digest(*map(file_digest, [self.path, *own_libraries(self.path)]))

    @property
    def digest(self) -> str:
        """Of its contents alone, so that a baseline that was built again is not compiled again."""
        return self._snapshot[1]

    def check_unchanged(self) -> None:
        if stamp(self.path) != self._snapshot[0]:
            raise UsageError(f"{self.path} changed during the run. Let its build end first.")

    def mentions(self, variables: list[str]) -> bool:
        """Whether it may read any of these variables."""
        contents = self.path.read_bytes()
        return self.is_script or any(name.encode() in contents for name in variables)

    def describe(self) -> str:
        return f"compiler: {self.path} (digest {self.digest[:16]})"


def compiler_in(folder: Path) -> Path | None:
    for name in DIALECTS:
        if path := built_file(folder, (name, f"{name}.exe"), _FOLDERS):
            return path
    return None


def find_compiler(place: str, option: str) -> OfflineCompiler:
    """`place` is a compiler, a build's folder or library, or the name of an install."""
    place = place or os.environ.get("D4R_ZLUDA_EMIT", "")
    if not place:
        raise UsageError(f"name the ZLUDA build that holds zoc or d4r_emit with {option}")
    path = Path(place).expanduser()
    if not path.is_absolute() and (installs_root() / place).is_dir():
        path = installs_root() / place
    if not path.exists():
        raise UsageError(f"{option}: there is no ZLUDA build at {place}")
    if path.is_file() and path.stem in DIALECTS:
        return OfflineCompiler(path.absolute())
    if found := compiler_in(path if path.is_dir() else path.parent):
        return OfflineCompiler(found.absolute())
    raise UsageError(
        f"{option}: {path} holds no zoc and no d4r_emit, here or under target/. ZLUDA's release "
        "archives and `cargo xtask --release` leave them out: build zoc with `cargo xtask`. With a "
        "GPU, `d4r precompile` compiles through the library instead."
    )
