"""Chooses launches, and writes each to the pack as soon as it is whole."""

import threading
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pytest_d4r import __version__
from pytest_d4r.errors import D4rError, InputError
from pytest_d4r.intercept.driver import LaunchSite
from pytest_d4r.intercept.kernel_facts import short_name
from pytest_d4r.model import Launch
from pytest_d4r.model.consistency import inconsistencies
from pytest_d4r.sources.capture.d4r_layout import check_shape
from pytest_d4r.sources.capture.folder import RECORDER
from pytest_d4r.sources.capture.own_layout import LaunchWriter, folder_of
from pytest_d4r.sources.capture.recording import bare_launch, shareable
from pytest_d4r.sources.pack.writer import PackWriter
from pytest_d4r.support.cxx import demangle
from pytest_d4r.support.sharing import without_paths

MEGABYTE = 10**6
NOT_REPLAYED = "`d4r capture` was stopped before it had replayed this launch. Capture it again"


@dataclass(frozen=True)
class Wanted:
    kernels: tuple[str, ...] = ()
    skip: int = 0
    limit: int | None = None
    most_bytes: int = 2000 * MEGABYTE

    def matches(self, kernel: str) -> bool:
        """A pattern must fit a whole name. Any other text may be a part of one."""
        names = kernel, demangle(kernel), short_name(kernel)
        return not self.kernels or any(_fits(name, text) for name in names for text in self.kernels)


def _fits(name: str, text: str) -> bool:
    is_pattern = "*" in text or "?" in text
    return fnmatchcase(name, text) if is_pattern else text in name


@dataclass
class Kept:
    """A launch in the pack. Its data is not held here."""

    sequence: int
    kernel: str
    folder: str
    origin: LaunchSite
    seconds: float  # that it took in the program
    mark: str  # why it proves nothing; empty once it has been seen to reproduce


class Recorder:
    """Shared by the threads that follow the program's processes."""

    def __init__(self, pack: PackWriter, wanted: Wanted, program: str) -> None:
        self._pack = pack
        self._writer = LaunchWriter(pack.write)
        self._wanted = wanted
        self._lock = threading.Lock()
        self._provenance = {"recorded_by": f"{RECORDER}{__version__}", "source": program}
        self._matched = 0
        self.seen = 0
        self.passed_over: dict[str, None] = {}  # the kernels that did not match, in order
        self.kept: list[Kept] = []
        self.stopped = ""  # why no more launches are taken, if the user did not ask for that

    @property
    def is_taking(self) -> bool:
        limit = self._wanted.limit
        return not self.stopped and (limit is None or self._matched < self._wanted.skip + limit)

    @property
    def room(self) -> int:
        return self._wanted.most_bytes - self._pack.size

    def choose(self, kernel: str) -> int | None:
        """The launch's number among all of the program's, if it is to be kept."""
        with self._lock:
            self.seen += 1
            if not self.is_taking:
                return None
            if not self._wanted.matches(kernel):
                self.passed_over[kernel] = None
                return None
            self._matched += 1
            return self.seen if self._matched > self._wanted.skip else None

    def leave_out(self, launch: Launch, origin: LaunchSite, needed: int) -> None:
        """For a launch that does not fit. If it would have fitted earlier, the capture is full."""
        limit = f"the limit of {self._wanted.most_bytes / MEGABYTE:,g} MB"
        if needed > self._wanted.most_bytes:
            reason = f"its memory before and after, {needed / MEGABYTE:,.1f} MB or more, is past"
        else:
            reason = "the capture ends here, since this launch could have taken it past"
            self.stopped = f"it reached {limit}. Raise --max-mb, or use --kernel and --skip"
        self.keep(replace(launch, unproven=f"{reason} {limit}. Raise --max-mb"), origin)

    def keep(self, launch: Launch, origin: LaunchSite, seconds: float = 0) -> None:
        launch = shareable(_as_written(launch))
        with self._lock:
            try:
                if not self.kept:
                    self._describe(_provenance_of(origin))
                self._writer.add(launch, _label(launch.kernel))
                self._pack.commit()
            except D4rError as error:  # as when the disk is full. The program goes on.
                self._pack.discard()
                self.stopped = str(error)
                return
            self.kept.append(
                Kept(
                    sequence=launch.sequence,
                    kernel=launch.kernel,
                    folder=folder_of(launch),
                    origin=origin,
                    seconds=seconds,
                    mark=launch.unproven,
                )
            )
            if self.room <= 0 and not self.stopped:
                self.stopped = "it reached its size limit. Raise --max-mb"

    def settle(self, kept: Kept, launch: Launch, mark: str) -> None:
        """Replaces `NOT_REPLAYED` with what the replay showed."""
        self._writer.mark(launch, without_paths(mark))
        self._pack.commit()
        kept.mark = mark

    def add_provenance(self, facts: dict[str, str]) -> None:
        self._describe(facts)
        self._pack.commit()

    def _describe(self, facts: dict[str, str]) -> None:
        self._provenance |= facts
        self._writer.describe(without_paths(self._provenance))


def _as_written(launch: Launch) -> Launch:
    """Every launch starts with a mark, so that no kill can leave one that passes unchecked."""
    if problem := _problem(launch):
        reason = launch.unproven or f"a capture cannot hold it: {problem}"
        return bare_launch(launch.sequence, launch.kernel, reason)
    if launch.unproven:
        return launch
    if not launch.allocations and not launch.surfaces:
        return replace(launch, unproven="it reaches no memory, so there is nothing to compare")
    return replace(launch, unproven=NOT_REPLAYED)


def _problem(launch: Launch) -> str:
    try:
        check_shape(launch.grid, launch.block, launch.shared_bytes, "its shape")
    except InputError as error:
        return str(error)
    return next(inconsistencies(launch), "")


def _label(kernel: str) -> str:
    name = short_name(kernel)
    return "" if name == kernel else name


def _provenance_of(origin: LaunchSite) -> dict[str, str]:
    if origin.is_zluda:
        return {"device": "zluda", "gpu": origin.gpu}
    return {"device": "cuda", "gpu": origin.gpu, "architecture": f"sm_{origin.capability}"}
