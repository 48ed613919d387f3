from typing import Literal

import msgspec
import pytest

from pytest_d4r.errors import InputError
from pytest_d4r.support.schema import Positive, Schema, Whole, parse_toml, read_json, read_toml


class Part(Schema):
    size: Positive
    type: Literal["f16", "f32"] = "f32"
    start: Whole = 0

    def __post_init__(self):
        if self.start > self.size:
            raise ValueError("starts past its end")


class Document(Schema):
    version: int
    parts: dict[str, tuple[Part, ...]] = msgspec.field(default_factory=dict)
    scale: float | Part | None = None


def _read(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    return read_toml(tmp_path / "a.toml", Document, version=2)


def test_a_lone_value_is_a_list_and_a_number_may_be_arithmetic(tmp_path):
    read = _read(tmp_path, 'version = 1\nscale = "1 / 4"\nparts.x = { size = "1024 / 4" }')
    assert read == Document(1, {"x": (Part(256),)}, 0.25)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("parts.x = [{ size = 1 }, { sise = 1 }]", r"parts\.x\[1\]\.sise: unknown key.* 'size'"),
        ("parts.x = [{}]", r"parts\.x\[0\]\.size: missing"),
        ("scale.size = 0", "scale.size: must be a whole number from 1 to .*, not 0"),
        ("scale.size = true", "scale.size: must be a whole number .*, not True"),
        ("scale.size = 1.5", "scale.size: must be a whole number .*, not 1.5"),
        ("scale = { size = 1, type = 'f33' }", "scale.type: unknown value 'f33'. Did .* 'f32'"),
        ("scale = { size = 1, start = 2 }", "scale: starts past its end"),
        ("scale = 'big'", "scale: must be a number or a table, not 'big'"),
        ("parts = 3", "parts: must be a table, not 3"),
    ],
)
def test_a_refusal_names_the_file_and_the_key(tmp_path, text, problem):
    with pytest.raises(InputError, match=f"a.toml: {problem}"):
        _read(tmp_path, f"version = 2\n{text}")


@pytest.mark.parametrize(
    ("text", "problem"), [("version = 3\nlater = 1", "3 is newer"), ("", "missing.*version = 2")]
)
def test_the_version_is_checked_before_the_keys(tmp_path, text, problem):
    with pytest.raises(InputError, match=f"a.toml: version: {problem}"):
        _read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"version": 1, "version": 2}', "'version' is given twice"),
        ("[]", "must be a table"),
        ('{"version": 1', "is not valid JSON"),
        ("```json", "It has '```json' there"),
        ("", "It is empty"),
        ('{"version": 1, "\\udc80": 2}', "unknown key"),
    ],
)
def test_json_that_is_not_one_plain_table_is_refused(tmp_path, text, problem):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=f"a.json.*{problem}"):
        read_json(tmp_path / "a.json", Document, version=2)


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "a = {{ b = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a.b" ', "'\"'"])
def test_a_key_of_too_many_parts_is_refused_before_it_is_parsed(form, part):
    assert parse_toml(form.format(".".join([part] * 64)), "a.toml")
    with pytest.raises(InputError, match="limit of 64 parts"):
        parse_toml(form.format(".".join([part] * 65)), "a.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = 1\nb\xa0= 2\n", r"line 2, column 2.* no-break space \(U\+00A0\)\. Type a plain"),
        ("a = 1\r\nb = 2\u200b\r\n", "zero width space"),
        ("a = \u201cb\u201d\n", "type a plain quote"),
        ("a = 1\n```", "That line reads '```'"),
        ('a = "C:\\Users\\me"\n', "Windows path in 'single quotes'"),
    ],
)
def test_a_refusal_shows_what_the_parser_stopped_at(text, cause):
    with pytest.raises(InputError, match=f"a.toml is not valid TOML.*{cause}"):
        parse_toml(text, "a.toml")
