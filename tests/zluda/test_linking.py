"""A build that loads LLVM as a shared library is another build when that library changes."""

import subprocess
from pathlib import Path

import pytest

from pytest_d4r.bisect.git import Builder
from pytest_d4r.errors import UsageError
from pytest_d4r.zluda.discovery import Zluda
from tests.bisect.history import git
from tests.helpers import tool


def build_command(version):
    """For test doubles of the two libraries, which have only their names and their link."""
    cc = f"{tool('cc')} -shared -xc -"
    return (
        f"echo 'int version = {version};' | {cc} -o libLLVM.so && "
        f"echo | {cc} -o libnvcuda.so -Wl,--no-as-needed -L. -lLLVM"
    )


def built(name, version):
    Path(name).mkdir()
    subprocess.run(build_command(version), shell=True, cwd=name, check=True)
    return Zluda(Path(name, "libnvcuda.so").absolute())


def test_a_builds_digest_covers_its_llvm():
    old = built("old", 1)
    new = built("new", 2)
    assert old.library.read_bytes() == new.library.read_bytes()
    assert old.digest != new.digest
    assert old.digest == built("again", 1).digest


@pytest.mark.parametrize(
    ("command", "phrase"),
    [(None, "loads libLLVM.so"), ("echo '#!/bin/sh' > libnvcuda.so", "is a script")],
)
def test_a_bisection_refuses_a_build_that_one_file_cannot_keep(command, phrase):
    tree = Path("tree").absolute()
    tree.mkdir()
    git(tree, "init")
    git(tree, "commit", "--allow-empty", "-m", "first")
    builder = Builder(tree, command or build_command(1), "", Path("kept").absolute())
    with pytest.raises(UsageError, match=phrase):
        builder.build("HEAD")
