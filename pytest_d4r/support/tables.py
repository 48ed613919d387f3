"""Typed access to TOML, with errors that name the file, the key and the nearest spelling."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pytest_d4r.errors import InputError
from pytest_d4r.support import limits
from pytest_d4r.support.arithmetic import evaluate
from pytest_d4r.support.schema import parse_toml
from pytest_d4r.support.text import read_text, suggest

T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    """A TOML table or array. A getter with no default requires its key."""

    data: Mapping[str, Any]
    source: str
    place: str = ""

    @classmethod
    def parse(cls, text: str, source: object) -> "Table":
        return cls(parse_toml(text, source), str(source))

    @classmethod
    def read(cls, path: Path) -> "Table":
        return cls.parse(read_text(path), path)

    @classmethod
    def read_json(cls, path: Path, if_damaged: str, limit: int = limits.TEXT_BYTES) -> "Table":
        """`if_damaged` follows the path in the error, with the parser's words for its `{}`."""
        try:
            # Under an empty key, so that `table` refuses JSON that is not an object.
            return cls({"": json.loads(read_text(path, limit))}, str(path)).table("")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} {if_damaged.format(error)}") from None

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def __iter__(self) -> Iterator[str]:
        return iter(self.data)

    def _path(self, key: str) -> str:
        joint = "." if self.place and key and not key.startswith("[") else ""
        return self.place + joint + key

    def error(self, key: str, problem: str) -> InputError:
        return InputError(": ".join(filter(None, (self.source, self._path(key), problem))))

    def only(self, *keys: str) -> "Table":
        for key in self.data:
            if key not in keys:
                raise self.error(key, f"unknown key. {suggest(key, keys)}")
        return self

    def check_version(self, newest: int, default: int | None = None) -> None:
        if "version" not in self and default is None:
            raise self.error("version", f"missing. Start the file with `version = {newest}`.")
        if (version := self.integer("version", default, least=1)) > newest:
            raise self.error(
                "version", f"{version} is newer than this release reads. Upgrade pytest-d4r."
            )

    def value(self, key: str, default: Any = None) -> Any:
        if (value := self.data.get(key, default)) is None:
            raise self.error(key, "missing. Add it.")
        return value

    def _typed(self, key: str, kind: type[T], wanted: str, default: Any) -> T:
        if not isinstance(value := self.value(key, default), kind):
            raise self.error(key, f"must be {wanted}, not {value!r:.60}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, str, "a string", default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._typed(key, bool, "true or false", default)

    def number(self, key: str, default: float | None = None) -> int | float:
        given = self.value(key, default)
        value = evaluate(given) if isinstance(given, str) else given
        if isinstance(value, float):
            return value
        # A bool is an int to Python, and a larger int would overflow as a float.
        if isinstance(value, int) and not isinstance(value, bool) and abs(value) <= 1e308:
            return value
        raise self.error(key, f"must be a number, not {given!r:.60}")

    def integer(
        self, key: str, default: int | None = None, least: int = 0, most: int = 2**63 - 1
    ) -> int:
        value = self.number(key, default)
        if not least <= value <= most or value != int(value):
            raise self.error(key, f"must be a whole number from {least} to {most:,}, not {value}")
        return int(value)

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        if (name := self.text(key, default)) not in options:
            raise self.error(key, f"unknown value {name!r}. {suggest(name, options)}")
        return options[name]

    def table(self, key: str) -> "Table":
        return Table(self._typed(key, dict, "a table", {}), self.source, self._path(key))

    def array(self, key: str) -> "Table":
        """The items of an array, keyed `[0]`, `[1]`, …. A lone value is an array of one."""
        value = self.data.get(key, [])
        items = value if isinstance(value, list) else [value]
        by_index = {f"[{index}]": item for index, item in enumerate(items)}
        return Table(by_index, self.source, self._path(key))

    def texts(self, key: str) -> tuple[str, ...]:
        items = self.array(key)
        return tuple(items.text(index) for index in items)

    def tables(self, key: str) -> list["Table"]:
        items = self.array(key)
        return [items.table(index) for index in items]
