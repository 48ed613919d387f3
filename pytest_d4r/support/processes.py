"""Other programs: running and stopping them, and their command lines as text."""

import re
import shlex
import subprocess
import sys
from contextlib import suppress
from typing import Any

from pytest_d4r.errors import UsageError


def kill_tree(process: "subprocess.Popen[Any]") -> None:
    if process.poll() is None:
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()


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
