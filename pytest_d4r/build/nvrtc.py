"""The NVRTC compiler, from NVIDIA's wheels."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import metadata, util
from pathlib import Path
from typing import Any

from pytest_d4r.build.compiler import Compiled, Source, check_version
from pytest_d4r.build.tools import Runner, identity, tail
from pytest_d4r.errors import BuildError
from pytest_d4r.support.files import read_text

_NAMED = re.compile(r'^\s*#\s*(?:include|define\s+\w+)\s*["<]([^">\n]+)[">]', re.MULTILINE)
_COMPUTED = re.compile(r'^\s*#\s*include\s+[^\s"<]', re.MULTILINE)
_HEADER_SUFFIXES = {".h", ".hh", ".hpp", ".cuh", ".cu", ".inc", ".inl"}
_WHEELS = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl")
_FIRST_WITH_PCH = (12, 8)


def is_installed() -> bool:
    return bool(util.find_spec("cuda") and util.find_spec("cuda.bindings"))


class Nvrtc:
    def __init__(self, *, precompiled_headers: bool = True) -> None:
        self._use_pch = precompiled_headers

    @cached_property
    def identity(self) -> str:
        return repr([*map(_wheel_version, _WHEELS), *map(identity, _toolkit_includes())])

    @cached_property
    def _api(self) -> Any:
        try:
            from cuda.bindings import nvrtc

            nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError, OSError) as error:
            raise BuildError(f"NVRTC does not load ({error}). Install pytest-d4r[nvrtc].") from None
        return nvrtc

    @property
    def version(self) -> str:
        return check_version("NVRTC", tuple(self._api.nvrtcVersion()[1:]))

    def to_ptx(self, source: Source, runner: Runner) -> Compiled:
        name, headers = f"NVRTC {self.version}", tuple(_user_headers(source))
        options = [f"-arch={source.arch.replace('sm_', 'compute_')}"]
        # NVRTC does not notice an edit to a header that it has precompiled.
        has_pch = tuple(self._api.nvrtcVersion()[1:]) >= _FIRST_WITH_PCH
        if self._use_pch and has_pch and not any(map(Path.is_file, headers)):
            options += ["-pch", f"-pch-dir={_pch_folder().name}", "-pch-messages=false"]
        ptx = self._compile(source, options, "PTX", runner)
        return Compiled(ptx.rstrip(b"\0").decode(), name, headers)

    def to_cubin(self, ptx: str, source: Source, arch: str, runner: Runner) -> bytes:
        """NVRTC cannot assemble PTX, so this starts from the source again."""
        return self._compile(source, [f"-arch={arch}", "--ptxas-options=-v"], "CUBIN", runner)

    def _compile(self, source: Source, options: list[str], output: str, runner: Runner) -> bytes:
        api, started = self._api, time.perf_counter()
        words = [*options, *source.options, *(f"-I{folder}" for folder in _toolkit_includes())]
        text = read_text(source.path).encode()
        _, program = api.nvrtcCreateProgram(text, os.fsencode(source.path), 0, [], [])

        def fetch(what: str) -> bytes:
            data = bytes(getattr(api, f"nvrtcGet{what}Size")(program)[1])
            getattr(api, f"nvrtcGet{what}")(program, data)
            return data

        try:
            (status,) = api.nvrtcCompileProgram(program, len(words), [*map(os.fsencode, words)])
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            runner.show(["nvrtc", *words, str(source.path)], started, log)
            if status:
                raise BuildError(f"compiling {source.path} with NVRTC failed:\n{tail(log)}")
            return fetch(output)
        finally:
            api.nvrtcDestroyProgram(program)


@cache
def _pch_folder() -> "tempfile.TemporaryDirectory[str]":
    """A precompiled header is of use only to the process that made it."""
    return tempfile.TemporaryDirectory(prefix="d4r-pch-")


def _wheel_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


@cache
def _toolkit_includes() -> list[Path]:
    wheels = util.find_spec("nvidia")
    roots = [
        Path(folder, "cu13") for folder in (wheels and wheels.submodule_search_locations) or ()
    ]
    roots.append(
        Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    )
    for include in (root / "include" for root in roots):
        if (include / "cuda_fp16.h").is_file():
            return [include, *filter(Path.is_dir, [include / "cccl"])]
    return []


def _user_headers(source: Source) -> Iterator[Path]:
    """NVRTC does not list what it read. This finds every place where it may have looked."""
    folders = [*source.folders]
    pending, seen = [source.path], {source.path}
    for flag, following in zip(source.flags, (*source.flags[1:], ""), strict=False):
        if match := re.fullmatch(
            r"(-I|--include-path=?)(.*)|(?:-include|--pre-include)=?(.*)", flag
        ):
            if match[1]:
                folders.append(Path(match[2] or following).absolute())
            else:
                pending.append(Path(match[3] or following).absolute())
                yield pending[-1]
    while pending:
        file = pending.pop()
        text = read_text(file)
        found = [
            folder / name for name in _NAMED.findall(text) for folder in (file.parent, *folders)
        ]
        if _COMPUTED.search(text):
            found += [f for top in folders for f in top.rglob("*") if f.suffix in _HEADER_SUFFIXES]
        for header in (Path(os.path.normpath(each)) for each in found):
            if header not in seen:
                seen.add(header)
                pending += filter(Path.is_file, [header])
                yield header
