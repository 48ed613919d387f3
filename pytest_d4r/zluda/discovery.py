"""Finding a ZLUDA build, and the environment that its worker needs."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from platformdirs import user_data_path

from pytest_d4r.devices.driver.device import DriverSetup
from pytest_d4r.errors import UsageError
from pytest_d4r.settings import Settings
from pytest_d4r.support.digests import digest, file_digest
from pytest_d4r.support.files import cache_root
from pytest_d4r.support.tables import listing
from pytest_d4r.zluda.layout import DRIVERS, load_order
from pytest_d4r.zluda.record import Install
from pytest_d4r.zluda.switches import NATIVE_DIR, Switches

_WINDOWS = sys.platform == "win32"
_LIBRARIES = tuple(name for name in DRIVERS if name.endswith(".dll") == _WINDOWS)
_SUBFOLDERS = ("", "target/release", "zluda", "lib")


@dataclass(frozen=True)
class Zluda:
    library: Path

    @cached_property
    def digest(self) -> str:
        return file_digest(self.library)

    def cache_home(self, switches: Switches, settings: Settings) -> Path:
        """The user's, or one for this library alone: ZLUDA's key misses uncommitted patches."""
        if settings.cache_home:
            return settings.cache_home
        return cache_root(settings.cache_dir) / "zluda" / digest(self.digest, switches.cache_key)

    def driver_setup(self, switches: Switches, rocm: Path | None, cache_home: Path) -> DriverSetup:
        if rocm and not rocm.is_dir():
            raise UsageError(f"--d4r-rocm: {rocm} is not a folder")
        libraries = rocm_libraries(rocm)
        folders = (str(self.library.parent), str(libraries))
        environment = with_library_folders(switches.environment(), folders)
        environment["XDG_CACHE_HOME"] = str(cache_home)
        environment["ZLUDA_CACHE_DIR"] = str(cache_database(cache_home).parent)
        order = load_order(self.library, libraries) if _WINDOWS else [self.library]
        return DriverSetup(
            "zluda",
            tuple(map(str, order)),
            environment,
            folders,
            digest=self.digest,
            reload_modules=bool(switches.get(NATIVE_DIR)),
        )


def with_library_folders(environment: dict[str, str], folders: Iterable[str]) -> dict[str, str]:
    variable = "PATH" if _WINDOWS else "LD_LIBRARY_PATH"
    return environment | {
        variable: os.pathsep.join(filter(None, (*folders, environment.get(variable))))
    }


def cache_database(cache_home: Path) -> Path:
    return cache_home / "zluda" / "ComputeCache" / "zluda2.db"


def installs_root() -> Path:
    return Path(os.environ.get("D4R_DATA_DIR") or user_data_path("pytest-d4r")) / "zluda"


def rocm_libraries(given: Path | None) -> Path:
    """`given` is the root of ROCm or the HIP SDK, or its folder of libraries."""
    default = os.environ.get("HIP_PATH" if _WINDOWS else "ROCM_PATH") or "/opt/rocm"
    root = given or Path(default)
    inner = root / ("bin" if _WINDOWS else "lib")
    return inner if inner.is_dir() or not given else root


def library_in(folder: Path) -> Path | None:
    candidates = (folder / subfolder / name for subfolder in _SUBFOLDERS for name in _LIBRARIES)
    return next(filter(Path.is_file, candidates), None)


def locate(place: str) -> Zluda:
    """`place` is a library, a folder that holds one, or the name of an install."""
    path = Path(place).expanduser()
    if not path.is_absolute() and (installs_root() / place).is_dir():
        path = installs_root() / place
    if installed := Install.read(path.parent if path.is_file() else path):
        installed.check_whole()
    if library := path if path.is_file() else library_in(path):
        return Zluda(library.absolute())
    if path.is_dir():
        raise UsageError(f"{path} holds no {' or '.join(_LIBRARIES)}. Has ZLUDA been built there?")
    raise UsageError(
        f"no ZLUDA at {place}, and no install of that name. Installed: {listing(_installed())}"
    )


def _installed() -> list[str]:
    return sorted(each.name for each in installs_root().glob("[!.]*") if each.is_dir())


def require(configured: str) -> tuple[Zluda, str]:
    """For a user who has asked for ZLUDA, though perhaps not for one build."""
    if found := find(configured):
        return found
    if named := os.environ.get("ZLUDA"):
        return locate(named), "named by ZLUDA"
    if len(names := _installed()) == 1:
        return locate(names[0]), "the only install"
    raise UsageError(
        f"name a ZLUDA with --d4r-zluda. Installed: {listing(names)}"
        if names
        else "no ZLUDA was found. Name one with --d4r-zluda, or run `d4r zluda install`."
    )


def find(configured: str) -> tuple[Zluda, str] | None:
    """A build, and why that one."""
    if configured:
        return locate(configured), "named by --d4r-zluda"
    if named := os.environ.get("D4R_ZLUDA_LIBCUDA"):
        return locate(named), "named by D4R_ZLUDA_LIBCUDA"
    if library := library_in(Path.home() / ".cache" / "d4r-zluda-rr"):
        return Zluda(library), "found in d4r's usual folder"
    return None
