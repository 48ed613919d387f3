"""Makes PTX that is too new for a driver acceptable to it.

Libraries run from machine code, and hold PTX only for GPUs to come, so NVIDIA's driver refuses it
on the very GPU that the program used. Most of it needs nothing new. Whether it computes what the
machine code did, the closing replay shows.
"""

import re
from dataclasses import replace
from functools import lru_cache

from pytest_d4r.build.passes import newest_ptx
from pytest_d4r.intercept.driver import LaunchSite
from pytest_d4r.model import Module

_TARGET = re.compile(r"^\s*\.target\s+sm_((\d+)[a-z]?)", re.MULTILINE)
_VERSION = re.compile(r"^\s*\.version\s+((\d+)\.(\d+))", re.MULTILINE)


def capability(module: Module) -> int:
    """90 for sm_90."""
    target = _TARGET.search(module.ptx)
    return int(target[2]) if target else 0


@lru_cache(maxsize=16)
def lowered(module: Module, origin: LaunchSite) -> tuple[Module, tuple[str, ...]]:
    """The module to keep, and a note for each change. ZLUDA takes any target and any version."""
    if origin.is_zluda:
        return module, ()
    text = module.ptx
    notes = []
    target = _TARGET.search(text)
    if target and int(target[2]) > origin.capability:
        text = _with_value(target, str(origin.capability))
        notes.append(f"its PTX was lowered from sm_{target[1]} to the GPU's sm_{origin.capability}")
    version = _VERSION.search(text)
    major, minor = newest_ptx((origin.version // 1000, origin.version % 1000 // 10))
    if version and origin.version and (int(version[2]), int(version[3])) > (major, minor):
        text = _with_value(version, f"{major}.{minor}")
        notes.append(
            f"its PTX was lowered from version {version[1]} to the driver's {major}.{minor}"
        )
    return (replace(module, ptx=text) if notes else module), tuple(notes)


def _with_value(directive: re.Match[str], value: str) -> str:
    return directive.string[: directive.start(1)] + value + directive.string[directive.end(1) :]
