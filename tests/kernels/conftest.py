from contextlib import ExitStack

import pytest

from pytest_d4r.kernels import KernelFactory
from pytest_d4r.kernels.calls import CallRunner, Journal
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("builds")


@pytest.fixture
def journal():
    return Journal()


@pytest.fixture
def factory(builds, journal):
    """Makes what `d4r_kernel` gives under some options, with no pytest run around it."""
    with ExitStack() as runs:

        def make(**options):
            options = {"device": "cpu", "compiler": "nvrtc", "cache_dir": builds} | options
            run = runs.enter_context(Run(Options(**options)))
            return KernelFactory(CallRunner(run, *run.sides(), journal))

        yield make


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request, factory):
    return factory(device=request.param)
