"""The program that --d4r-wrap starts the worker under, and what counts as its finding."""

import re
import shutil
import sys
from pathlib import Path

from pytest_d4r.errors import UsageError
from pytest_d4r.support.processes import split_command

# These exit with 0 whatever they find, unless they are told otherwise.
_CHECKERS = ("compute-sanitizer", "valgrind")
_EXIT_OPTION = "--error-exitcode"
# Their last line also tells, even when a script starts them and drops the exit status.
_SUMMARY_OF_FINDINGS = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: [1-9].*")


def wrapper_command(wrapper: str) -> list[str]:
    """The words that go before the worker's own."""
    words = split_command(wrapper)
    program = shutil.which(words[0]) if words else None
    if not program:
        raise UsageError(f"--d4r-wrap: {wrapper!r} does not start with a program that can be run")
    options = words[1:]
    if Path(program).stem in _CHECKERS and not any(w.startswith(_EXIT_OPTION) for w in options):
        options.insert(0, f"{_EXIT_OPTION}=1")
    keeper = Path(__file__).with_name("keeper.py")
    return [sys.executable, "-P", str(keeper), program, *options]


def summary_of_findings(output: str) -> str:
    match = _SUMMARY_OF_FINDINGS.search(output)
    return match[0].strip() if match else ""
