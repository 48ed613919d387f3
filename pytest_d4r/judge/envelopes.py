"""The folder of envelopes. It is read once, so that workers need no access to it."""

from collections.abc import Mapping
from pathlib import Path

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.judge.bounds import Envelope
from pytest_d4r.judge.bounds_text import ENVELOPE_KEYS, envelope_to_plain, parse_envelope
from pytest_d4r.judge.identity import launch_digest
from pytest_d4r.model import Launch
from pytest_d4r.support.files import reason, safe_name, write_output
from pytest_d4r.support.snapshot_files import SUFFIX
from pytest_d4r.support.tables import Table

_VERSION = 2


class EnvelopeFolder:
    def __init__(self, folder: Path, texts: Mapping[str, str]) -> None:
        """`texts` is keyed by name, which is `PROFILE/FILE`."""
        self.folder = folder
        self.texts = texts
        self._stems = {name.rpartition("-")[0] for name in texts}

    def possible_name(self, launch: Launch, profile: str) -> str:
        """Empty if no file can be this launch's.

        That is cheap to see, while the whole name needs a digest of all the launch's data.
        """
        if envelope_stem(launch.kernel, launch.sequence, profile) in self._stems:
            return self.name(launch, profile)
        return ""

    def find(self, launch: Launch, profile: str) -> Envelope | None:
        return self.read(self.possible_name(launch, profile))

    def is_plain(self, name: str) -> bool:
        """Whether a file holds an envelope and nothing else."""
        try:
            return bool(self.read(name)) and "#" not in self.texts[name]
        except InputError:
            return False

    def read(self, name: str) -> Envelope | None:
        if name not in self.texts:
            return None
        try:
            return read_envelope(self.texts[name], self.folder / name)
        except InputError as error:
            raise InputError(
                f"{error}\nThis snapshot cannot be used. Restore it, or delete it and bless again."
            ) from None

    def name(self, launch: Launch, profile: str) -> str:
        stem = envelope_stem(launch.kernel, launch.sequence, profile)
        return f"{stem}-{launch_digest(launch)[:16]}{SUFFIX}"

    def revised(self, launch: Launch, profile: str, envelope: Envelope) -> tuple[str, str]:
        """The name and the new text of a launch's file. The text is empty if the file can go."""
        from pytest_d4r.support.toml_edits import comments_in, revise

        name = self.name(launch, profile)
        old = self.texts.get(name, "")
        if not (envelope.outputs or envelope.masks or comments_in(old)):
            return name, ""
        labels = {"kernel": launch.kernel, "sequence": launch.sequence, "profile": profile}
        return name, revise(old, {"version": _VERSION, **labels, **envelope_to_plain(envelope)})

    def write(self, name: str, text: str) -> None:
        """An empty text removes the file."""
        path = self.folder / name
        if text:
            write_output(path, text)
            return
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot remove {path}: {reason(error)}") from None


def read_envelope(text: str, source: object) -> Envelope:
    root = Table.parse(text, source)
    root.check_version(_VERSION)
    root.only("version", "kernel", "sequence", "profile", *ENVELOPE_KEYS)
    return parse_envelope(root)


def envelope_stem(kernel: str, sequence: int, profile: str) -> str:
    return f"{safe_name(profile)}/{safe_name(kernel, 127)}-{sequence:06}"
