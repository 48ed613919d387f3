"""Looking up a module by the name of a kernel in it."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path

from pytest_d4r.errors import InputError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import Binary, Build, module_files, read_binary

BinaryReader = Callable[[], Binary]


class ModuleIndex:
    """Reads its files on the first lookup."""

    def __init__(self, place: str, readers: Iterable[BinaryReader]) -> None:
        self.place = place
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._readers = readers

    @classmethod
    def of_paths(cls, paths: Iterable[Path]) -> "ModuleIndex":
        paths = list(paths)
        readers = (partial(read_binary, file) for file in module_files(paths))
        return cls(", ".join(map(str, paths)), readers)

    @cached_property
    def builds(self) -> dict[str, list[Build]]:
        by_kernel: dict[str, list[Build]] = {}
        for read in self._readers:
            try:
                binary = read()
                self.notes += binary.notes
                for build in binary.builds:
                    for kernel in build.kernels:
                        by_kernel.setdefault(kernel, []).append(build)
            except InputError as error:
                self.problems.append(str(error))
        return by_kernel

    def find(self, kernel: str) -> Module | None:
        # Of a fatbin's builds, ZLUDA takes the last. Copies that differ in line ends count as one.
        last_builds = {build.family: build.module for build in self.builds.get(kernel, [])}
        modules = {module.ptx.replace("\r\n", "\n"): module for module in last_builds.values()}
        if len(modules) > 1:
            origins = "".join(f"\n  {module.origin}" for module in modules.values())
            raise InputError(
                f"{len(modules)} different modules define {kernel}:{origins}\n"
                "Name the right one with --d4r-modules=FILE."
            )
        return next(iter(modules.values()), None)


def find_module(kernel: str, indexes: Iterable[ModuleIndex]) -> Module:
    """From the first index that has it."""
    places = []
    notes = []
    for index in indexes:
        if module := index.find(kernel):
            return module
        if index.problems:
            # A later place might hold another version, and nobody would notice the swap.
            raise InputError(
                f"no readable module in {index.place} defines {kernel}:\n  "
                + "\n  ".join(index.problems[:5])
            )
        places.append(index.place)
        notes += index.notes
    raise InputError(
        f"no module defines {kernel}. Looked in: {'; '.join(filter(None, places))}.\n"
        + "".join(f"  {note}\n" for note in notes[:5])
        + "Pass --d4r-modules=DLL_OR_FOLDER. D4R_CUDA_CAPTURE_DIR records modules."
    )
