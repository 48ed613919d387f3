"""A case is a launch that has not been read yet. Collecting makes cases; running loads them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_d4r.devices.protocol import Device, DeviceInfo
from pytest_d4r.errors import InputError, MarkedError, UnprovenError, UsageError
from pytest_d4r.model import Blob, ImageShape, Launch, Module
from pytest_d4r.ptx.binaries.modules import ModuleIndex, find_module
from pytest_d4r.run.device import Side
from pytest_d4r.run.edits import ANY_DEVICE, Edit, ModuleFor, with_module
from pytest_d4r.run.options import Options
from pytest_d4r.sources.capture.contents import capture_digest
from pytest_d4r.sources.capture.d4r_layout import image_shape
from pytest_d4r.sources.capture.facts import (
    BUILT_IN,
    FACTS_NAME,
    Facts,
    Ignore,
    LaunchFacts,
    annotate,
    facts_for,
    read_facts,
)
from pytest_d4r.sources.capture.folder import Capture, Entry
from pytest_d4r.sources.capture.reader import (
    RGBA32F,
    LaunchReader,
    OwnReader,
    Supplies,
    check_surface_reads,
)
from pytest_d4r.sources.capture.store import file_blob
from pytest_d4r.support import limits
from pytest_d4r.support.files import safe_name, user_path
from pytest_d4r.support.sources import is_source
from pytest_d4r.support.text import counted

if TYPE_CHECKING:
    from pytest_d4r.build.compilers import Source
    from pytest_d4r.build.passes import Pass

CALL = "call"  # a case that a test made with `d4r_kernel`
# The folders of ~/.cache in which d4r's scripts put the modules that they extract.
_CORPUS = "d4r-rr-corpus"
_RR2_CORPUS = "d4r-rr-corpus-f"


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    group: str  # the capture's or recipe's name
    option: str  # capture, recipe or call
    source: Path
    sequence: int
    kernel: str
    frame: int
    label: str
    own_module: Callable[[Device], Module]  # as if there were no --d4r-ptx
    load: Callable[[Device], Launch]
    edited: ModuleFor | None = None  # what --d4r-ptx puts in its place
    baseline_edited: ModuleFor | None = None  # and what a source named by --d4r-against does
    folder: str = ""  # the launch's own folder name
    arena: Callable[[], Blob | None] = lambda: None  # its file, for reading ahead
    # In place of `load`, where a baseline can say what is expected: (device, baseline).
    load_against: Callable[[Side, Side], Launch] | None = None
    needs_baseline: bool = False  # whether only a baseline can say that
    contents_digest: Callable[[], str] = lambda: ""  # of the files that it is made of
    supplies: Callable[[], tuple[str, ...]] = lambda: ()  # the options that serve its module

    def module(self, device: Device) -> Module:
        return self.edited(device.info) if self.edited else self.own_module(device)

    def launch_for(self, device: Side, baseline: Side | None) -> Launch:
        if baseline and self.load_against:
            return self.load_against(device, baseline)
        return self.load(device)

    @property
    def is_captured(self) -> bool:
        return self.option == "capture"

    @property
    def names(self) -> tuple[str, ...]:
        """What --d4r-kernel may call it."""
        return (self.kernel, self.label) if self.label else (self.kernel,)

    @property
    def id(self) -> str:
        if self.option == CALL:
            return f"{self.group}-{safe_name(self.kernel)}"
        return f"{self.group}-{self.sequence:06}-{safe_name(self.label or self.kernel, 400)}"

    def __repr__(self) -> str:
        return self.id


class NothingExpected(UnprovenError):
    """The launch can be run, and an output has nothing to be compared with."""

    def __init__(self, message: str, launch: Launch | None = None) -> None:
        super().__init__(message)
        self.launch = launch


class Inputs:
    """What the settings add to every launch. Checked before any item runs."""

    def __init__(self, settings: Options) -> None:
        self.settings = settings
        limits.check(settings.pad, limits.ALLOCATION_BYTES, "--d4r-pad")
        for path in settings.modules + settings.dll:
            if not path.exists():
                raise UsageError(f"{path}, named as a source of modules, does not exist")
        fact_files = list(settings.facts)
        if (settings.root / FACTS_NAME).is_file():
            fact_files.insert(0, settings.root / FACTS_NAME)
        files = {path: read_facts(path) for path in fact_files}
        self.fact_files = files
        self._ignores = LaunchFacts(ignores=tuple(map(_ignore, settings.ignore)))
        self.supplies = Supplies(
            dict(map(_texture, settings.tex)), settings.zero_stand_ins, cache_dir=settings.cache_dir
        )
        self.forced = Edit(settings.ptx, settings) if settings.ptx else None
        self.baseline_edit = None
        if is_source(settings.against):
            self.baseline_edit = Edit(Path(settings.against), settings)
        self._given = ModuleIndex.of_paths(settings.modules + settings.dll)
        self._stated = ModuleIndex.of_paths(
            user_path(name, path.parent) for path, facts in files.items() for name in facts.modules
        )

    def facts(self, kernel: str, sequence: int, own: Facts | None = None) -> LaunchFacts:
        sources = [BUILT_IN, own or Facts(), *self.fact_files.values()]
        return facts_for(kernel, sequence, sources) | self._ignores

    def finish(self, launch: Launch, facts: LaunchFacts) -> Launch:
        return annotate(replace(launch, pad=self.settings.pad), facts)

    @cached_property
    def _corpora(self) -> dict[str, ModuleIndex]:
        names = (_CORPUS, _RR2_CORPUS)
        return {name: ModuleIndex.of_paths([Path.home() / ".cache" / name]) for name in names}

    def edited(
        self, kernel: str, like: "Source | None" = None, passes: "Sequence[Pass]" = ()
    ) -> ModuleFor | None:
        return self.forced.module_for(kernel, like, passes) if self.forced else None

    def baseline_edited(
        self, kernel: str, like: "Source | None" = None, passes: "Sequence[Pass]" = ()
    ) -> ModuleFor | None:
        return self.baseline_edit.module_for(kernel, like, passes) if self.baseline_edit else None

    def module(self, capture: Capture, entry: Entry, device: DeviceInfo = ANY_DEVICE) -> Module:
        edited = self.edited(entry.kernel)
        return edited(device) if edited else self._own_module(capture, entry)

    def _own_module(self, capture: Capture, entry: Entry) -> Module:
        kernel = entry.kernel
        if name := facts_for(kernel, entry.sequence, [capture.facts]).module or entry.module:
            own = capture.module_file(name)
        else:
            own = capture.modules
        corpus = self._corpora[_RR2_CORPUS if kernel.startswith("rr2_") else _CORPUS]
        return find_module(kernel, (self._given, own, self._stated, corpus))

    def _module_supplies(self, kernel: str) -> tuple[str, ...]:
        """The two options are searched as one, so a find counts for both."""
        return ("modules", "dll") if kernel in self._given.builds else ()

    def _module_digest(self, capture: Capture, entry: Entry) -> str:
        try:
            return self._own_module(capture, entry).digest
        except InputError:
            return ""  # --d4r-ptx may serve it, and otherwise its item will report that

    def read(self, capture: Capture, entry: Entry) -> LaunchReader | OwnReader:
        facts = self.facts(entry.kernel, entry.sequence, capture.facts)
        if entry.is_own:
            return OwnReader(capture, entry, facts, self.supplies)
        return LaunchReader(capture, entry, facts, self.supplies)

    def load(
        self,
        capture: Capture,
        entry: Entry,
        device: DeviceInfo = ANY_DEVICE,
        *,
        needs_expected: bool = True,
    ) -> Launch:
        reader = self.read(capture, entry)
        if reader.missing_inputs:
            kind = MarkedError if reader.launch.unproven else UnprovenError
            raise kind(_lines(reader.missing_inputs + reader.missing_outputs))
        entry = replace(entry, kernel=reader.launch.kernel)
        launch = with_module(reader.launch, self.module(capture, entry, device), entry.kernel)
        launch = check_surface_reads(launch, zero_stand_ins=self.supplies.zero_stand_ins)
        launch = self.finish(launch, self.facts(entry.kernel, entry.sequence, capture.facts))
        if needs_expected and reader.missing_outputs:
            raise NothingExpected(_lines(reader.missing_outputs), launch)
        return launch

    def _own_module_for(self, capture: Capture, entry: Entry, _: Device) -> Module:
        return self._own_module(capture, entry)

    def _load_for(self, capture: Capture, entry: Entry, device: Device) -> Launch:
        return self.load(capture, entry, device.info)

    def capture_cases(self, capture: Capture, entries: list[Entry]) -> Iterator[Case]:
        group = safe_name(capture.root.name)
        files_digest = cache(partial(capture_digest, capture))

        def contents_digest(entry: Entry) -> str:
            # A module may come from outside the capture.
            return f"{files_digest()} {self._module_digest(capture, entry)}"

        for entry in entries:
            yield Case(
                group=group,
                option="capture",
                source=capture.root,
                sequence=entry.sequence,
                kernel=entry.kernel,
                frame=entry.frame,
                label=capture.label(entry),
                own_module=partial(self._own_module_for, capture, entry),
                load=partial(self._load_for, capture, entry),
                edited=self.edited(entry.kernel),
                baseline_edited=self.baseline_edited(entry.kernel),
                folder=entry.folder.rpartition("/")[2],
                arena=partial(capture.arena, entry),
                contents_digest=partial(contents_digest, entry),
                supplies=partial(self._module_supplies, entry.kernel),
            )


def _lines(gaps: list[str]) -> str:
    return "\n".join(dict.fromkeys(gaps))


def _ignore(text: str) -> Ignore:
    if ignore := Ignore.parse(text):
        return ignore
    raise UsageError(f"--d4r-ignore takes OFFSET or OFFSET:CHANNEL, as in 112:3, not {text!r}")


def _texture(text: str) -> tuple[int, tuple[ImageShape, Blob]]:
    if not (match := re.fullmatch(r"([0-9]{1,9})=(.+):([0-9]{1,9}):([0-9]{1,9})", text)):
        raise UsageError(f"--d4r-tex takes OFFSET=FILE:W:H, not {text!r}")
    offset, file, width, height = match.groups()
    shape = image_shape(int(width), int(height), channels=4, code=RGBA32F.code, place="--d4r-tex")
    blob = file_blob(Path(file))
    if not blob or blob.size != shape.size:
        found = f"has {counted(blob.size, 'byte')}" if blob else "does not exist"
        raise InputError(f"--d4r-tex: {file} {found}, and {shape} takes {shape.size:,} bytes")
    return int(offset), (shape, blob)
