"""A kernel's machine code, and how it changed from one compiler to another."""

from collections.abc import Mapping
from dataclasses import dataclass

# In the order in which reports show them.
FIGURES = ("instructions", "vgprs", "sgprs", "spills", "scratch", "shared")


@dataclass(frozen=True)
class KernelCode:
    assembly: str  # with all that the kernel calls or refers to, and labels numbered afresh
    figures: Mapping[str, int]  # scratch and shared memory are in bytes


Kernels = Mapping[str, KernelCode]


def changed_kernels(old: Kernels, new: Kernels) -> list[str]:
    return [name for name in new if name in old and old[name] != new[name]]
