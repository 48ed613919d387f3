"""Envelopes as a syrupy extension."""

from collections.abc import Iterator
from typing import Any

import pytest
from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from syrupy.location import PyTestLocation

from pytest_d4r.plugin.item_state import STATE, ItemState
from pytest_d4r.report.text import failure_text


class EnvelopeExtension(SingleFileSnapshotExtension):
    file_extension = "envelope"
    _write_mode = WriteMode.TEXT
    state: ItemState

    @classmethod
    def get_location(cls, *, test_location: PyTestLocation, index: Any) -> str:
        # syrupy's first call for a comparison, and the one whose exceptions it lets through.
        state = test_location.item.stash[STATE]
        state.check()
        return str(state.trial.rig.snapshots.folder / (state.trial.snapshot.name or "none"))

    @classmethod
    def matches_test_location(cls, *args: Any, **kwargs: Any) -> bool:
        return True  # an envelope belongs to a launch, whichever test asks

    def discover_snapshots(self, *args: Any, **kwargs: Any) -> SnapshotCollections:
        # Or syrupy would fail the run on, and delete, other profiles' and launches' files.
        return SnapshotCollections()

    def read_snapshot_data_from_location(self, *args: Any, **kwargs: Any) -> str | None:
        snapshot = self.state.trial.snapshot
        # No file is the zero envelope, unless one is about to be made.
        return snapshot.stored or (None if snapshot.wanted else "")

    def serialize(self, data: Any, **kwargs: Any) -> str:
        if data is not self.state.replayed:
            pytest.fail("d4r_tolerance can only be compared with d4r_replay", pytrace=False)
        return self.state.trial.snapshot.wanted

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        return self.state.trial.passed and bool(serialized_data == snapshot_data)

    def diff_lines(self, serialized_data: Any, snapshot_data: Any) -> Iterator[str]:
        return iter(failure_text(self.state.trial.result).splitlines())

    @classmethod
    def write_snapshot_collection(cls, *args: Any, **kwargs: Any) -> None:
        """Nothing to do here: the text travels in the test report, and the controller writes."""


def bind(snapshot: SnapshotAssertion, state: ItemState) -> SnapshotAssertion:
    assertion = snapshot.use_extension(EnvelopeExtension)
    extension = assertion.extension
    assert isinstance(extension, EnvelopeExtension)
    extension.state = state
    return assertion
