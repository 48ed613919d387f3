"""The nvcc compiler."""

import os
import re
import shutil
import sysconfig
import tempfile
from functools import cached_property
from pathlib import Path

from pytest_d4r.build.compiler import Compiled, Source, check_version
from pytest_d4r.build.tools import Runner, identity, prerequisites
from pytest_d4r.errors import BuildError

_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH")


def find_nvcc() -> Path | None:
    roots = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"))
    wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
    folders = [
        *(os.path.join(root, "bin") for root in roots if root),
        os.environ.get("PATH", ""),
        "/usr/local/cuda/bin",
        str(wheel / "bin"),
    ]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found) if found else None


class Nvcc:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def identity(self) -> str:
        tools = self.path, self.path.resolve().parent.parent / "nvvm" / "bin" / "cicc"
        return repr([*map(identity, tools), *map(os.environ.get, _VARIABLES)])

    @cached_property
    def version(self) -> str:
        said = Runner(60).run("nvcc", [self.path, "--version"])
        if not (match := re.search(r"release (\d+)\.(\d+)", said)):
            raise BuildError(f"{self.path} does not say which release it is. Is it nvcc?")
        return check_version(str(self.path), (int(match[1]), int(match[2])))

    def to_ptx(self, source: Source, runner: Runner) -> Compiled:
        name = f"nvcc {self.version}"
        with tempfile.TemporaryDirectory(prefix="d4r-") as scratch:
            ptx, rule = Path(scratch, "module.ptx"), Path(scratch, "module.d")
            # nvcc splits an option's value at commas.
            options = [o.replace(",", r"\,") if o.startswith("-D") else o for o in source.options]
            command = [self.path, "-ptx", f"-arch={source.arch}", *options, "-MD", "-MF", rule]
            runner.run(f"compiling {source.path}", [*map(str, command), "-o", ptx, source.path])
            return Compiled(ptx.read_text("utf-8"), name, prerequisites(rule.read_bytes()))

    def to_cubin(self, ptx: str, source: Source, arch: str, runner: Runner) -> bytes:
        with tempfile.TemporaryDirectory(prefix="d4r-") as scratch:
            text, cubin = Path(scratch, "module.ptx"), Path(scratch, "module.cubin")
            text.write_text(ptx, "utf-8")
            options = ["-cubin", f"-arch={arch}", "-Xptxas=-v", *source.flags]
            runner.run(f"assembling {source.path}", [self.path, *options, "-o", cubin, text])
            return cubin.read_bytes()
