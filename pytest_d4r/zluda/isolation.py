"""Keeps one build of ZLUDA from running code that another build compiled.

ZLUDA keys its cache by git commit, so an uncommitted patch would get the old code. We give each
build a cache of its own. On Windows only d4r's build takes that: upstream and the fork ask the
system for the user's folder. A build that took ours has made its folder there by the time that
it is open. For any other, each module ends in a comment that names the build. ZLUDA keys on the
whole text, so no other build has a row for it, and no line number moves.
"""

from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import entry_names
from pytest_d4r.zluda.database import Cache


def system_cache() -> Cache:
    """Where ZLUDA keeps its cache when nobody moves it."""
    return Cache(user_cache_path())


@dataclass(frozen=True)
class Watched:
    """A file as it was when its digest was taken."""

    path: Path
    state: tuple[int, int] | None

    @classmethod
    def of(cls, path: Path) -> "Watched":
        try:
            status = path.stat()
        except OSError:
            return cls(path, None)
        return cls(path, (status.st_size, status.st_mtime_ns))

    @property
    def has_changed(self) -> bool:
        return Watched.of(self.path) != self


@dataclass(frozen=True)
class Isolation:
    cache: Cache  # the one that ZLUDA was told to use
    build: str
    watched: tuple[Watched, ...]
    overridden: frozenset[str]  # the kernels that have a native object

    def image_of(self, module: Module) -> bytes:
        """The text to hand to ZLUDA, which must be open."""
        for file in self.watched:
            if file.has_changed:  # its code would be filed under the old digest
                raise DeviceError(f"{file.path} changed during this run. Run again.")
        if self.cache.has_folder:
            return module.image
        if self.overridden and self.overridden.intersection(entry_names(module.ptx)):
            # d4r's Windows build takes an override only for the very text that it was made from.
            raise DeviceError(
                "this ZLUDA does not let us move its cache, so a module with a native override "
                "could get another build's code. Use d4r's build with its patch that reads "
                "ZLUDA_CACHE_DIR."
            )
        return module.image + f"\n// pytest-d4r build {self.build}\n".encode()
