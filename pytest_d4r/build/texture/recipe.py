"""What to build, and how each kernel is rewritten."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from pytest_d4r.errors import UsageError
from pytest_d4r.ptx.binaries.amdgpu import TARGETS
from pytest_d4r.ptx.tokens import IDENTIFIER
from pytest_d4r.support.files import user_path
from pytest_d4r.support.tables import Table, listing
from pytest_d4r.zluda.switches import PREFIX

SHADER_MODES = ("cu", "wgp")
_VERSION = 1
_PATHS = ("binary", "helper", "hip_root", "zluda_root", "output_directory")
_KERNEL_KEYS = (
    "name",
    "stores",
    "roundf",
    "calls",
    "splice",
    "declarations",
    "ptx",
    "ptx_helpers",
    "helper",
    "helper_flags",
    "switches",
)
# The DLSS kernels that are built when a recipe names none.
_BUILT_IN_NAMES = [
    f"hiluma_engine_{stage}_depth{depth}_mv{motion}_{light}{variant}_v2_rel"
    for stage, variant in (("input", ""), ("output", ""), ("output", "_max"))
    for depth, motion, light in product(("inv", "reg"), ("hi", "lo"), ("hdr", "ldr"))
]


@dataclass(frozen=True)
class Splice:
    """Lines `first` to `last` give way to `ptx`. 0 stands for the edge of the kernel's body."""

    where: Table
    first: int
    last: int
    expect: str
    ptx: str


@dataclass(frozen=True)
class KernelRecipe:
    pattern: str
    stores: bool = True
    roundf: bool = True
    calls: Mapping[str, str] = field(default_factory=dict)  # an opcode to its function
    splices: tuple[Splice, ...] = ()
    declarations: str = ""
    ptx: Path | None = None
    ptx_helpers: Path | None = None
    helper: Path | None = None
    helper_flags: tuple[str, ...] = ()
    switches: Mapping[str, str | None] = field(default_factory=dict)  # None unsets one


@dataclass(frozen=True)
class TextureRecipe:
    kernels: tuple[KernelRecipe, ...] = tuple(map(KernelRecipe, _BUILT_IN_NAMES))
    only: tuple[str, ...] = ()
    binary: Path | None = None
    helper: Path | None = None
    hip_root: Path | None = None
    zluda_root: Path | None = None
    output_directory: Path | None = None
    gpu_arch: str = "gfx1201"
    shader_mode: str = "cu"

    def chosen(self, defined: Collection[str]) -> dict[str, KernelRecipe]:
        """For each kernel to build, the first entry that names it."""
        covered: dict[str, KernelRecipe] = {}
        for kernel in self.kernels:
            for name in defined:
                if fnmatchcase(name, kernel.pattern):
                    covered.setdefault(name, kernel)
        for pattern in self.only:
            if not (matching := [name for name in defined if fnmatchcase(name, pattern)]):
                raise UsageError(
                    f"no kernel of {self.binary} matches {pattern!r}. It has: {listing(defined)}"
                )
            if covered.keys().isdisjoint(matching):
                raise UsageError(
                    f"the recipe does not cover {matching[0]}. Write a file like this, and pass "
                    "it as --recipe:\n"
                    f'  version = 1\n  kind = "texture"\n  [[kernel]]\n  name = "{matching[0]}"'
                )
        if not covered:
            raise UsageError(
                f"the recipe covers no kernel of {self.binary}. It has: {listing(defined)}"
            )
        wanted = self.only or ("*",)
        return {
            name: covered[name]
            for name in sorted(covered)
            if any(fnmatchcase(name, pattern) for pattern in wanted)
        }


def read_texture_recipe(path: Path) -> TextureRecipe:
    root = Table.read(path)
    root.check_version(_VERSION)
    root.choice("kind", {"texture": None})
    root.only("version", "kind", "only", "gpu_arch", "shader_mode", "kernel", *_PATHS)
    return TextureRecipe(
        kernels=tuple(map(_kernel, root.tables("kernel"))) or TextureRecipe.kernels,
        only=root.texts("only"),
        **{key: _path(root, key) for key in _PATHS},
        gpu_arch=root.choice("gpu_arch", {name: name for name in TARGETS}, TextureRecipe.gpu_arch),
        shader_mode=root.choice("shader_mode", {name: name for name in SHADER_MODES}, "cu"),
    )


def _path(table: Table, key: str) -> Path | None:
    return user_path(table.text(key), Path(table.source).parent) if key in table else None


def _kernel(table: Table) -> KernelRecipe:
    table.only(*_KERNEL_KEYS)
    calls = table.table("calls")
    switches = table.table("switches")
    for opcode in calls:
        if not re.fullmatch(IDENTIFIER, calls.text(opcode)):
            raise calls.error(opcode, "must be the name of a function")
    for key in switches:
        if not key.startswith("D4R_"):
            raise switches.error(
                key, f"is not a switch. Write its whole name, as in {PREFIX}WAVE64."
            )
    return KernelRecipe(
        pattern=table.text("name"),
        stores=table.flag("stores", "ptx" not in table),
        roundf=table.flag("roundf"),
        calls={opcode: calls.text(opcode) for opcode in calls},
        splices=tuple(map(_splice, table.tables("splice"))),
        declarations=table.text("declarations", ""),
        ptx=_path(table, "ptx"),
        ptx_helpers=_path(table, "ptx_helpers"),
        helper=_path(table, "helper"),
        helper_flags=table.texts("helper_flags"),
        switches={key: _switch_value(value) for key, value in switches.data.items()},
    )


def _switch_value(value: object) -> str | None:
    if isinstance(value, bool):
        return "1" if value else None
    return str(value)


def _splice(table: Table) -> Splice:
    table.only("lines", "after", "body", "expect", "ptx")
    if sum(key in table for key in ("lines", "after", "body")) != 1:
        raise table.error(
            "", "takes one of `lines = [FIRST, LAST]`, `after = LINE` and `body = true`"
        )
    first = last = 0
    if "lines" in table:
        first = table.array("lines").integer("[0]", least=1)
        last = table.array("lines").integer("[1]", least=first)
    elif "after" in table:
        first = table.integer("after", least=1) + 1
    if not table.text("expect").strip():
        raise table.error("expect", "is empty, so it would accept any version of the module")
    return Splice(table, first, last, expect=table.text("expect"), ptx=table.text("ptx"))
