"""Fills ZLUDA's cache in parallel.

ZLUDA drops an insert when another process holds its cache. So each job compiles into a cache of
its own, and this process alone moves rows into the real one, after each module.
"""

import shutil
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pytest_d4r.devices.driver.device import DriverDevice, DroppedKernels
from pytest_d4r.errors import DeviceError, UsageError
from pytest_d4r.launch import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.settings import Settings
from pytest_d4r.support import progress
from pytest_d4r.support.digests import digest
from pytest_d4r.support.locks import exclusive
from pytest_d4r.support.threads import usable_cores
from pytest_d4r.zluda import database
from pytest_d4r.zluda.discovery import Zluda, cache_database
from pytest_d4r.zluda.switches import Switches

# A guess from d4r's reports: a few megabytes of PTX take a few gigabytes to compile.
_JOB_BYTES, _BYTES_PER_PTX_BYTE = 300 << 20, 1000


@dataclass(frozen=True)
class ModuleOutcome:
    origin: str
    hash: str  # as in ZLUDA's cache
    size: int
    state: str  # compiled, cached or failed
    seconds: float = 0
    problem: str = ""
    loads: bool = True  # false if the compiler refused it, aborted or hung


def precompile(
    modules: Iterable[Module],
    zluda: Zluda,
    switches: Switches,
    settings: Settings,
    *,
    recheck: bool = True,
) -> list[ModuleOutcome]:
    """Without `recheck`, a module that our private cache holds is not loaded again."""
    home = zluda.cache_home(switches, settings)
    target = cache_database(home)
    by_key = {database.module_key(module): module for module in modules}
    with exclusive(target.with_name(".d4r-precompile.lock")):
        # A user's own cache may hold another build's rows. Only ZLUDA can tell.
        held = {} if recheck or settings.cache_home else database.count_rows(target)
        work = _Work({key: module for key, module in by_key.items() if key not in held}, target)
        work.run(zluda, switches, settings)
        held = database.count_rows(target)
    outcomes = []
    for key, module in by_key.items():
        outcome = work.outcomes.get(
            key, ModuleOutcome(module.origin, key, len(module.image), "cached")
        )
        if key not in held and not outcome.problem:
            problem = (
                f"{module.origin} loaded, but {target} has no row for it. Does this ZLUDA keep a "
                "cache?"
            )
            outcome = replace(outcome, state="failed", problem=problem)
        outcomes.append(outcome)
    return outcomes


class _Work:
    def __init__(self, modules: dict[str, Module], target: Path) -> None:
        self.outcomes: dict[str, ModuleOutcome] = {}
        self._pending = sorted(
            modules.items(), key=lambda item: len(item[1].image)
        )  # taken from the end
        self._total, self._target = len(modules), target
        self._turn = threading.Condition()
        self._free_bytes = psutil.virtual_memory().available
        self._running = 0
        self._is_stopping = False

    def run(self, zluda: Zluda, switches: Switches, settings: Settings) -> None:
        scratch = self._target.with_name(
            f".d4r-jobs-{digest(zluda.digest, switches.cache_key)[:12]}"
        )
        for home in scratch.glob("*"):  # what an interrupted run had finished
            self._rescue(cache_database(home))
        shutil.rmtree(scratch, ignore_errors=True)
        if not self._pending:
            return
        homes = [scratch / str(n) for n in range(min(settings.jobs or usable_cores(), self._total))]
        setups = (zluda.driver_setup(switches, settings.rocm, home) for home in homes)
        devices = [
            DriverDevice(replace(s, compile_timeout=settings.compile_timeout)) for s in setups
        ]
        with ThreadPoolExecutor(len(homes)) as pool:
            try:
                list(pool.map(self._job, devices, map(cache_database, homes)))
            finally:
                with self._turn:
                    self._is_stopping = True
                    self._turn.notify_all()
                for device in devices:
                    device.interrupt()
        shutil.rmtree(scratch, ignore_errors=True)

    def _rescue(self, own: Path) -> None:
        if database.count_rows(own):
            database.copy_rows(own, self._target)

    def _job(self, device: DriverDevice, own: Path) -> None:
        own.parent.mkdir(parents=True, exist_ok=True)
        with closing(device):
            while taken := self._take():
                try:
                    self._report(self._compile(device, own, *taken))
                finally:
                    with self._turn:
                        self._free_bytes += _needs(taken[1])
                        self._running -= 1
                        self._turn.notify_all()

    def _take(self) -> tuple[str, Module] | None:
        """The largest module left, once there is memory for it."""
        with self._turn:
            while self._pending and not self._is_stopping:
                needed = _needs(self._pending[-1][1])
                if not self._running or needed <= min(
                    self._free_bytes, psutil.virtual_memory().available
                ):
                    self._free_bytes -= needed
                    self._running += 1
                    return self._pending.pop()
                self._turn.wait(1)
        return None

    def _compile(self, device: DriverDevice, own: Path, key: str, module: Module) -> ModuleOutcome:
        try:
            _ = device.worker  # ZLUDA makes its cache as it starts
        except DeviceError as error:
            raise UsageError(f"ZLUDA at {device.setup.libraries[0]} cannot open: {error}") from None
        with self._turn:
            if own.is_file():
                database.copy_rows(self._target, own, key)
        before, started = database.count_rows(own).get(key, 0), time.perf_counter()
        problem, loads = "", True
        try:
            device.load_all(module, entry_names(module.ptx))
        except DeviceError as error:
            problem, loads = str(error), isinstance(error, DroppedKernels)
        seconds = time.perf_counter() - started
        device.unload(module)
        state = (
            "failed"
            if problem
            else "cached"
            if database.count_rows(own).get(key) == before
            else "compiled"
        )
        with self._turn:
            self._rescue(own)
        database.delete_rows(own)
        return ModuleOutcome(module.origin, key, len(module.image), state, seconds, problem, loads)

    def _report(self, outcome: ModuleOutcome) -> None:
        with self._turn:
            self.outcomes[outcome.hash] = outcome
            if not self._is_stopping:
                count = f"[{len(self.outcomes)}/{self._total}]"
                progress.show(
                    f"{count} {outcome.state} in {outcome.seconds:.1f} s: {outcome.origin}"
                )


def _needs(module: Module) -> int:
    return _JOB_BYTES + _BYTES_PER_PTX_BYTE * len(module.image)
