"""A kernel's machine code, and how it changed from one compiler to another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pytest_d4r.support.text import counted

# In the order in which reports show them.
FIGURES = ("instructions", "vgprs", "sgprs", "spills", "scratch", "shared")


@dataclass(frozen=True)
class KernelCode:
    assembly: str  # with all that the kernel calls or refers to, and labels numbered afresh
    figures: Mapping[str, int]  # scratch and shared memory are in bytes


Kernels = Mapping[str, KernelCode]


def changed_kernels(old: Kernels, new: Kernels) -> list[str]:
    return [name for name in new if name in old and old[name] != new[name]]


def growth(old: KernelCode, new: KernelCode, limit: float) -> Iterator[str]:
    """Each figure that is over `limit` times its old value. From 0, any growth is."""
    for name in FIGURES:
        was = old.figures[name]
        now = new.figures[name]
        if now > was * limit:
            if name == "spills" and not was:
                yield f"it spills {counted(now, 'register')}, and spilled none"
            else:
                yield f"{name} grew from {was:,} to {now:,}, over the limit of {limit:g}x"
