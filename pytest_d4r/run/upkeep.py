"""Envelopes and known failures that match no launch of a run."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_d4r.errors import D4rError
from pytest_d4r.judge.envelopes import envelope_stem
from pytest_d4r.judge.result import Result
from pytest_d4r.run.known_updates import drop_known_failures
from pytest_d4r.run.options import Options
from pytest_d4r.run.session import Session
from pytest_d4r.sources.capture.folder import find_captures
from pytest_d4r.sources.capture.strays import find_strays
from pytest_d4r.support.files import lies_in
from pytest_d4r.support.text import counted, listing

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Leftovers:
    envelopes: list[str]  # by name
    known_failures: list[tuple[str, str]]  # by table and id

    def describe(self, fate: str) -> list[str]:
        """`fate` says what became of them."""
        ids = [launch_id for _, launch_id in self.known_failures]
        return [
            f"no launch of this run matches {counted(len(names), kind)}, {fate}: "
            f"{listing(names, _NAMES_SHOWN)}"
            for kind, names in (("envelope", self.envelopes), ("known failure", ids))
            if names
        ]


def missing_part(settings: Options, ini_sources: Sequence[Path]) -> str:
    """What a run leaves out by the paths that it names. Empty if nothing."""
    named = (*settings.capture, *settings.recipe)
    for source in ini_sources:
        if not any(lies_in(source, path) for path in named):
            return f"a part of {source}"
    roots: dict[Path, list[Path]] = {}
    for path in settings.capture:
        with suppress(D4rError):  # it is no capture of ours, as a checkout of ZLUDA is not
            found = find_captures(path)
            roots[path] = [capture.root for capture, _ in found]
            for capture, entries in found:
                if len(entries) < len(capture.entries):
                    return f"a part of {capture.root}"
            if path.is_dir() and all(capture.root != path for capture, _ in found):
                # As a submodule is until it is fetched.
                for folder in filter(Path.is_dir, sorted(path.iterdir())):
                    if not any(folder.iterdir()):
                        return f"{folder}, which is empty"
    strays = find_strays(roots)
    return str(strays[0].path) if strays else ""


def find_leftovers(session: Session, results: Sequence[Result]) -> Leftovers:
    """`results` must be those of a whole run. Only its own profiles are looked at."""
    profiles = {result.profile for result in results}
    sought = defaultdict(set)  # None stands for a launch that did not get as far as its envelope
    for result in results:
        sought[envelope_stem(result.kernel, result.sequence, result.profile)].add(result.envelope)
    folders = {stem.partition("/")[0] for stem in sought}
    envelopes = [
        name
        for name in sorted(session.envelopes.texts)
        if name.partition("/")[0] in folders and not {name, None} & sought[name.rpartition("-")[0]]
    ]
    known = session.known_failures
    ids = {result.id for result in results}
    tables = sorted({table for profile in profiles for table in known.tables_for(profile)})
    entries = [
        (table, each) for table in tables for each in known.profiles[table] if each not in ids
    ]
    return Leftovers(envelopes, entries)


def prune(session: Session, leftovers: Leftovers) -> list[str]:
    """Returns what to tell the user."""
    envelopes = session.envelopes
    # A file with comments, or one that we cannot read, is no longer just ours.
    kept = [name for name in leftovers.envelopes if not envelopes.is_plain(name)]
    removed = [name for name in leftovers.envelopes if name not in kept]
    for name in removed:
        envelopes.write(name, "")
    if leftovers.known_failures:
        assert session.plan.settings.known_failures
        drop_known_failures(session.plan.settings.known_failures, leftovers.known_failures)
    lines = Leftovers(removed, leftovers.known_failures).describe("now removed")
    return lines + Leftovers(kept, []).describe("kept for being edited")
