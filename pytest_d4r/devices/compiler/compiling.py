"""One run of an offline compiler, through the cache."""

import os
import re
import signal
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgpack

from pytest_d4r.devices.compiler.assembly import read_kernels, target_of
from pytest_d4r.devices.compiler.compilers import OUTPUT, SOURCE, OfflineCompiler
from pytest_d4r.devices.compiler.refusals import is_parse_error
from pytest_d4r.errors import UsageError
from pytest_d4r.judge.code import KernelCode
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.support.cache import BuildCache, Depends, Product
from pytest_d4r.support.processes import Streams, run_tool
from pytest_d4r.zluda.discovery import with_library_folders
from pytest_d4r.zluda.switches import Switches

_FORMAT = "offline compile 2"  # part of the key, so it changes with what an entry holds
_RUST_PANIC = 101
_CANNOT_START = (126, 127, 0xC0000135)  # the loader's statuses, on Linux and on Windows
_STOPPED_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU", "SIGXFSZ", "SIGBUS")
_MACHINE_TROUBLE = re.compile(
    r"out of memory|memory allocation of|bad_alloc|os error \d|temporary file", re.IGNORECASE
)


@dataclass(frozen=True)
class Compilation:
    problem: str = ""  # what the compiler did in place of its job, as in "was stopped"
    log: str = ""  # its stderr
    kernels: dict[str, KernelCode] = field(default_factory=dict)
    seconds: float = 0
    is_repeatable: bool = True  # false if the machine, and not the module, may be the cause
    further_problem: str = ""  # what stopped it once it skipped what it cannot parse

    @property
    def first_words(self) -> str:
        return self.log.partition("\n")[0].removeprefix("Error: ")


@dataclass(frozen=True, eq=False)
class CachedCompiler:
    """A compiler with its switches."""

    compiler: OfflineCompiler
    switches: Switches
    timeout: float
    cache_dir: Path | None

    def compile(self, module: Module, target: str) -> Compilation:
        def make() -> Product:
            made = self._compile(module, target)
            self.compiler.check_unchanged()
            is_kept = made.is_repeatable and not self.compiler.is_script
            return Product({"result": _packed(made)}, Depends(is_complete=is_kept))

        key = _FORMAT, self._key, target, module.image
        return _unpacked(self._cache.get(key, make)["result"])

    @cached_property
    def _cache(self) -> BuildCache:
        return BuildCache(self.cache_dir)

    @cached_property
    def _key(self) -> str:
        return f"{self.compiler.name} {self.compiler.digest} {self.switches.cache_key}"

    @cached_property
    def _environment(self) -> dict[str, str]:
        """No variable of d4r's but the switches, since only those are in the key."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("D4R_")}
        kept = with_library_folders(kept, [str(self.compiler.path.parent)])
        return kept | dict(self.switches.values)

    def _compile(self, module: Module, target: str) -> Compilation:
        strict = self._run(module, target, [])
        flag = self.compiler.dialect.lenient_flag
        if not (flag and is_parse_error(strict.log) and len(entry_names(module.ptx)) > 1):
            return strict
        # A release library keeps the module's other kernels, so those are worth watching too.
        lenient = self._run(module, target, [flag])
        errors = [line for line in lenient.log.splitlines() if not is_parse_error(line)]
        return replace(
            lenient,
            problem=strict.problem,
            log=strict.log,
            seconds=strict.seconds + lenient.seconds,
            further_problem=": ".join([lenient.problem, *errors[-1:]]) if lenient.problem else "",
        )

    def _run(self, module: Module, target: str, flags: list[str]) -> Compilation:
        command = [str(self.compiler.path), *flags, *self.compiler.dialect.arguments(target)]
        with tempfile.TemporaryDirectory(prefix="d4r-") as name:
            scratch = Path(name)
            (scratch / SOURCE).write_bytes(module.image)
            tool = run_tool(
                command,
                folder=scratch,
                environment=self._environment,
                timeout=self.timeout,
                streams=Streams.APART,  # zoc's stdout is a list of its passes
            )
            status = tool.status
            ran = Compilation(log=tool.errors.replace("\r\n", "\n").strip(), seconds=tool.seconds)
            if status is None:
                problem = f"did not end within {self.timeout:g} s (--d4r-compile-timeout)"
                return replace(ran, problem=problem, is_repeatable=False)
            if status:
                return self._failed(ran, status)
            return self._with_kernels(ran, scratch / OUTPUT, target)

    def _failed(self, ran: Compilation, status: int) -> Compilation:
        if status in _CANNOT_START:
            raise UsageError(
                f"{self.compiler.path} cannot start: {ran.log or 'a library is missing'}"
            )
        is_repeatable = not _MACHINE_TROUBLE.search(ran.log)
        if status < 0:
            name = signal.Signals(-status).name
            is_repeatable &= name not in _STOPPED_FROM_OUTSIDE
            return replace(ran, problem=f"aborted with {name}", is_repeatable=is_repeatable)
        if status == 1 or is_parse_error(ran.log):
            problem = "refused it"
        else:
            problem = "panicked" if status == _RUST_PANIC else f"aborted with status {status:#x}"
        return replace(ran, problem=problem, is_repeatable=is_repeatable)

    def _with_kernels(self, ran: Compilation, output: Path, target: str) -> Compilation:
        dialect = self.compiler.dialect
        for name in (dialect.assembly, dialect.code_object):
            if not (output / name).is_file() or not (output / name).stat().st_size:
                return replace(ran, problem=f"ended well and wrote no {name}")
        assembly = (output / dialect.assembly).read_text("utf-8", "replace")
        if (made_for := target_of(assembly)) != target:
            return replace(ran, problem=f"made code for {made_for or 'no GPU'}, not for {target}")
        return replace(ran, kernels=read_kernels(assembly))


def _packed(made: Compilation) -> bytes:
    kernels = {name: (code.assembly, code.figures) for name, code in made.kernels.items()}
    packed: bytes = msgpack.packb(vars(made) | {"kernels": kernels})
    return packed


def _unpacked(data: bytes) -> Compilation:
    plain = msgpack.unpackb(data)
    kernels = {name: KernelCode(*fields) for name, fields in plain.pop("kernels").items()}
    return Compilation(kernels=kernels, **plain)
