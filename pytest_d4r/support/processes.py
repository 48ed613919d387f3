"""Other programs: running one, stopping all, and command lines as text.

`run_tool` leaves nothing of a tool behind, whatever ends the wait. A cancelled job gets SIGTERM,
which `sigterm_as_interrupt` turns into Ctrl-C, so that one path of cleaning up serves both.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_d4r.errors import UsageError
from pytest_d4r.support.files import reason

if TYPE_CHECKING:
    import psutil

_CLEANING_SECONDS = 10  # that a tool on our terminal gets, to end by itself after Ctrl-C
_REPEAT_SECONDS = 5  # `timeout` and some CI runners send one cancellation twice


class Streams(Enum):
    """Where a tool's stdout and stderr go."""

    JOINED = (subprocess.PIPE, subprocess.STDOUT)  # both to `ToolRun.output`
    APART = (subprocess.PIPE, subprocess.PIPE)
    SHOWN = (None, None)  # it shares our terminal, stdin too


@dataclass(frozen=True)
class ToolRun:
    status: int | None  # None if it ran out of time
    output: str
    errors: str
    seconds: float


def run_tool(
    command: Sequence[str | Path] | str,
    *,
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float = 0,
    streams: Streams = Streams.JOINED,
) -> ToolRun:
    """A string goes to the shell. Raises `UsageError` if the tool cannot be started."""
    is_shown = streams is Streams.SHOWN
    started = time.perf_counter()
    try:
        process = subprocess.Popen(
            command,
            shell=isinstance(command, str),
            cwd=folder,
            env=environment,
            stdin=None if is_shown else subprocess.DEVNULL,
            stdout=streams.value[0],
            stderr=streams.value[1],
        )
    except OSError as error:
        name = command if isinstance(command, str) else command[0]
        raise UsageError(f"cannot run {name}: {reason(error)}") from None
    with process:
        try:
            said = process.communicate(timeout=timeout or None)
        except subprocess.TimeoutExpired:
            return ToolRun(None, "", "", timeout)
        except KeyboardInterrupt:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_CLEANING_SECONDS if is_shown else 0)
            raise
        finally:
            kill_tree(process)
    output, errors = ((data or b"").decode(errors="replace") for data in said)
    return ToolRun(process.returncode, output, errors, time.perf_counter() - started)


def kill_tree(process: "subprocess.Popen[Any]") -> None:
    if process.poll() is None:
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


class Terminated(KeyboardInterrupt):
    """SIGTERM, in the shape of Ctrl-C."""


class _SigtermHandler:
    def __init__(self) -> None:
        self._quiet_until = 0.0
        self._children: list[psutil.Process] = []

    def __call__(self, *_: object) -> None:
        if time.monotonic() < self._quiet_until:
            return
        self._quiet_until = time.monotonic() + _REPEAT_SECONDS
        self._interrupt_children()
        raise Terminated("the job was cancelled (SIGTERM)")

    def _interrupt_children(self) -> None:
        """As the terminal does for Ctrl-C. It reaches xdist's workers, and other threads' tools."""
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(OSError, psutil.Error):
                if sys.platform != "win32" and os.getpgid(child.pid) == os.getpgrp():
                    self._children.append(child)
                    child.send_signal(signal.SIGINT)

    def kill_survivors(self) -> None:
        """What a shell started with `&` ignores SIGINT, and outlives the shell."""
        for child in self._children:
            with suppress(Exception):  # psutil's errors, for one that has ended
                child.kill()


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Does nothing where the program has a use of its own for SIGTERM, or ignores it."""
    handler = _SigtermHandler()
    is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if is_free and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        handler.kill_survivors()
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _release_in_fork() -> None:
    """A test's own forked child must still die of `terminate()`."""
    if isinstance(signal.getsignal(signal.SIGTERM), _SigtermHandler):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_in_fork)


_PLAIN_IN_CMD = re.compile(r"[A-Za-z0-9_+=:./\\-]+")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def command_line(words: list[str]) -> str:
    """A line to paste at a prompt, from which the program gets exactly these words."""
    if sys.platform == "win32":
        return " ".join(quote_for_cmd(word) for word in words)
    return shlex.join(words)


def quote_for_cmd(word: str) -> str:
    """Quotes for both readers of the line: cmd, and then the program's C runtime."""
    if _PLAIN_IN_CMD.fullmatch(word):
        return word
    # A line break would start another command, and cmd has no way to quote one.
    word = _CONTROL_CHARACTER.sub("?", word)
    # cmd expands %NAME% and !NAME! even between quotes. So those signs stand outside the quotes,
    # where the name between two of them starts with a quote and is no variable's.
    return re.sub(r"[^%!]+", lambda piece: _in_quotes(piece[0]), word) or '""'


def _in_quotes(text: str) -> str:
    # The C runtime halves the backslashes before a quote, and that includes the closing one.
    text = re.sub(r'(\\+)(?="|$)', r"\1\1", text)
    # A doubled quote is one quote to the C runtime, and leaves cmd inside the quotes.
    return '"' + text.replace('"', '""') + '"'


def split_command(text: str) -> list[str]:
    """The words of a command that the user typed. Quotes group, and nothing is expanded."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if sys.platform == "win32":
        lexer.escape = ""  # a backslash separates folders
        lexer.quotes = '"'
    try:
        return list(lexer)
    except ValueError as error:
        raise UsageError(f"cannot read the command {text!r}: {str(error).lower()}") from None
