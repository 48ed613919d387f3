"""An open device, with how it was chosen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_d4r.devices.driver.device import DriverDevice
from pytest_d4r.devices.protocol import Device, DeviceInfo, LoadedModule
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Launch, Module, Outputs
from pytest_d4r.run.choice import DeviceChoice
from pytest_d4r.support.digests import digest, file_digest
from pytest_d4r.zluda.discovery import Zluda
from pytest_d4r.zluda.overrides import check_taken, override_for
from pytest_d4r.zluda.switches import NATIVE_DIR, Switches


@dataclass(eq=False)
class Side:
    """It checks native overrides, and remembers the modules that would not compile."""

    backend: Device
    choice: DeviceChoice  # never `auto`
    reason: str  # why this device
    switches: Switches
    timeout: float
    driver: DriverDevice | None = None  # `backend` again, if that is a driver library
    zluda: Zluda | None = None
    variant: str = ""  # what tells its profile from that of others of its kind
    finds_races: bool = False
    failures: dict[str, str] = field(default_factory=dict)  # by module digest

    @property
    def name(self) -> str:
        return self.choice.name

    @property
    def info(self) -> DeviceInfo:
        return self.backend.info

    @cached_property
    def profile(self) -> str:
        parts = [self.info.kind, self.info.architecture, self.variant]
        if effective := self.switches.effective:
            parts.append(digest(*effective)[:8])
        return "-".join(filter(None, parts))

    def describe(self) -> list[str]:
        info = self.info
        details = ", ".join(filter(None, (info.name, info.architecture, info.driver)))
        lines = [f"device: {self.name} ({details}), {self.reason}; profile {self.profile}"]
        if info.library:
            lines.append(f"library: {info.library} (digest {info.digest[:16] or 'unknown'})")
        if info.hip:
            lines.append(f"HIP: {info.hip}")
        if self.zluda or self.switches.values:
            source = " (from the environment)" if self.switches.is_inherited else ""
            lines.append(f"switches: {self.switches}{source}")
        return lines

    def arguments(self) -> list[str]:
        """The options that open this very device again."""
        words = [f"--d4r-device={self.name}"]
        if self.zluda:
            # An install has its name on any machine, and its path on this one alone.
            is_install = self.choice.build and not Path(self.choice.build).is_absolute()
            words.append(f"--d4r-zluda={self.choice.build if is_install else self.zluda.library}")
        if self.zluda or self.switches.values:
            words.append(f"--d4r-switches={self.switches}")
        return words

    def runs_as(self, other: "Side", kernel: str) -> bool:
        """Whether both would run the very same code for a kernel, given the same module."""
        if self._identity != other._identity:
            return False
        overrides = self.override(kernel), other.override(kernel)
        return len({path and file_digest(path) for path in overrides}) == 1

    @cached_property
    def _identity(self) -> tuple[str, ...]:
        info = self.info
        switches = self.switches.with_value(NATIVE_DIR, "").fingerprint
        return info.kind, info.architecture, info.driver, info.digest, switches

    def override(self, kernel: str) -> Path | None:
        folder = self.switches.get(NATIVE_DIR)
        return override_for(Path(folder), kernel) if folder else None

    def load(self, module: Module, kernel: str) -> LoadedModule:
        if problem := self.failures.get(module.digest) or self.failures.get(module.digest + kernel):
            raise DeviceError(problem)
        try:
            loaded = self.backend.load(module, kernel)
        except DeviceError as error:
            self.failures[module.digest + kernel] = str(error)
            raise
        if path := self.override(kernel):
            check_taken(path, module, loaded.log)
            self._check_target(path)
        return loaded

    def run(self, launch: Launch, *, surface_fill: int = 0, timeout: float = 0) -> Outputs:
        self.load(launch.module, launch.kernel)
        limit = min(timeout or self.timeout, self.timeout)
        return self.backend.run(launch, surface_fill=surface_fill, timeout=limit)

    def run_next(self, following: Callable[[], Launch | None] | None) -> None:
        """A driver may start that launch as soon as the next one is done, and keep its outcome."""
        if self.driver:
            self.driver.following = following

    def close(self) -> None:
        self.backend.close()

    def _check_target(self, path: Path) -> None:
        from pytest_d4r.ptx.binaries.amdgpu import read_code_object

        target = read_code_object(path).target
        architecture = self.info.architecture
        if not architecture.startswith("gfx"):
            raise DeviceError(
                f"cannot tell this GPU's architecture, so {path}, which is for {target}, cannot "
                "be checked. Set D4R_GPU_ARCH."
            )
        if target != architecture:
            raise DeviceError(
                f"{path} is for {target} and this GPU is {architecture}, so the override cannot "
                f"run. Build it with --gpu-arch={architecture}."
            )
