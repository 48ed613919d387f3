"""TOML and JSON as typed values, with errors that name the file, the key and the nearest spelling.

A format is declared as subclasses of `Schema`, and msgspec checks the data against them. Where it
refuses a value, `convert` goes down into its parts, both to find the key to blame and to accept two
spellings that people use: a lone value for a list of one, and arithmetic in a string for a number.
"""

import json
import re
import reprlib
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NamedTuple,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import msgspec
from msgspec import inspect as types

from pytest_d4r.errors import InputError
from pytest_d4r.support import limits
from pytest_d4r.support.arithmetic import evaluate
from pytest_d4r.support.text import read_text, suggest

T = TypeVar("T")

_LARGEST = 2**63 - 1
Whole = Annotated[int, msgspec.Meta(ge=0, le=_LARGEST)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=_LARGEST)]
Number = int | float  # a whole number stays exact

# tomllib's time and memory grow with the square of the number of a key's parts.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{limits.NESTING}}}", re.MULTILINE)


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of a file. A `ValueError` from `__post_init__` is shown with the table's place."""


class Place(NamedTuple):
    """A file, and a key in it."""

    source: str
    key: str = ""

    def at(self, *keys: str | int) -> "Place":
        path = self.key
        for key in keys:
            path += f"[{key}]" if isinstance(key, int) else f"{'.' if path else ''}{key[:200]}"
        return Place(self.source, path)

    def __str__(self) -> str:
        return f"{self.source}: {self.key}" if self.key else self.source

    def error(self, problem: str) -> InputError:
        return InputError(f"{self}: {problem}")


def read_toml(path: Path, schema: type[T], *, version: int | None = None) -> T:
    """With `version`, the file must state one, and none newer. `schema` has that field too."""
    return _versioned(parse_toml(read_text(path), path), schema, Place(str(path)), version)


def read_json(
    path: Path,
    schema: type[T],
    *,
    version: int | None = None,
    limit: int = limits.TEXT_BYTES,
    if_damaged: str = "",
) -> T:
    data = parse_json(read_text(path, limit), path, if_damaged)
    return _versioned(data, schema, Place(str(path)), version)


def _versioned(data: dict[str, Any], schema: type[T], place: Place, version: int | None) -> T:
    if version is not None:
        check_version(data, version, place)
    return convert(data, schema, place)


def check_version(
    data: Mapping[str, Any], newest: int, place: Place, default: int | None = None
) -> int:
    """Call it before `convert`, which would blame a newer file for its new keys."""
    place = place.at("version")
    if (given := data.get("version", default)) is None:
        raise place.error(f"missing. Start the file with `version = {newest}`.")
    version: int = convert(given, Positive, place)
    if version > newest:
        raise place.error(f"{version} is newer than this release reads. Upgrade pytest-d4r.")
    return version


def parse_toml(text: str, source: object) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise InputError(f"{source}: a dotted key is past the limit of {limits.NESTING} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{source}: nested too deeply") from None
    except ValueError as error:
        cause = _likely_cause(text, str(error))
        raise InputError(f"{source} is not valid TOML: {error}{cause}") from None


def _likely_cause(text: str, error: str) -> str:
    """What is hard to see at the place where the parser stopped."""
    place = re.search(r"\(at line (\d+), column (\d+)\)$", error)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rpartition("\n")[2]
    column = int(place[2]) - 1 if place else len(line)
    character = line[column : column + 1]
    if not character.isascii():
        name = unicodedata.name(character, "character").lower()
        plain = "a plain quote" if "quotation" in name else "what it stands for in ASCII"
        fix = "Type a plain space" if character.isspace() else f"Delete it, or type {plain}"
        return f". The character there is a {name} (U+{ord(character):04X}). {fix}."
    if "\\" in line and re.search("[Ee]scape|hex value", error):
        return ". Write a Windows path in 'single quotes', or with forward slashes."
    return f". That line reads {line.strip()[:60]!r}." if line.strip() else ""


def parse_json(text: str, source: object, if_damaged: str = "") -> dict[str, Any]:
    """With Python's parser, which wrote our files, with `Infinity` and undecoded bytes.

    `if_damaged` is a sentence that says what to do then.
    """
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise InputError(f"{source}: nested too deeply") from None
    except ValueError as error:
        there = ""
        if isinstance(error, json.JSONDecodeError):
            there = (
                f" It has {text[error.pos : error.pos + 20]!r} there." if text else " It is empty."
            )
        problem = f"{source} is not valid JSON: {error}.{there} {if_damaged}"
        raise InputError(problem.strip()) from None
    return convert(data, dict, Place(str(source)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return table


@overload
def convert(data: Any, schema: type[T], place: Place) -> T: ...
@overload
def convert(data: Any, schema: object, place: Place) -> Any: ...
def convert(data: Any, schema: object, place: Place) -> Any:
    """`schema` is a `Schema`, a dataclass, or any other type that msgspec knows."""
    try:
        return _checked(data, schema, place)
    except RecursionError:
        raise Place(place.source).error("nested too deeply") from None


def _checked(data: Any, schema: Any, place: Place) -> Any:
    try:
        return msgspec.convert(data, schema, str_keys=True)
    except (msgspec.ValidationError, UnicodeError, OverflowError):
        respelled = _respelled(data, _member_for(data, schema), place)
    try:
        return msgspec.convert(respelled, schema)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise place.error(_problem(respelled, schema, str(error))) from None


def _member_for(data: Any, schema: Any) -> Any:
    """The type without its constraints. Of a union, the member that has the data's shape."""
    if get_origin(schema) is Annotated:
        return _member_for(data, get_args(schema)[0])
    if get_origin(schema) not in (Union, UnionType):
        return schema
    members = [_member_for(data, each) for each in get_args(schema) if each is not NoneType]
    shape = type(data) if isinstance(data, dict | list) else None
    return next((each for each in members if _shape(each) is shape), members[0])


@cache
def _shape(schema: Any) -> type | None:
    origin = get_origin(schema) or schema
    if origin in (list, tuple):
        return list
    return dict if origin in (dict, Mapping) or _fields(schema) else None


@cache
def _fields(schema: Any) -> dict[str, tuple[Any, bool]]:
    """The type of each key of a table, and whether it is required. Empty for other types."""
    if not isinstance(info := types.type_info(schema), types.StructType | types.DataclassType):
        return {}
    hints = get_type_hints(schema, include_extras=True)
    return {each.encode_name: (hints[each.name], each.required) for each in info.fields}


def _is_closed(schema: Any) -> bool:
    """Whether it refuses unknown keys."""
    return (
        not hasattr(schema, "__struct_config__") or schema.__struct_config__.forbid_unknown_fields
    )


def _respelled(data: Any, schema: Any, place: Place) -> Any:
    """`data` with each of its parts checked."""
    parts = get_args(schema)
    if _shape(schema) is list and parts and data is not None:
        items = data if isinstance(data, list | tuple) else [data]
        kinds = parts if len(parts) == len(items) and ... not in parts else parts[:1] * len(items)
        return [_checked(item, kinds[index], place.at(index)) for index, item in enumerate(items)]
    if isinstance(data, dict) and (fields := _fields(schema)):
        if not _is_closed(schema):
            data = {key: value for key, value in data.items() if key in fields}
        return _table(data, fields, place)
    if isinstance(data, dict) and _shape(schema) is dict and parts:
        values = [_checked(value, parts[1], place.at(str(key))) for key, value in data.items()]
        keys = data if parts[0] is str else _numbered(data, place)
        return dict(zip(keys, values, strict=True))
    if schema in (int, float):
        number = evaluate(data) if isinstance(data, str) else data
        if schema is int and isinstance(number, float) and number.is_integer():
            return int(number)
        return data if number is None else number
    return data


def _numbered(data: dict[str, Any], place: Place) -> list[int]:
    """The keys of a table that has numbers for keys. They may have leading zeros."""
    numbers: dict[int, str] = {}
    for key in map(str, data):
        if not re.fullmatch("[0-9]{1,18}", key):
            raise place.at(key).error("this key must be a number")
        if numbers.setdefault(int(key), key) != key:
            raise place.at(key).error(f"is given twice, also as {numbers[int(key)]}")
    return list(numbers)


def check_keys(data: Mapping[str, Any], known: Collection[str], place: Place) -> None:
    for key in map(str, data):
        if key not in known:
            raise place.at(key).error(f"unknown key. {suggest(key, known)}")


def _table(data: dict[str, Any], fields: dict[str, tuple[Any, bool]], place: Place) -> Any:
    check_keys(data, fields, place)
    for key, (_, is_required) in fields.items():
        if is_required and key not in data:
            raise place.at(key).error("missing. Add it.")
    return {key: _checked(value, fields[key][0], place.at(key)) for key, value in data.items()}


def _problem(data: Any, schema: Any, refusal: str) -> str:
    member = _member_for(data, schema)
    if _fields(member) and isinstance(data, dict):
        return refusal  # from `__post_init__`, as every key has passed
    info = types.type_info(schema)
    members = info.types if isinstance(info, types.UnionType) else (info,)
    choices = [str(value) for each in members for value in _choices(each)]
    if choices:
        return f"unknown value {data!r:.60}. {suggest(str(data), choices)}"
    wanted = dict.fromkeys(_wanted(each) for each in members if each != types.NoneType())
    if "a number" in wanted:
        wanted.pop("a whole number", None)
    return f"must be {' or '.join(wanted)}, not {reprlib.repr(data)}"


def _choices(info: types.Type) -> list[Any]:
    if isinstance(info, types.EnumType):
        return [each.value for each in info.cls]
    return list(info.values) if isinstance(info, types.LiteralType) else []


def _wanted(info: types.Type) -> str:
    match info:
        case types.IntType():
            return "a whole number" + _range(info.ge, info.le)
        case types.FloatType():
            return "a number" + _range(info.ge, info.le)
        case types.StrType(max_length=int(most)):
            return f"a string of at most {most:,} characters"
        case types.StrType():
            return f"a string that matches {info.pattern}" if info.pattern else "a string"
        case types.BoolType():
            return "true or false"
        case types.TupleType():
            return f"a list of {len(info.item_types)}"
        case types.CollectionType():
            length = _range(info.min_length, info.max_length)
            return f"a list with a length{length}" if length else "a list"
    return "a table"


def _range(least: float | None, most: float | None) -> str:
    if most is None:
        return "" if least is None else f" of at least {least:,}"
    return f" from {least or 0:,} to {most:,}"
