"""Writes the ROCm libraries that a build of ZLUDA is linked to, with no compiler.

The loader wants each library under the name that the build asks for, with every symbol and symbol
version that the build imports. Those differ between a release and a source build, between versions
of ROCm, and from commit to commit. So we read them from the build, and write ELF files to match.

Every function is the same x86-64 trampoline. It calls `handler(name, arguments)`, where `arguments`
points at twelve words, through the pointer `SLOT`. The loader fills that in if a preloaded library
defines `HANDLER`; a Python process writes it itself. While it is null, every call finds no device.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

from pytest_d4r.errors import InputError
from pytest_d4r.support.files import reason

HANDLER = "d4r_hip_call"
SLOT = "d4r_hip_slot"
HIP = "libamdhip64"

# ROCm's libraries that need a GPU, and how the names of their functions start. The first match
# counts. libamd_comgr is not here: it is a compiler, so a build that links it needs the real one.
_LIBRARIES = {
    "libhipblaslt": "hipblasLt",
    "libhipblas": "hipblas",
    "libhipfft": "hipfft",
    "librocblas": "rocblas_",
    "librocfft": "rocfft_",
    "librocsolver": "rocsolver_",
    "librocsparse": "rocsparse_",
    "libMIOpen": "miopen",
    "librocm_smi64": "rsmi_",
    "libamd_smi": "amdsmi_",
    "libhsa-runtime64": "hsa_",
    HIP: "_*hip",
}

Exports = dict[str, str]  # each function's symbol version, which may be empty


def wanted_by(binaries: Iterable[Path]) -> dict[str, Exports]:
    """What these programs and libraries import from ROCm, by the file name that they ask for."""
    wanted: dict[str, Exports] = defaultdict(dict)
    for binary in binaries:
        try:
            with binary.open("rb") as stream:
                for name, exports in _imports(ELFFile(stream)).items():
                    wanted[name] |= exports
        except (OSError, ELFError) as error:
            raise InputError(f"cannot read {binary} as a Linux library: {reason(error)}") from None
    return dict(wanted)


def _imports(elf: ELFFile) -> dict[str, Exports]:
    section: Any = elf.get_section_by_name
    dynamic = section(".dynamic")
    needed = [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")] if dynamic else []
    files = {name.partition(".so")[0]: name for name in needed if "/" not in name}
    imports: dict[str, Exports] = {files[stem]: {} for stem in _LIBRARIES if stem in files}
    if not imports:
        return {}
    needs = section(".gnu.version_r")
    indices = section(".gnu.version")
    for number, symbol in enumerate(section(".dynsym").iter_symbols()):
        if symbol["st_shndx"] != "SHN_UNDEF":
            continue
        stem = next(
            (each for each, start in _LIBRARIES.items() if re.match(start, symbol.name)), ""
        )
        if stem in files:
            need = needs and needs.get_version(indices.get_symbol(number)["ndx"])
            imports[files[stem]][symbol.name] = need[1].name if need else ""
    return imports


def library(soname: str, exports: Exports) -> bytes:
    """A shared object, as the System V ABI and glibc's symbol versioning lay one out."""
    functions = sorted(exports)
    versions = [soname, *sorted(set(exports.values()) - {""})]  # the first stands for no version
    symbols = ["", HANDLER, SLOT, *functions]
    strings, string_at = _string_table([*symbols, *versions])

    # The file is one image: addresses are offsets. Only its first page can be written.
    image = bytearray(_PAGE)

    def append(data: bytes) -> int:
        image.extend(bytes(-len(image) % 16))
        image.extend(data)
        return len(image) - len(data)

    strings_start = append(strings)
    common = append(_LOAD_HANDLER)
    image.extend(_relative(_SLOT_ADDRESS, common + 7) + _CALL_HANDLER)
    table = [
        bytes(_SYMBOL.size),
        _SYMBOL.pack(string_at[HANDLER], _WEAK_FUNCTION, 0, 0, 0, 0),
        _SYMBOL.pack(string_at[SLOT], _GLOBAL_OBJECT, 0, 1, _SLOT_ADDRESS, 8),
    ]
    for name in functions:
        start = append(_LOAD_NAME)
        image.extend(_relative(strings_start + string_at[name], start + 7))
        image.extend(_JUMP + _relative(common, start + 12))
        table.append(_SYMBOL.pack(string_at[name], _GLOBAL_FUNCTION, 0, 1, start, 12))
    numbers = [0, 1, 1, *(versions.index(exports[name] or soname) + 1 for name in functions)]
    tags = {
        "SONAME": string_at[soname],
        "STRTAB": strings_start,
        "STRSZ": len(strings),
        "SYMTAB": append(b"".join(table)),
        "SYMENT": _SYMBOL.size,
        "HASH": append(_hash_table(symbols)),
        "VERSYM": append(struct.pack(f"<{len(numbers)}H", *numbers)),
        "VERDEF": append(_version_definitions(versions, string_at)),
        "VERDEFNUM": len(versions),
        "RELA": append(_RELOCATION.pack(_SLOT_ADDRESS, _GLOB_DAT, symbols.index(HANDLER), 0)),
        "RELASZ": _RELOCATION.size,
        "RELAENT": _RELOCATION.size,
        "NULL": 0,
    }
    dynamic = b"".join(struct.pack("<QQ", _TAGS[tag], value) for tag, value in tags.items())
    image[_DYNAMIC_ADDRESS : _DYNAMIC_ADDRESS + len(dynamic)] = dynamic
    headers = _headers(len(image), len(dynamic))
    image[: len(headers)] = headers
    return bytes(image)


_PAGE = 0x1000
_SLOT_ADDRESS = 0x200
_DYNAMIC_ADDRESS = 0x210
_SYMBOL = struct.Struct("<IBBHQQ")  # name, binding and type, visibility, section, address, size
_RELOCATION = struct.Struct("<QIIq")  # address, type, symbol, addend
_GLOBAL_OBJECT = 0x11
_GLOBAL_FUNCTION = 0x12
_WEAK_FUNCTION = 0x22
_GLOB_DAT = 6
_BUCKETS = 61
_TAGS = {
    "NULL": 0,
    "HASH": 4,
    "STRTAB": 5,
    "SYMTAB": 6,
    "RELA": 7,
    "RELASZ": 8,
    "RELAENT": 9,
    "STRSZ": 10,
    "SYMENT": 11,
    "SONAME": 14,
    "VERSYM": 0x6FFFFFF0,
    "VERDEF": 0x6FFFFFFC,
    "VERDEFNUM": 0x6FFFFFFD,
}

# Each of these three is followed by a distance from the end of its instruction.
_LOAD_NAME = bytes.fromhex("4c8d1d")  # lea r11, [rip + distance]
_JUMP = bytes.fromhex("e9")  # jmp
_LOAD_HANDLER = bytes.fromhex("488b05")  # mov rax, [rip + distance]
_CALL_HANDLER = bytes.fromhex(
    "4885c0 7506"  # test rax, rax; jnz over the next line
    + "b864000000 c3"  # return hipErrorNoDevice
    + "50"  # push rax, to align the stack
    + "ff742438" * 6  # push arguments 12 to 7. Each push moves the next one to [rsp + 56].
    + "4151 4150 51 52 56 57"  # push r9, r8, rcx, rdx, rsi, rdi
    + "4c89df 4889e6 ffd0"  # mov rdi, r11; mov rsi, rsp; call rax
    + "4883c468 c3"  # add rsp, 104; ret
)


def _relative(target: int, origin: int) -> bytes:
    return struct.pack("<i", target - origin)


def _string_table(names: Iterable[str]) -> tuple[bytes, dict[str, int]]:
    table = bytearray()
    offsets = {}
    for name in names:
        offsets[name] = len(table)
        table += name.encode() + b"\0"
    return bytes(table), offsets


def _hash_table(symbols: list[str]) -> bytes:
    buckets = [0] * _BUCKETS
    chain = [0]
    for number, name in enumerate(symbols[1:], 1):
        bucket = ELFHashTable.elf_hash(name) % _BUCKETS
        chain.append(buckets[bucket])
        buckets[bucket] = number
    words = [len(buckets), len(chain), *buckets, *chain]
    return struct.pack(f"<{len(words)}I", *words)


def _version_definitions(versions: list[str], string_at: dict[str, int]) -> bytes:
    """Each is an Elf64_Verdef of 20 bytes, and the Elf64_Verdaux of 8 that names it."""
    records = []
    for number, name in enumerate(versions, 1):
        is_base = number == 1
        to_next = 28 if number < len(versions) else 0
        definition = 1, is_base, number, 1, ELFHashTable.elf_hash(name), 20, to_next
        records.append(struct.pack("<4H3I2I", *definition, string_at[name], 0))
    return b"".join(records)


def _headers(size: int, dynamic_bytes: int) -> bytes:
    load, dynamic, stack = 1, 2, 0x6474E551
    writable, runnable = 0b110, 0b101
    segments = [
        (load, writable, 0, _PAGE, _PAGE),
        (load, runnable, _PAGE, size - _PAGE, _PAGE),
        (dynamic, writable, _DYNAMIC_ADDRESS, dynamic_bytes, 8),
        (stack, writable, 0, 0, 16),  # without it, the loader makes the stack executable
    ]
    identity = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian, version 1
    shared_object, x86_64 = 3, 62
    header = struct.pack(
        "<16sHHI8xQ8x4xHHH6x", identity, shared_object, x86_64, 1, 64, 64, 56, len(segments)
    )
    return header + b"".join(
        struct.pack("<II6Q", kind, rights, start, start, start, length, length, alignment)
        for kind, rights, start, length, alignment in segments
    )
