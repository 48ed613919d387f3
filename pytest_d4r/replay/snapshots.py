"""The folder of envelopes. It is read once, so that workers need no access to it."""

from dataclasses import dataclass
from pathlib import Path

from pytest_d4r.compare.envelope import Envelope, launch_digest
from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.launch import Launch
from pytest_d4r.support.files import reason, safe_name, write_atomic
from pytest_d4r.support.snapshot_files import SUFFIX


@dataclass
class Snapshots:
    folder: Path
    texts: dict[str, str]  # by `PROFILE/FILE`

    def __post_init__(self) -> None:
        self._stems = {name.rpartition("-")[0] for name in self.texts}

    def may_hold(self, launch: Launch, profile: str) -> bool:
        """Cheap, while `name` reads all of the launch's data."""
        return _stem(launch, profile) in self._stems

    def name(self, launch: Launch, profile: str) -> str:
        return f"{_stem(launch, profile)}-{launch_digest(launch)[:16]}{SUFFIX}"

    def envelope(self, name: str) -> Envelope | None:
        if name not in self.texts:
            return None
        try:
            return Envelope.from_text(self.texts[name], str(self.folder / name))
        except InputError as error:
            raise InputError(
                f"{error}\nThis snapshot cannot be used. Restore it, or delete it and bless again."
            ) from None

    def write(self, name: str, text: str) -> None:
        """An empty text removes the file."""
        path = self.folder / name
        if text:
            write_atomic(path, text)
            return
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot remove {path}: {reason(error)}") from None


def _stem(launch: Launch, profile: str) -> str:
    return f"{safe_name(profile)}/{safe_name(launch.kernel, 127)}-{launch.sequence:06}"
