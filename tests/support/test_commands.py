"""tests_windows/ hands the same kind of words to cmd."""

import json
import subprocess
import sys

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.support.processes import command_line, quote_for_cmd, split_command


def test_words_reach_a_program_unchanged_through_the_shell():
    words = ["a b", "$(echo x)", "`echo x`", "it's", '"', "a;b&c|d", "*", "", "~", "\\"]
    echo = [sys.executable, "-S", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    assert json.loads(subprocess.check_output(command_line(echo + words), shell=True)) == words


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"--d4r-capture=C:\dumps", r"--d4r-capture=C:\dumps"),
        ("R&D ^1\\", r'"R&D ^1\\"'),
        ("%PATH%", '%"PATH"%'),
        ('a" & b', '"a"" & b"'),
        ("a\nb", '"a?b"'),
        ("", '""'),
    ],
)
def test_quoting_for_cmd(word, quoted):
    assert quote_for_cmd(word) == quoted


def test_a_typed_command_is_split_and_not_expanded():
    assert split_command('tool --config "a b" #$HOME') == ["tool", "--config", "a b", "#$HOME"]
    with pytest.raises(UsageError, match="no closing quotation"):
        split_command('tool "a')
