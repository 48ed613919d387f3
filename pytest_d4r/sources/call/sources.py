"""From what a test names as a kernel's source to a module."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.jit import Jit
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import InputError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import modules_of, read_binary
from pytest_d4r.ptx.names import kernels_named, only_one
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.support.files import user_path
from pytest_d4r.support.sources import is_cxx

_PTX_HEAD = re.compile(r"^\s*\.version\s+\d", re.MULTILINE)


def locate(given: str | PathLike[str], folder: Path) -> Source:
    """A string is the source itself if it has braces or lines, which a kernel needs."""
    if isinstance(given, str) and re.search(r"[{\n]", given):
        suffix = ".ptx" if _PTX_HEAD.search(given) else ".cu"
        return Source(folder / f"(text){suffix}", text=given)
    path = user_path(str(given), folder)
    if not path.is_file():
        raise InputError(f"{path} is not a file. A kernel's source is named relative to the test.")
    return Source(path)


def module_of(source: Source, kernel: str, jit: Jit, device: DeviceInfo) -> Module:
    if source.is_ptx or is_cxx(source.path):
        return jit.build(replace(source, arch=""), (), device).module
    modules = modules_of(read_binary(source.path).builds)
    holders = {each.ptx: each for each in modules if kernels_named(each, kernel)}
    if len(holders) > 1:
        raise InputError(
            f"{len(holders)} modules of {source.path} have a kernel named {kernel!r}. Name it "
            "more fully, or write them to files with `d4r extract` and name the right one."
        )
    if not holders:
        kernels = [name for each in modules for name in entry_names(each.ptx)]
        only_one(kernel, (), kernels, f"the PTX in {source.path}")
    return next(iter(holders.values()))
