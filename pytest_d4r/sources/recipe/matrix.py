"""`[matrix]`, and the `$name` and `${arithmetic}` that use its values."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_d4r.support import limits
from pytest_d4r.support.arithmetic import evaluate
from pytest_d4r.support.tables import Table
from pytest_d4r.support.text import suggest

_REFERENCE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([^{}]*)\}")
_WORD = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")  # but not a function's name


def combinations(matrix: Table) -> Iterator[dict[str, Any]]:
    axes = {name: list(matrix.array(name).data.values()) for name in matrix}
    for name, values in axes.items():
        if not values or not all(isinstance(value, int | float | str) for value in values):
            raise matrix.error(name, "must be a list of numbers or strings, with at least one")
    count = math.prod(map(len, axes.values()))
    limits.check(count, limits.MATRIX_ITEMS, f"{matrix.source}: the size of the matrix")
    return (dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*axes.values()))


def substitute(table: Table, values: Mapping[str, Any], depth: int = 0) -> Table:
    limits.check(depth, limits.NESTING, f"{table.source}: the depth of {table.place[:40]}")
    data = {key: _substituted(table, key, values, depth) for key in table}
    return Table(data, table.source, table.place)


def _substituted(table: Table, key: str, values: Mapping[str, Any], depth: int) -> Any:
    def lookup(name: str) -> Any:
        if name not in values:
            raise table.error(key, f"${name} is not in [matrix]. {suggest(name, values)}")
        return values[name]

    def resolve(match: re.Match[str]) -> Any:
        name, expression = match.groups()
        if name:
            return lookup(name)
        if expression.isidentifier():
            return lookup(expression)
        number = evaluate(_WORD.sub(lambda word: f"({lookup(word[0])})", expression))
        if number is None:
            raise table.error(key, f"{match[0]} is not arithmetic")
        return number

    value = table.data[key]
    if isinstance(value, dict):
        return substitute(table.table(key), values, depth + 1).data
    if isinstance(value, list):
        return list(substitute(table.array(key), values, depth + 1).data.values())
    if not isinstance(value, str):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return resolve(whole)  # so that a number stays a number
    return _REFERENCE.sub(lambda match: str(resolve(match)), value)
