"""From a source file to a module, through the cache."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_d4r import __version__
from pytest_d4r.binaries.modules import read_ptx
from pytest_d4r.build import nvrtc
from pytest_d4r.build.cache import BuildCache, Product
from pytest_d4r.build.compiler import Compiled, Compiler, Source
from pytest_d4r.build.nvcc import Nvcc, find_nvcc
from pytest_d4r.build.passes import Pass, hold_version, newest_ptx
from pytest_d4r.build.tools import Runner
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.launch import Module
from pytest_d4r.settings import Settings
from pytest_d4r.support.files import read_bytes

_DEFAULT_SM = 89  # the denoisers' target, and the newest that ZLUDA knows


@dataclass(frozen=True)
class Built:
    module: Module
    compiler: str


def choose_compiler(name: str) -> Compiler:
    name = name or os.environ.get("D4R_COMPILER", "")
    if name not in ("", "nvcc", "nvrtc"):
        if not os.path.isfile(name):
            raise UsageError(f"the compiler {name!r} is not nvcc, nvrtc or the path of an nvcc")
        return Nvcc(Path(name))
    if name != "nvrtc" and (path := find_nvcc()):
        return Nvcc(path)
    if name != "nvcc" and nvrtc.is_installed():
        return nvrtc.Nvrtc()
    raise BuildError(
        f"{name or 'a CUDA compiler'} was not found. `pip install pytest-d4r[nvrtc]` gives NVRTC, "
        "and --d4r-compiler=PATH names an nvcc."
    )


class Jit:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = BuildCache(settings.cache_dir)
        self._runner = Runner(settings.compile_timeout, settings.show_commands)
        if not re.fullmatch(r"(sm_\d{2,3}[af]?)?", settings.arch):
            raise UsageError(f"--d4r-arch takes a target such as sm_89, not {settings.arch!r}")
        if not re.fullmatch(r"(\d{1,2}\.\d)?", settings.ptx_version):
            raise UsageError(f"--d4r-ptx-version takes X.Y, not {settings.ptx_version!r}")

    @cached_property
    def compiler(self) -> Compiler:
        return choose_compiler(self._settings.compiler)

    def build(
        self, source: Source, passes: Sequence[Pass], device: DeviceInfo, *, cubin: bool = False
    ) -> Built:
        """An empty `source.arch` means the default, held to what the device runs."""
        native = device.architecture if device.kind == "cuda" else ""
        default = f"sm_{min(int(native[3:] or _DEFAULT_SM), _DEFAULT_SM)}"
        source = replace(source, arch=self._settings.arch or source.arch or default)
        is_ptx, cubin_arch = source.path.suffix == ".ptx", native if cubin else ""
        newest = self._newest_ptx(device)
        if is_ptx and not (passes or cubin_arch or self._settings.ptx_version):
            return Built(read_ptx(source.path), "")
        if cubin_arch and (passes or is_ptx) and isinstance(self.compiler, nvrtc.Nvrtc):
            raise BuildError(f"{source.path}: NVRTC cannot make a cubin of PTX. Use nvcc.")

        def make() -> Product:
            if is_ptx:
                compiled = Compiled(read_ptx(source.path).ptx, "")
            else:
                compiled = self.compiler.to_ptx(source, self._runner)
            ptx = compiled.ptx
            for each in passes:
                ptx = each.rewrite(ptx)
            files = {"compiler": compiled.compiler.encode()}
            if cubin_arch or (self._settings.show_commands and not is_ptx):  # for the registers
                image = self.compiler.to_cubin(ptx, source, cubin_arch or source.arch, self._runner)
                files |= {"cubin": image} if cubin_arch else {}
            files["ptx"] = Module(hold_version(ptx, newest) if newest else ptx, "").image
            return Product(files, set(_with_shadows(compiled.headers, source)))

        compiler = "" if is_ptx and not cubin_arch else self.compiler.identity
        facts = __version__, source, [each.key for each in passes], newest, cubin_arch, compiler
        files = self._cache.get((repr(facts), read_bytes(source.path)), make)
        origin = str(source.path) + ("" if is_ptx else " (its PTX)")
        module = Module(files["ptx"].decode("utf-8", "surrogateescape"), origin, files.get("cubin"))
        return Built(module, files["compiler"].decode())

    def _newest_ptx(self, device: DeviceInfo) -> tuple[int, int] | None:
        if match := re.fullmatch(r"(\d+)\.(\d)", self._settings.ptx_version):
            return int(match[1]), int(match[2])
        match = re.fullmatch(r"CUDA (\d+)\.(\d+)", device.driver)
        return newest_ptx((int(match[1]), int(match[2]))) if match else None


def _with_shadows(headers: Sequence[Path], source: Source) -> Iterator[Path]:
    """A new file earlier on the search path would take a header's place."""
    for header in headers:
        yield header
        inside = [header.relative_to(top) for top in source.folders if header.is_relative_to(top)]
        yield from (top / name for name in inside or [Path(header.name)] for top in source.folders)
