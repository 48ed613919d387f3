import os
from pathlib import Path

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.support.files import safe_name, staged_folder, write_atomic
from tests.helpers import contents


def test_a_write_that_fails_leaves_the_old_file(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    write_atomic(Path("a"), "old")
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(UsageError, match="cannot write a: No space left"):
        write_atomic(Path("a"), "new")
    assert contents(Path()) == {Path("a"): b"old"}


def test_a_folder_is_replaced_whole_or_not_at_all():
    def fill(name, error=None):
        with staged_folder(Path("folder")) as staged:
            (staged / name).touch()
            if error:
                raise error

    fill("first")
    fill("second")
    with pytest.raises(KeyboardInterrupt):
        fill("third", KeyboardInterrupt)
    assert list(contents(Path())) == [Path("folder/second")]


@pytest.mark.parametrize("name", ["..", "../x", "a/b", "a\\b", "", "C:x"])
def test_a_name_from_a_capture_stays_one_component(name):
    assert (Path.cwd() / safe_name(name)).resolve().parent == Path.cwd()
