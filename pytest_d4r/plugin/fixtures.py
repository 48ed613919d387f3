"""The fixtures. Each hands its work to the run or to the item's state."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from syrupy.assertion import SnapshotAssertion

    from pytest_d4r.devices.protocol import LoadedModule
    from pytest_d4r.launch import Launch
    from pytest_d4r.plugin.run import Run
    from pytest_d4r.replay.devices import OpenDevice
    from pytest_d4r.replay.replay import Replay
    from pytest_d4r.zluda.discovery import Zluda
    from pytest_d4r.zluda.precompile import ModuleOutcome

FIXTURE_NAMES = frozenset({"d4r_launch", "d4r_device", "d4r_zluda", "d4r_native_textures"})


def _run(request: pytest.FixtureRequest) -> "Run":
    from pytest_d4r.plugin.run import activate

    return activate(request.config)


@pytest.fixture(scope="session")
def d4r_zluda(request: pytest.FixtureRequest) -> "Zluda":
    """The ZLUDA build. It is installed only if --d4r-install asks for that."""
    return _run(request).zluda()


@pytest.fixture(scope="session")
def d4r_native_textures(request: pytest.FixtureRequest) -> Path:
    """The folder of native objects, built once from --d4r-texture or named by --d4r-native."""
    return _run(request).native_folder()


@pytest.fixture(scope="session")
def d4r_device(request: pytest.FixtureRequest) -> "OpenDevice":
    """The open device, one for each switch set."""
    return _run(request).device(getattr(request, "param", None))


@pytest.fixture(scope="session")
def d4r_precompiled(
    request: pytest.FixtureRequest, d4r_device: "OpenDevice"
) -> "list[ModuleOutcome]":
    """What became of each module when ZLUDA's cache was filled. Empty for other devices."""
    return _run(request).precompiled(d4r_device)


@pytest.fixture
def d4r_launch(request: pytest.FixtureRequest, d4r_device: "OpenDevice") -> "Launch":
    """Each launch of the captures and recipes in turn."""
    return _run(request).state(request.node).launch()


@pytest.fixture
def d4r_module(request: pytest.FixtureRequest, d4r_launch: "Launch") -> "LoadedModule":
    """The launch's module, compiled by the device."""
    return _run(request).state(request.node).module(d4r_launch)


@pytest.fixture
def d4r_replay(request: pytest.FixtureRequest, d4r_launch: "Launch") -> "Replay":
    """The launch's outputs as NumPy arrays, with the expected ones and timings."""
    return _run(request).state(request.node).replay(d4r_launch)


@pytest.fixture
def d4r_tolerance(
    request: pytest.FixtureRequest, snapshot: "SnapshotAssertion", d4r_replay: "Replay"
) -> "SnapshotAssertion":
    """The launch's envelope: `assert d4r_replay == d4r_tolerance`."""
    from pytest_d4r.plugin.extension import bind

    return bind(snapshot, _run(request).state(request.node))
