import pytest


@pytest.fixture(autouse=True)
def isolated():
    """These tests touch no file, so they need no folders of their own."""
