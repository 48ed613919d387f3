from contextlib import ExitStack

import pytest

from pytest_d4r.kernels import KernelFactory
from pytest_d4r.kernels.running import CallRunner, Journals
from pytest_d4r.run.options import Options
from pytest_d4r.run.session import open_session


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("builds")


@pytest.fixture
def journals():
    return Journals()


@pytest.fixture
def factory(builds, journals):
    """Makes what `d4r_kernel` gives under some options, with no pytest run around it."""
    with ExitStack() as sessions:

        def make(**options):
            options = {"device": "cpu", "compiler": "nvrtc", "cache_dir": builds} | options
            session = sessions.enter_context(open_session(Options(**options)))
            return KernelFactory(CallRunner(session, session.candidate(), journals))

        yield make


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request, factory):
    return factory(device=request.param)
