"""Lets parallel workers take turns at ZLUDA's cache.

ZLUDA's look-up is a write, and it does not wait for a busy cache. Of two processes that load at the
same moment, one therefore misses its row and compiles the module again, which can take minutes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import Timeout

from pytest_d4r.errors import D4rError
from pytest_d4r.support.locks import exclusive
from pytest_d4r.zluda.database import Cache, text_key
from pytest_d4r.zluda.isolation import system_cache

_LONGEST_WAIT_SECONDS = 30  # the holder may be stopped in a debugger
_POLL_SECONDS = 0.002


class Turns:
    """For one device. A lone worker takes turns too, since another run may share its cache."""

    def __init__(self, private: Cache) -> None:
        self._private = private
        # A module with variables is loaded anew for each launch, and a look-up costs a third as
        # much as that load. A wrong entry here only makes others wait for one compile.
        self._cached: set[int] = set()  # Python's hash of each image that was seen to have a row

    @contextmanager
    def to_load(self, image: bytes) -> Iterator[None]:
        """Only the load of a cached image keeps its turn, so compiles still run side by side."""
        with ExitStack() as turn:
            # A load without a turn may cost time, but it gives the same code.
            with suppress(Timeout, D4rError):
                lock = exclusive(self._private.home / "load.lock")
                turn.enter_context(lock.acquire(_LONGEST_WAIT_SECONDS, _POLL_SECONDS))
                if not self._is_cached(image):
                    turn.close()
            yield

    def _is_cached(self, image: bytes) -> bool:
        if hash(image) not in self._cached:
            cache = self._private if self._private.has_folder else system_cache()
            if not cache.holds(text_key(image)):
                return False
            self._cached.add(hash(image))
        return True
