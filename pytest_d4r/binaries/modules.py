"""The PTX modules in one file."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from pytest_d4r.binaries.fatbin import MAGIC, find_fatbins
from pytest_d4r.errors import InputError
from pytest_d4r.launch import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.support import limits
from pytest_d4r.support.files import decode_text, read_bytes

_MODULE_FILE = re.compile(r"\.(ptx|fatbin|dll|so(\.\d+)*)$", re.IGNORECASE)
_EXTRACTED = re.compile(r"(dlss-\d{4,})-\d{2,}\.ptx")
_BINARY_HEADS = (b"MZ", b"\x7fELF", MAGIC)


@dataclass(frozen=True)
class Build:
    """One PTX text. The builds of one fatbin share a `family`."""

    module: Module
    family: str
    file_name: str  # as d4r names it when extracted

    @cached_property
    def kernels(self) -> list[str]:
        return entry_names(self.module.ptx)


@dataclass(frozen=True)
class Binary:
    builds: tuple[Build, ...]
    fatbins: int = 0
    without_ptx: tuple[int, ...] = ()


def compiled_modules(binaries: Iterable[Binary]) -> list[Module]:
    """The last build of each fatbin, which is the one that ZLUDA takes."""
    return list({b.family: b.module for binary in binaries for b in binary.builds}.values())


def module_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if path.is_dir():
            yield from sorted(f for f in path.rglob("*") if is_module_file(f.name) and f.is_file())
        elif path.exists():
            yield path


def is_module_file(name: str) -> bool:
    return bool(_MODULE_FILE.search(name)) and not PurePath(name).name.startswith(".")


def read_binary(path: Path) -> Binary:
    return parse_binary(read_bytes(path, limits.ALLOCATION_BYTES), str(path))


def read_ptx(path: Path) -> Module:
    return ptx_module(read_bytes(path, limits.MODULE_BYTES), str(path))


def ptx_module(data: bytes, origin: str) -> Module:
    if b"\0" in data[:4]:  # UTF-16
        return Module(decode_text(data).rstrip("\0"), origin)
    return Module(data.rstrip(b"\0").decode("utf-8-sig", "surrogateescape"), origin)


def parse_binary(data: bytes, origin: str) -> Binary:
    if not data.startswith(_BINARY_HEADS) and MAGIC not in data:
        module, path = ptx_module(data, origin), PurePath(origin)
        if ".version" not in module.ptx:
            raise InputError(f"{origin} is not PTX, a fatbin, a DLL or a shared object")
        extracted = _EXTRACTED.fullmatch(path.name)
        family = str(path.with_name(extracted[1])) if extracted else origin
        return Binary((Build(module, family, path.name),))
    builds, without_ptx, count = [], [], 0
    for number, entries in enumerate(find_fatbins(data)):
        count += 1
        if not any(entry.is_ptx for entry in entries):
            without_ptx.append(number)
        for index, entry in enumerate(entries):
            if entry.is_ptx:
                name = f"dlss-{number:04}-{index:02}.ptx"
                place = f"{origin}[{name}]"
                module = ptx_module(entry.content(place), place)
                builds.append(Build(module, f"{origin}#{number}", name))
    if data.startswith(MAGIC) and not count:
        raise InputError(f"{origin}: the fatbin's sizes do not add up. Is the file cut off?")
    return Binary(tuple(builds), count, tuple(without_ptx))
