"""Running a build tool, and the few options that builds take.

Any object that has those options will do, such as a run's own.
"""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.support import progress
from pytest_d4r.support.digests import stamp
from pytest_d4r.support.processes import run_tool
from pytest_d4r.support.text import tail


class ToolOptions(Protocol):
    @property
    def cache_dir(self) -> Path | None: ...

    @property
    def compile_timeout(self) -> float: ...

    @property
    def show_commands(self) -> bool: ...


class JitOptions(ToolOptions, Protocol):
    @property
    def compiler(self) -> str: ...

    @property
    def arch(self) -> str: ...

    @property
    def ptx_version(self) -> str: ...


class TextureOptions(ToolOptions, Protocol):
    @property
    def zluda(self) -> str: ...

    @property
    def rocm(self) -> Path | None: ...

    @property
    def emulate(self) -> str: ...

    @property
    def jobs(self) -> int: ...


@dataclass(frozen=True)
class Runner:
    timeout: float = 0
    show_commands: bool = False
    checks_status: bool = True

    def run(
        self,
        step: str,
        command: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
    ) -> str:
        """The tool's stdout and stderr."""
        words = [str(word) for word in command]
        started = time.perf_counter()
        try:
            ran = run_tool(words, folder=folder, environment=environment, timeout=self.timeout)
        except UsageError as error:
            raise BuildError(f"{step}: {error}") from None
        if ran.status is None:
            raise BuildError(
                f"{step} did not end within {self.timeout:g} s (--d4r-compile-timeout)"
            )
        self.show(words, started, ran.output)
        if ran.status and self.checks_status:
            raise BuildError(
                f"{step} failed with exit status {ran.status}:\n{tail(ran.output)}\n"
                f"command: {shlex.join(words)}"
            )
        return ran.output

    def ask(self, command: Sequence[str | Path]) -> str:
        """What a tool says of itself, in English, whatever its exit status."""
        quiet = Runner(self.timeout, checks_status=False)
        return quiet.run("asking for the search path", command, {**os.environ, "LC_ALL": "C"})

    def show(self, words: Sequence[str], started: float, log: str) -> None:
        if self.show_commands:
            # In these lines, ptxas names each kernel and counts its registers.
            usage = [line for line in log.splitlines() if "registers" in line or "entry f" in line]
            seconds = time.perf_counter() - started
            progress.show("\n  ".join([f"d4r: {seconds:.2f} s: {shlex.join(words)}", *usage]))


def identity(tool: Path) -> str:
    """Tells one build of a tool from another without running or reading it."""
    return f"{os.path.realpath(tool)} {stamp(tool)}"
