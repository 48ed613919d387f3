"""`manifest.txt`: a launch's shape, and which argument words are pointers or handles."""

import re
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from pytest_d4r.errors import InputError
from pytest_d4r.model import Pointer
from pytest_d4r.support import limits
from pytest_d4r.support.text import counted, suggest

_USAGE = {
    "kernel": "NAME",
    "launch": "GX GY GZ BX BY BZ SHARED_BYTES",
    "args": "BYTES",
    "texture": "OFFSET",
    "surface": "OFFSET",
    "alloc": "N 0xBASE BYTES",
    "pointer": "OFFSET N DELTA",
}
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,19}")
_CUT_OFF = "Was the capture cut off? Record it again."


@dataclass(frozen=True)
class Manifest:
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    args_bytes: int
    textures: tuple[int, ...]
    surfaces: tuple[int, ...]
    allocations: dict[int, tuple[int, int]]  # index to (base, size)
    pointers: tuple[Pointer, ...]

    @property
    def offsets(self) -> list[int]:
        return [*self.textures, *self.surfaces, *(pointer.offset for pointer in self.pointers)]


class _Line(NamedTuple):
    where: str
    fields: list[str]  # those after its keyword

    @property
    def numbers(self) -> list[int]:
        return [int(field, 16 if "x" in field.lower() else 10) for field in self.fields]


def parse_manifest(text: str, place: str) -> Manifest:
    lines = _lines_by_keyword(text, place)
    kernel = _only_line(lines, "kernel", place)
    launch = _only_line(lines, "launch", place)
    args = _only_line(lines, "args", place)

    gx, gy, gz, bx, by, bz, shared_bytes = launch.numbers
    check_shape((gx, gy, gz), (bx, by, bz), shared_bytes, launch.where)
    (args_bytes,) = args.numbers
    limits.check(args_bytes, limits.ARGUMENT_BYTES, f"{args.where}: the size of the arguments")
    _check_offsets(lines["texture"] + lines["surface"] + lines["pointer"], args_bytes)
    allocations = _allocations(lines["alloc"])
    return Manifest(
        kernel=kernel.fields[0],
        grid=(gx, gy, gz),
        block=(bx, by, bz),
        shared_bytes=shared_bytes,
        args_bytes=args_bytes,
        textures=tuple(line.numbers[0] for line in lines["texture"]),
        surfaces=tuple(line.numbers[0] for line in lines["surface"]),
        allocations=allocations,
        pointers=tuple(_pointer(line, allocations) for line in lines["pointer"]),
    )


def _lines_by_keyword(text: str, place: str) -> dict[str, list[_Line]]:
    lines: dict[str, list[_Line]] = {keyword: [] for keyword in _USAGE}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        where = f"{place}:{number}"
        keyword, *fields = line.split()
        if keyword not in _USAGE:
            raise InputError(f"{where}: unknown line {keyword[:40]!r}. {suggest(keyword, _USAGE)}")
        are_readable = keyword == "kernel" or all(map(_NUMBER.fullmatch, fields))
        if len(fields) != len(_USAGE[keyword].split()) or not are_readable:
            raise InputError(f"{where}: expected `{keyword} {_USAGE[keyword]}`. {_CUT_OFF}")
        lines[keyword].append(_Line(where, fields))
    return lines


def _only_line(lines: dict[str, list[_Line]], keyword: str, place: str) -> _Line:
    found = lines[keyword]
    if len(found) != 1:
        raise InputError(f"{place} needs one `{keyword}` line and has {len(found)}. {_CUT_OFF}")
    return found[0]


def _allocations(lines: list[_Line]) -> dict[int, tuple[int, int]]:
    allocations: dict[int, tuple[int, int]] = {}
    for line in lines:
        index, base, size = line.numbers
        limits.check(size, limits.ALLOCATION_BYTES, f"{line.where}: the size of allocation {index}")
        if index in allocations and allocations[index] != (base, size):
            raise InputError(f"{line.where}: allocation {index} is declared twice")
        allocations[index] = (base, size)
    return allocations


def _pointer(line: _Line, allocations: dict[int, tuple[int, int]]) -> Pointer:
    offset, index, delta = line.numbers
    if index in allocations:  # if not, its read-back failed, and the reader lists that as a gap
        _, size = allocations[index]
        if delta > size:
            raise InputError(
                f"{line.where}: the pointer at offset {offset} lies {delta} bytes into allocation "
                f"{index}, outside its {counted(size, 'byte')}. Record the capture again."
            )
    return Pointer(offset, index, delta)


def check_shape(grid: tuple[int, ...], block: tuple[int, ...], shared: int, where: str) -> None:
    if 0 in grid + block:
        raise InputError(f"{where}: a grid or a block has a side of 0")
    # CUDA's own limits.
    limits.check(block[0] * block[1] * block[2], 1024, f"{where}: the number of threads in a block")
    limits.check(grid[0], 2**31 - 1, f"{where}: the grid's width")
    limits.check(max(grid[1:]), 65_535, f"{where}: the grid's height or depth")
    limits.check(shared, limits.SHARED_BYTES, f"{where}: the size of dynamic shared memory")


def _check_offsets(lines: list[_Line], args_bytes: int) -> None:
    where_and_offset = [(line.where, line.numbers[0]) for line in lines]
    end = 0
    for where, offset in sorted(where_and_offset, key=itemgetter(1)):
        if offset + 8 > args_bytes:
            raise InputError(
                f"{where}: offset {offset} is outside the {counted(args_bytes, 'argument byte')}"
            )
        if offset < end:
            raise InputError(f"{where}: offset {offset} overlaps another pointer or handle")
        end = offset + 8
