"""One call of a kernel, when it is done."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from pytest_d4r.model import Launch, Outputs
from pytest_d4r.sources.capture.recording import with_expected
from pytest_d4r.support.cxx import demangle


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    launch: Launch
    outputs: Outputs
    provenance: Mapping[str, str]  # of the outputs that a capture of it expects
    is_compared: bool = False  # whether `launch` expects a baseline's outputs

    def __repr__(self) -> str:
        return f"<call of {demangle(self.launch.kernel)}>"

    @property
    def kernel_seconds(self) -> float:
        return self.outputs.kernel_seconds

    @property
    def notes(self) -> tuple[str, ...]:
        """With what the kernel printed."""
        return self.launch.notes + self.outputs.notes

    def save(self, folder: str | PathLike[str], *, replace: bool = False) -> None:
        """Keeps it as a capture, which expects the baseline's outputs, or else its own."""
        launch = self.launch if self.is_compared else with_expected(self.launch, self.outputs)
        save_launch(launch, Path(folder).absolute(), self.provenance, replace=replace)


def save_launch(
    launch: Launch, folder: Path, provenance: Mapping[str, str], *, replace: bool
) -> None:
    from pytest_d4r.sources.capture.recording import save_recording

    save_recording(folder, [(launch, "")], provenance, packed=False, again=replace)
