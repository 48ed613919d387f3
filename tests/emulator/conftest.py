import pytest

from tests.emulator.on_hip import build_zluda


@pytest.fixture(scope="session")
def linked_zluda(tmp_path_factory):
    return build_zluda(tmp_path_factory.mktemp("linked"))
