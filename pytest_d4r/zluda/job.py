"""One worker of a precompile. It loads a module, and sees what ZLUDA did from the cache's rows."""

import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace

from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup, DroppedKernels
from pytest_d4r.errors import DeviceError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.zluda.database import Cache, Row, module_key, text_key
from pytest_d4r.zluda.fatbins import Builds, pack
from pytest_d4r.zluda.isolation import system_cache
from pytest_d4r.zluda.overrides import was_taken


@dataclass(frozen=True)
class Load:
    """What came of loading one fatbin."""

    module: Module  # the build that ZLUDA took; the last one if that cannot be told
    seconds: float = 0
    rows: tuple[Row, ...] = ()  # under the key of the module's own text
    is_new: bool = False  # whether ZLUDA added a row
    is_native: bool = False  # whether native objects serve every kernel
    error: DeviceError | None = None

    @property
    def loads(self) -> bool:
        return self.error is None or isinstance(self.error, DroppedKernels)

    @property
    def is_lost(self) -> bool:
        """Whether it loaded well and left no row, although it needs one."""
        return not (self.rows or self.error or self.is_native)


class CompileJob:
    def __init__(self, setup: DriverSetup, own: Cache) -> None:
        """`own` is a new cache, which `setup` tells ZLUDA to use."""
        assert setup.image_of
        self.own = own
        self._text_of = setup.image_of
        own_setup = replace(
            setup,
            image_of=lambda module: module.cubin or b"",  # `_load` puts what ZLUDA is to get there
            turn_to_load=nullcontext,  # the precompile makes up for a lost row itself
        )
        self.device = DriverDevice(own_setup)

    def open(self) -> bool:
        """Whether ZLUDA uses this job's cache. If not, it uses the system's."""
        try:
            _ = self.device.worker
        except DeviceError as error:
            library = self.device.setup.libraries[0]
            raise UsageError(f"ZLUDA at {library} cannot open: {error}") from None
        return self.own.has_folder

    def load(self, builds: Builds, lend: Callable[[Collection[str]], None]) -> Load:
        """`lend` copies the known rows of some texts into `own`, so that ZLUDA can take one."""
        is_private = self.open()
        try:
            texts = [self._text_of(module) for module in builds]
        except DeviceError as error:
            return Load(builds[-1], error=error)
        if is_private:
            lend([text_key(text) for text in texts])
        return self._load(builds, texts, self.own if is_private else system_cache())

    def _load(self, builds: Builds, texts: list[bytes], cache: Cache) -> Load:
        by_key = {text_key(text): module for text, module in zip(texts, builds, strict=True)}
        loaded = replace(builds[-1], cubin=pack(texts) if len(texts) > 1 else texts[0])
        key = text_key(texts[-1])  # until we know which build ZLUDA takes
        before = cache.rows(by_key)
        started = time.perf_counter()
        error = None
        is_native = False
        try:
            if len(builds) > 1:  # which kernels to ask for depends on the build that it takes
                self.device.load_all(loaded, [])
                key = _taken_key(list(by_key), before, cache.rows(by_key))
            kernels = entry_names(by_key[key].ptx)
            log = self.device.load_all(replace(loaded, origin=by_key[key].origin), kernels).log
            is_native = bool(kernels) and all(was_taken(kernel, log) for kernel in kernels)
        except DeviceError as caught:
            error = caught
        seconds = time.perf_counter() - started
        self.device.unload(loaded)
        after = cache.rows(by_key)
        # A comment changes no code, so the row of a marked text serves the plain one too.
        plain = {"hash": module_key(by_key[key])}
        rows = [Row(row.file, {**row.values, **plain}) for row in after if row.key == key]
        return Load(
            module=by_key[key],
            seconds=seconds,
            rows=tuple(rows),
            is_new=len(after) > len(before),
            is_native=is_native,
            error=error,
        )


def _taken_key(keys: list[str], before: list[Row], after: list[Row]) -> str:
    """ZLUDA adds a row for the text that it compiles, and notes the time in one that it uses."""
    touched = [row for row in after if row not in before]
    return max((row.key for row in touched or after), key=keys.index, default=keys[-1])
