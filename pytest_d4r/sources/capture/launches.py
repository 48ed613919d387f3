"""Our own layout: a folder for each launch, whose `launch.json` says all there is to say."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import tomli_w

from pytest_d4r.errors import InputError
from pytest_d4r.model import Blob, Launch, Module
from pytest_d4r.sources.capture.dumps import NAME_LENGTH
from pytest_d4r.sources.capture.facts import FACTS_NAME, FACTS_VERSION
from pytest_d4r.sources.capture.launch_json import (
    MANIFEST,
    data_files,
    launch_json,
    manifest_of,
    module_name,
    parse_launch,
)
from pytest_d4r.sources.capture.store import Store
from pytest_d4r.support import limits
from pytest_d4r.support.files import safe_name

LAUNCHES = "launches"
Put = Callable[[str, Blob], None]


class LaunchWriter:
    """Nothing is kept for the end: a launch is whole once `add` has returned."""

    def __init__(self, put: Put) -> None:
        self._put = put
        self._modules: set[str] = set()
        self._labels: dict[int, str] = {}

    def describe(
        self, provenance: Mapping[str, str], launches: Mapping[str, Any] | None = None
    ) -> None:
        """`launches` has the facts of those in the bridge layout, which has no place for them."""
        facts: dict[str, Any] = {"version": FACTS_VERSION, "provenance": dict(provenance)}
        if launches:
            facts["launches"] = launches
        self._put(FACTS_NAME, Blob.of(tomli_w.dumps(facts).encode()))

    def add(self, launch: Launch, label: str = "") -> None:
        module = module_name(launch.module)
        if module and module not in self._modules:
            self._put(module, Blob.of(launch.module.image))
            self._modules.add(module)
        for name, blob in data_files(launch).items():
            self._put(f"{folder_of(launch)}/{name}", blob)
        self._labels[launch.sequence] = label
        self.mark(launch, launch.unproven)

    def mark(self, launch: Launch, reason: str) -> None:
        """Says why a launch that was added is unproven, or with "" that it is not."""
        label = self._labels.get(launch.sequence, "")
        text = launch_json(replace(launch, unproven=reason), label)
        self._put(f"{folder_of(launch)}/{MANIFEST}", Blob.of(text))


def folder_of(launch: Launch) -> str:
    return f"{LAUNCHES}/{launch.sequence:06}-{safe_name(launch.kernel, NAME_LENGTH)}"


def read_launch(store: Store, folder: str) -> Launch:
    """As it was written: with its own module and its mark, and with no fact of the user's."""
    manifest = manifest_of(store, folder)
    launch = parse_launch(manifest, store, folder)
    name = manifest.text("module", "")
    if not name:
        return launch
    blob = store.blob(name, limits.MODULE_BYTES)
    if blob is None:
        raise InputError(f"{store.place(name)} is missing. Copy or record the capture again.")
    ptx = blob.array.tobytes().decode("utf-8", "surrogateescape")
    return replace(launch, module=Module(ptx, store.place(name)))
