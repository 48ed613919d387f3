"""From a source file to a module, through the cache."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_d4r import __version__
from pytest_d4r.build.compilers import Compiler, Nvcc, Nvrtc, Source, find_nvcc, has_nvrtc
from pytest_d4r.build.headers import paths_in
from pytest_d4r.build.passes import Pass, hold_version, newest_ptx
from pytest_d4r.build.tools import JitOptions, Runner, identity
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.binaries.modules import read_ptx
from pytest_d4r.support.cache import BuildCache, Product
from pytest_d4r.support.extras import install_command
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
    if name != "nvcc" and has_nvrtc():
        return Nvrtc()
    raise BuildError(
        f"{name or 'a CUDA compiler'} was not found. Name an nvcc with --d4r-compiler=PATH, or "
        f"install NVRTC: {install_command('nvrtc')}"
    )


class Jit:
    """Compiling, each built-in pass and assembling are cached apart, each by its own input."""

    def __init__(self, options: JitOptions) -> None:
        self._options = options
        self._cache = BuildCache(options.cache_dir)
        self._runner = Runner(options.compile_timeout, options.show_commands)
        if not re.fullmatch(r"(sm_\d{2,3}[af]?)?", options.arch):
            raise UsageError(f"--d4r-arch takes a target such as sm_89, not {options.arch!r}")
        if not re.fullmatch(r"(\d{1,2}\.\d)?", options.ptx_version):
            raise UsageError(f"--d4r-ptx-version takes X.Y, not {options.ptx_version!r}")

    @cached_property
    def compiler(self) -> Compiler:
        return choose_compiler(self._options.compiler)

    def build(
        self, source: Source, passes: Sequence[Pass], device: DeviceInfo, *, cubin: bool = False
    ) -> Built:
        """An empty `source.arch` means the default, held to what the device runs."""
        native = device.architecture if device.kind == "cuda" else ""
        source = replace(source, arch=self._options.arch or source.arch or _default_arch(native))
        is_ptx = source.is_ptx
        cubin_arch = native if cubin else ""
        if is_ptx and not (passes or cubin_arch or self._options.ptx_version):
            return _as_written(source)
        if cubin_arch and (passes or is_ptx) and isinstance(self.compiler, Nvrtc):
            raise BuildError(f"{source.path}: NVRTC cannot make a cubin of PTX. Use nvcc.")

        built = _as_written(source) if is_ptx else self._compile(source)
        ptx = built.module.ptx
        for each in passes:
            ptx = self._rewrite(each, ptx)
        image = None
        if cubin_arch:
            image = self._assemble(ptx, source, cubin_arch)
        elif self._options.show_commands and not is_ptx:
            self._assemble(ptx, source, source.arch)  # which shows the registers
        if newest := self._newest_ptx(device):
            ptx = hold_version(ptx, newest)
        return replace(built, module=Module(ptx, built.module.origin, image))

    def _key(self, source: Source) -> str:
        # A flag such as -ccbin can name a program that PATH resolves.
        programs = filter(None, map(shutil.which, paths_in(source.flags)))
        identities = (identity(Path(each)) for each in programs)
        return repr([__version__, source, self.compiler.identity, *identities])

    def _compile(self, source: Source) -> Built:
        def make() -> Product:
            compiled = self.compiler.to_ptx(source, self._runner)
            files = {"ptx": _encode(compiled.ptx), "compiler": compiled.compiler.encode()}
            return Product(files, compiled.depends)

        # The text is in the key too, so that going back to an earlier one is a hit.
        text = read_bytes(source.path) if source.text is None else _encode(source.text)
        key = ("compile", self._key(source), text)
        files = self._cache.get(key, make)
        module = Module(_decode(files["ptx"]), f"{source.path} (its PTX)")
        return Built(module, files["compiler"].decode())

    def _rewrite(self, ptx_pass: Pass, ptx: str) -> str:
        def make() -> Product:
            return Product({"ptx": _encode(ptx_pass.rewrite(ptx))})

        if not ptx_pass.key:
            return ptx_pass.rewrite(ptx)
        key = ("pass", __version__, ptx_pass.key, _encode(ptx))
        return _decode(self._cache.get(key, make)["ptx"])

    def _assemble(self, ptx: str, source: Source, arch: str) -> bytes:
        def make() -> Product:
            cubin, depends = self.compiler.to_cubin(ptx, source, arch, self._runner)
            return Product({"cubin": cubin}, depends)

        key = ("assemble", self._key(source), arch, _encode(ptx))
        return self._cache.get(key, make)["cubin"]

    def _newest_ptx(self, device: DeviceInfo) -> tuple[int, int] | None:
        if match := re.fullmatch(r"(\d+)\.(\d)", self._options.ptx_version):
            return int(match[1]), int(match[2])
        match = re.fullmatch(r"CUDA (\d+)\.(\d+)", device.driver)
        return newest_ptx((int(match[1]), int(match[2]))) if match else None


def _default_arch(native: str) -> str:
    """`native` is an NVIDIA GPU's own target, such as sm_90a, and empty for other devices."""
    number = native.removeprefix("sm_").rstrip("af")
    if not number:
        return f"sm_{_DEFAULT_SM}"
    return f"sm_{min(int(number), _DEFAULT_SM)}"


def _as_written(source: Source) -> Built:
    if source.text is None:
        return Built(read_ptx(source.path), "")
    return Built(Module(source.text, str(source.path)), "")


def _encode(ptx: str) -> bytes:
    return ptx.encode("utf-8", "surrogateescape")


def _decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
