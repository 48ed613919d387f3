import pytest

from pytest_d4r.errors import InputError
from pytest_d4r.support.text import counted, decode_text, printable


@pytest.mark.parametrize(
    ("count", "noun", "words"),
    [
        (0, "byte", "0 bytes"),
        (1, "non-finite mismatch", "1 non-finite mismatch"),
        (2, "non-finite mismatch", "2 non-finite mismatches"),
        (1200, "entry", "1,200 entries"),
        (3, "replay", "3 replays"),
        (2, "process", "2 processes"),
    ],
)
def test_a_noun_agrees_with_its_count(count, noun, words):
    assert counted(count, noun) == words


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_says_the_encoding(encoding):
    assert decode_text("\ufeffgröße\n".encode(encoding), "a.txt") == "größe\n"


def test_a_lone_carriage_return_ends_a_line():
    assert decode_text(b"a\rb\r\nc\n", "a.txt") == "a\nb\r\nc\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\ngröße".encode("cp1252"), "not valid UTF-8: line 2 has the byte 0xf6"),
        ("a = 1".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a = 1".encode("utf-16-le"), "UTF-16 with no byte order mark"),
    ],
)
def test_no_encoding_is_guessed(data, cause):
    with pytest.raises(InputError, match=f"a.txt .*{cause}"):
        decode_text(data, "a.txt")


def test_code_keeps_the_bytes_of_its_comments():
    data = "// größe\n".encode("cp1252")
    assert decode_text(data, "k.ptx", keep_bytes=True).encode("utf-8", "surrogateescape") == data


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("k\n12 passed", "k\n  12 passed"),
        ("k\r12 passed\u2028\x85", "k?12 passed??"),
        ("\x1b[2J\x9b0m", "?[2J?0m"),
        ("::error::x\n \xa0::stop-commands::y", ":?error::x\n \xa0:?stop-commands::y"),
        ("k ##vso[task.complete] ###[error]", "k #?vso[task.complete] ##?[error]"),
        ("a\u202eb\u2066c\u200f", "a?b?c?"),
        ("ns::größe<1>\t## 説明", "ns::größe<1>\t## 説明"),
    ],
)
def test_text_cannot_command_a_terminal_or_a_runner(given, shown):
    assert printable(given) == shown
    assert printable(shown) == shown


def test_each_argument_starts_at_the_margin():
    assert printable("a", "b\nc", "d") == "a\nb\n  c\nd"
