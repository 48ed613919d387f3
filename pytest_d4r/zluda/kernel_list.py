"""Writes `d4r-kernels.txt` for a folder of hand-written objects."""

from collections.abc import Sequence, Set
from pathlib import Path

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import read_binary
from pytest_d4r.support.digests import file_sha256
from pytest_d4r.support.files import safe_name
from pytest_d4r.support.owned import OwnedFolder
from pytest_d4r.support.tables import listing
from pytest_d4r.zluda.overrides import KERNEL_LIST, module_hash


def write_kernel_list(folder: Path, binaries: Sequence[Path]) -> int:
    """Ties each object to every module of `binaries` that defines its kernel. Returns how many."""
    hashes: dict[str, set[str]] = {path.stem: set() for path in sorted(folder.glob("*.hsaco"))}
    if not hashes:
        raise UsageError(f"{folder} holds no .hsaco file")
    lines = []
    for binary in binaries:
        for kernel, module in _definitions(binary, hashes.keys()):
            hashes[kernel].add(module_hash(module))
        lines.append(f"# for {safe_name(binary.name)}, SHA-256 {file_sha256(binary)}")
    if unknown := [kernel for kernel, found in hashes.items() if not found]:
        raise InputError(
            f"no binary defines {listing(unknown)}, so d4r would never take that object. Name "
            f"its DLL too, or move it out of {folder}. Nothing was written."
        )
    lines += [f"{kernel} {each}" for kernel, found in hashes.items() for each in sorted(found)]
    OwnedFolder(folder).write({KERNEL_LIST: "".join(f"{line}\n" for line in lines).encode()})
    return len(hashes)


def _definitions(binary: Path, kernels: Set[str]) -> list[tuple[str, Module]]:
    """Raises if there is none, as the list would name a DLL for which d4r takes no object."""
    builds = read_binary(binary).builds
    if not builds:
        raise InputError(
            f"{binary} holds no PTX module. Name the DLL that has the kernels. Nothing was written."
        )
    found = [(kernel, build.module) for build in builds for kernel in kernels & set(build.kernels)]
    if not found:
        raise InputError(
            f"{binary} defines none of {listing(sorted(kernels))}. Leave it out, or name the DLL "
            "that the objects were written for. Nothing was written."
        )
    return found
