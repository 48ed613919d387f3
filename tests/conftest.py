import os
import sys
from contextlib import closing

import pytest

from pytest_d4r.run.devices import open_device
from pytest_d4r.run.side import DeviceChoice
from pytest_d4r.support import progress
from tests import doubles, forked, samples
from tests.helpers import tool


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    forked.start_server()


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test gets an empty working folder, and a home and caches of its own."""
    home = tmp_path_factory.mktemp("home")
    for name in os.environ:
        if name.startswith(("D4R_", "ZLUDA", "PYTEST_", "DOUBLE_", "HIP_PATH", "ROCM_PATH")):
            monkeypatch.delenv(name)
    for name, value in {
        "HOME": home,
        "D4R_CACHE_DIR": home / "cache",
        "D4R_DATA_DIR": home / "data",
    }.items():
        monkeypatch.setenv(name, str(value))
    # Or each pytest that a test starts would compile us and its plugins anew.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def captured_progress():
    """Our plugin is active in this run too, and would send a test's progress to the terminal."""
    restore = progress.redirect(lambda line: print(line, file=sys.stderr))
    yield
    restore()


@pytest.fixture
def progress_lines():
    lines = []
    restore = progress.redirect(lines.append)
    yield lines
    restore()


@pytest.fixture
def capture(tmp_path):
    return samples.write_bridge(tmp_path / "capture")


@pytest.fixture(scope="session")
def host_driver(tmp_path_factory):
    tool("cc")
    return doubles.build_host_driver(tmp_path_factory.mktemp("host"))


@pytest.fixture(scope="session")
def zluda(tmp_path_factory, host_driver):
    """A test double of ZLUDA that runs kernels on the CPU."""
    return doubles.build_zluda_like(tmp_path_factory.mktemp("zluda"), host_driver)


@pytest.fixture
def warm_double(monkeypatch):
    """For tests with a short time limit, which a sound launch must meet on a busy machine too."""
    monkeypatch.setenv("DOUBLE_STARTS_WARM", "1")


@pytest.fixture(scope="session")
def forwarding_zluda(tmp_path_factory):
    """A test double of ZLUDA that runs kernels on NVIDIA's driver."""
    return doubles.build_zluda_like(tmp_path_factory.mktemp("forwarding"), doubles.NVIDIA)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cpu_or_gpu(request):
    """For expected values that a GPU can confirm."""
    with closing(open_device(DeviceChoice.parse(request.param))) as device:
        yield device


@pytest.fixture(params=["host", pytest.param("nvidia", marks=pytest.mark.gpu)])
def backing(request):
    """The driver behind a test double of ZLUDA."""
    return request.getfixturevalue("host_driver") if request.param == "host" else doubles.NVIDIA


@pytest.fixture(
    params=[
        "zluda",
        *(pytest.param(n, marks=pytest.mark.gpu) for n in ("cuda", "forwarding_zluda")),
    ]
)
def on_driver(request):
    """The option that chooses each driver in turn."""
    if request.param == "cuda":
        return "--d4r-device=cuda"
    return f"--d4r-zluda={request.getfixturevalue(request.param)}"
