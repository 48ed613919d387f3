"""The table of devices, and the choice among them that `auto` makes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pytest_d4r.devices.driver.api import LibraryMissing
from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup
from pytest_d4r.errors import DeviceError, InputError, UsageError
from pytest_d4r.run.choice import DeviceChoice
from pytest_d4r.run.device import Side
from pytest_d4r.zluda import discovery
from pytest_d4r.zluda.switches import Switches

_NVIDIA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_GPU_SECONDS = 60
_CPU_SECONDS = 600


@dataclass(frozen=True)
class DeviceOptions:
    timeout: float = 0  # 0 for the kind's own limit
    compile_timeout: float = 900
    rocm: Path | None = None
    cache_dir: Path | None = None
    wrapper: str = ""
    races: bool = False
    worker: int | None = None  # numbers a parallel worker, which takes its turn among the GPUs


@dataclass(frozen=True)
class DeviceKind:
    open: Callable[[DeviceChoice, Switches, DeviceOptions], Side]
    takes_switches: bool = False  # whether ZLUDA's switches mean anything to it


class _NoDriver(UsageError):
    def __init__(self, name: str, cause: DeviceError) -> None:
        super().__init__(f"the device {name} cannot open: {cause}")
        self.cause = cause


def open_device(
    choice: DeviceChoice, switches: Switches | None = None, options: DeviceOptions | None = None
) -> Side:
    """Raises a `UsageError` if it cannot be opened. No other device ever stands in."""
    switches = switches or Switches()
    options = options or DeviceOptions()
    if choice.kind == "auto":
        return _open_best(choice, switches, options)
    kind = KINDS[choice.kind]
    if switches.is_inherited and not kind.takes_switches:
        switches = Switches()
    return kind.open(choice, switches, options)


def takes_switches(choice: DeviceChoice) -> bool:
    return choice.kind == "auto" or KINDS[choice.kind].takes_switches


def _open_best(choice: DeviceChoice, switches: Switches, options: DeviceOptions) -> Side:
    if discovery.find(choice.build):
        return open_device(replace(choice, kind="zluda"), switches, options)
    try:
        device = open_device(replace(choice, kind="cuda"), switches, options)
        return replace(device, reason="no ZLUDA is set")
    except _NoDriver as error:
        if options.wrapper:  # the wrapper may be what failed
            raise
        absent = f"did not open ({str(error.cause).splitlines()[0]})"
        if isinstance(error.cause, LibraryMissing):
            absent = "is not installed"
    device = open_device(replace(choice, kind="cpu"), switches, options)
    return replace(device, reason=f"no ZLUDA is set and NVIDIA's driver {absent}")


def _driver(setup: DriverSetup, choice: DeviceChoice, options: DeviceOptions) -> DriverDevice:
    setup = replace(
        setup,
        ordinal=choice.ordinal,
        worker=options.worker,
        compile_timeout=options.compile_timeout,
        wrapper=options.wrapper,
    )
    driver = DriverDevice(setup)
    _ = driver.info  # starts its worker, so that a driver that cannot open says so now
    return driver


def _open_zluda(choice: DeviceChoice, switches: Switches, options: DeviceOptions) -> Side:
    zluda, reason = discovery.require(choice.build)
    if choice.build:
        reason = f"named by {choice.build_option}"
    try:
        cache_home = zluda.cache_home(switches, options.cache_dir)
        driver = _driver(zluda.driver_setup(switches, options.rocm, cache_home), choice, options)
    except (DeviceError, InputError) as error:
        raise UsageError(
            f"ZLUDA at {zluda.library} ({reason}) cannot open: {error}\n"
            "If a library is not found, it may be one that ZLUDA needs: name ROCm's folder with "
            "--d4r-rocm, or run `d4r doctor`."
        ) from None
    timeout = options.timeout or _GPU_SECONDS
    return Side(driver, choice, reason, switches, timeout, driver=driver, zluda=zluda)


def _open_cuda(choice: DeviceChoice, switches: Switches, options: DeviceOptions) -> Side:
    setup = DriverSetup("cuda", (_NVIDIA_LIBRARY,), switches.environment())
    try:
        driver = _driver(setup, choice, options)
    except DeviceError as error:
        raise _NoDriver(choice.name, error) from None
    if driver.info.name.endswith("[ZLUDA]"):
        driver.close()
        raise UsageError(
            f"{driver.info.library} is ZLUDA, not NVIDIA's driver. Name it with --d4r-zluda."
        )
    timeout = options.timeout or _GPU_SECONDS
    return Side(driver, choice, "as named", switches, timeout, driver=driver)


def _open_cpu(
    choice: DeviceChoice, switches: Switches, options: DeviceOptions, *, nearest: bool = False
) -> Side:
    from pytest_d4r.devices.cpu.device import CpuDevice

    backend = CpuDevice(nearest=nearest, races=options.races)
    timeout = options.timeout or _CPU_SECONDS
    variant = "nearest" if nearest else ""
    return Side(
        backend, choice, "as named", switches, timeout, variant=variant, finds_races=options.races
    )


KINDS = {
    "zluda": DeviceKind(_open_zluda, takes_switches=True),
    "cuda": DeviceKind(_open_cuda),
    "cpu": DeviceKind(_open_cpu),
    "cpu:nearest": DeviceKind(partial(_open_cpu, nearest=True)),
}
