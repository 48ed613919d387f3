"""`manifest.txt`: a launch's shape, and which argument words are pointers or handles."""

import re
from dataclasses import dataclass

from pytest_d4r.errors import InputError
from pytest_d4r.launch import Pointer
from pytest_d4r.support import limits
from pytest_d4r.support.tables import suggest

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


def parse_manifest(text: str, place: str) -> Manifest:
    kernel = ""
    rows: dict[str, list[tuple[str, list[int]]]] = {word: [] for word in _USAGE}
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        where, (word, *fields) = f"{place}:{number}", line.split()
        if word not in _USAGE:
            raise InputError(f"{where}: unknown line {word[:40]!r}. {suggest(word, _USAGE)}")
        numeric = word == "kernel" or all(map(_NUMBER.fullmatch, fields))
        if len(fields) != len(_USAGE[word].split()) or not numeric:
            raise InputError(f"{where}: expected `{word} {_USAGE[word]}`. {_CUT_OFF}")
        if word == "kernel":
            kernel, fields = fields[0], []
        rows[word].append((where, [int(f, 16 if "x" in f.lower() else 10) for f in fields]))
    for word in ("kernel", "launch", "args"):
        if len(rows[word]) != 1:
            raise InputError(
                f"{place} needs one `{word}` line and has {len(rows[word])}. {_CUT_OFF}"
            )

    where, (gx, gy, gz, bx, by, bz, shared) = rows["launch"][0]
    check_shape((gx, gy, gz), (bx, by, bz), shared, where)
    where, (args_bytes,) = rows["args"][0]
    limits.check(args_bytes, limits.ARGUMENT_BYTES, f"{where}: the size of the arguments")
    _check_offsets(rows["texture"] + rows["surface"] + rows["pointer"], args_bytes)
    allocations: dict[int, tuple[int, int]] = {}
    for where, (index, base, size) in rows["alloc"]:
        limits.check(size, limits.ALLOCATION_BYTES, f"{where}: the size of allocation {index}")
        if allocations.setdefault(index, (base, size)) != (base, size):
            raise InputError(f"{where}: allocation {index} is declared twice")
    for where, (offset, index, delta) in rows["pointer"]:
        if index in allocations and delta > allocations[index][1]:
            raise InputError(
                f"{where}: the pointer at offset {offset} lies {delta} bytes into allocation "
                f"{index}, outside its {allocations[index][1]} bytes. Record the capture again."
            )
    return Manifest(
        kernel,
        (gx, gy, gz),
        (bx, by, bz),
        shared,
        args_bytes,
        tuple(fields[0] for _, fields in rows["texture"]),
        tuple(fields[0] for _, fields in rows["surface"]),
        allocations,
        tuple(Pointer(*fields) for _, fields in rows["pointer"]),
    )


def check_shape(grid: tuple[int, ...], block: tuple[int, ...], shared: int, where: str) -> None:
    if 0 in grid + block:
        raise InputError(f"{where}: a grid or a block has a side of 0")
    limits.check(block[0] * block[1] * block[2], 1024, f"{where}: the number of threads in a block")
    limits.check(grid[0], 2**31 - 1, f"{where}: the grid's width")
    limits.check(max(grid[1:]), 65_535, f"{where}: the grid's height or depth")
    limits.check(shared, limits.SHARED_BYTES, f"{where}: the size of dynamic shared memory")


def _check_offsets(rows: list[tuple[str, list[int]]], args_bytes: int) -> None:
    end = 0
    for where, (offset, *_) in sorted(rows, key=lambda row: row[1][0]):
        if offset + 8 > args_bytes:
            raise InputError(f"{where}: offset {offset} is outside the {args_bytes} argument bytes")
        if offset < end:
            raise InputError(f"{where}: offset {offset} overlaps another pointer or handle")
        end = offset + 8
