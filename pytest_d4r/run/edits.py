"""A file whose kernels take the place of the launches' own, on one side of a run."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import BuildError
from pytest_d4r.model import Launch, Module
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.ptx.names import find_kernel, instances_among, kernels_named
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.run.options import Options
from pytest_d4r.support.cxx import cxx_name
from pytest_d4r.support.sources import CXX_SUFFIXES
from pytest_d4r.support.text import read_text

if TYPE_CHECKING:
    from pytest_d4r.build.compilers import Source
    from pytest_d4r.build.passes import Pass

ModuleFor = Callable[[DeviceInfo], Module]
ANY_DEVICE = DeviceInfo("cpu", "any")


class Edit:
    """PTX, or C++ that is compiled as the source that it replaces would be."""

    def __init__(
        self, path: Path, settings: Options, *, moved: tuple[Path, Path] | None = None
    ) -> None:
        """With `moved`, headers inside its first folder are taken from its second."""
        self._moved = moved
        self.path = path
        self._settings = settings
        self._ptx = None if path.suffix in CXX_SUFFIXES else read_ptx(path)
        self._text = "" if self._ptx else read_text(path)
        self._built = lru_cache(maxsize=32)(self._build)

    @cached_property
    def kernels(self) -> list[str]:
        """For messages. Templates that nothing instantiates are not among them."""
        module = self._ptx or self._built(self._source(None), (), ANY_DEVICE)
        return [cxx_name(each).name for each in entry_names(module.ptx)]

    def module_for(
        self, kernel: str, like: "Source | None" = None, passes: "Sequence[Pass]" = ()
    ) -> ModuleFor | None:
        """None if the file does not define that kernel."""
        if ptx := self._ptx:
            return (lambda _: ptx) if kernels_named(ptx, kernel) else None
        source = replace(self._source(like), instances=instances_among([kernel]))
        build = partial(self._built, source, tuple(passes))
        try:
            module = build(ANY_DEVICE)
        except BuildError:
            name = cxx_name(kernel).template.rpartition("::")[2]
            if not source.instances or re.search(rf"\b{re.escape(name)}\b", self._text):
                raise
            # It is another file's template, unless this one does not compile at all.
            self._built(replace(source, instances=()), tuple(passes), ANY_DEVICE)
            return None
        return build if kernels_named(module, kernel) else None

    def _source(self, like: "Source | None") -> "Source":
        from pytest_d4r.build.compilers import Source

        if not like:
            return Source(self.path, arch="")
        includes = tuple(map(self._header_folder, like.folders))
        return replace(like, path=self.path, text=None, includes=includes)

    def _header_folder(self, folder: Path) -> Path:
        if not self._moved:
            return folder
        old, new = (each.resolve() for each in self._moved)
        real = folder.resolve()
        return new / real.relative_to(old) if real.is_relative_to(old) else folder

    def _build(self, source: "Source", passes: "tuple[Pass, ...]", device: DeviceInfo) -> Module:
        from pytest_d4r.build.jit import Jit

        return Jit(self._settings).build(source, passes, device).module


def with_module(launch: Launch, module: Module, kernel: str) -> Launch:
    """`kernel` is the name that the user gave, since two modules may mangle it differently."""
    if module is launch.module:
        return launch
    has_same_name = kernels_named(module, launch.kernel) == (launch.kernel,)
    # A kernel that is missing is left for the device to report.
    if has_same_name or not kernels_named(module, kernel):
        return replace(launch, module=module)
    return replace(launch, module=module, kernel=find_kernel(module, kernel))
