"""The fixtures. Each hands its work to the run, or to the test of its launch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pytest

from pytest_d4r.errors import D4rError

if TYPE_CHECKING:
    from pytest_d4r.devices.protocol import LoadedModule
    from pytest_d4r.kernels import KernelFactory
    from pytest_d4r.model import Launch
    from pytest_d4r.plugin.host import Host
    from pytest_d4r.plugin.launch_test import EnvelopeAssertion, LaunchTest, ReplayOutputs
    from pytest_d4r.plugin.reporter import Reporter
    from pytest_d4r.run.side import Side
    from pytest_d4r.zluda.discovery import Zluda
    from pytest_d4r.zluda.precompile import ModuleOutcome

T = TypeVar("T")


def _from_host(request: pytest.FixtureRequest, take: "Callable[[Host, Reporter], T]") -> T:
    from pytest_d4r.plugin.controller import activate
    from pytest_d4r.support.text import printable

    try:
        return take(*activate(request.config))
    except D4rError as error:
        raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None


def _launch_test(request: pytest.FixtureRequest) -> "LaunchTest":
    from pytest_d4r.plugin.launch_test import LAUNCH_TEST

    if LAUNCH_TEST not in request.node.stash:
        pytest.fail("d4r_launch must be a parameter of the test or its fixtures", pytrace=False)
    test: LaunchTest = request.node.stash[LAUNCH_TEST]
    return test


@pytest.fixture(scope="session")
def d4r_zluda(request: pytest.FixtureRequest) -> "Zluda":
    """The ZLUDA build. It is installed only if --d4r-install asks for that."""
    return _from_host(request, lambda host, _: host.run.zluda())


@pytest.fixture(scope="session")
def d4r_native_textures(request: pytest.FixtureRequest) -> Path:
    """The folder of native objects, built once from --d4r-texture or named by --d4r-native."""
    return _from_host(request, lambda host, _: host.run.native_folder())


@pytest.fixture(scope="session")
def d4r_device(request: pytest.FixtureRequest) -> "Side":
    """The open device, one for each switch set."""
    return _from_host(request, lambda host, _: host.sides(getattr(request, "param", None))[0])


@pytest.fixture(scope="session")
def d4r_precompiled(request: pytest.FixtureRequest, d4r_device: "Side") -> "list[ModuleOutcome]":
    """What became of each module when ZLUDA's cache was filled. Empty for other devices."""
    return _from_host(request, lambda _, reporter: reporter.precompiled(d4r_device))


# Hypothesis refuses a fixture that is made anew for each test, and this one has no need to be.
@pytest.fixture(scope="session")
def d4r_kernel(request: pytest.FixtureRequest, d4r_device: "Side") -> "KernelFactory":
    """Any kernel as a function of NumPy arrays: `d4r_kernel("k.cu", "add")[grid, block](x, y)`."""
    return _from_host(request, lambda _, reporter: reporter.kernel_factory(d4r_device))


@pytest.fixture
def d4r_launch(request: pytest.FixtureRequest, d4r_device: "Side") -> "Launch":
    """Each launch of the captures and recipes in turn."""
    return _launch_test(request).launch()


@pytest.fixture
def d4r_module(request: pytest.FixtureRequest, d4r_launch: "Launch") -> "LoadedModule":
    """The launch's module, compiled by the device."""
    return _launch_test(request).loaded()


@pytest.fixture
def d4r_replay(request: pytest.FixtureRequest, d4r_launch: "Launch") -> "ReplayOutputs":
    """The launch's outputs as NumPy arrays, with the expected ones and timings."""
    return _launch_test(request).outputs()


@pytest.fixture
def d4r_tolerance(
    request: pytest.FixtureRequest, d4r_replay: "ReplayOutputs"
) -> "EnvelopeAssertion":
    """The launch's envelope: `assert d4r_replay == d4r_tolerance`."""
    from pytest_d4r.plugin.launch_test import EnvelopeAssertion

    return EnvelopeAssertion(_launch_test(request), d4r_replay, request)
