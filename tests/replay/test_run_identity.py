"""Shards are of one run only if all that they read is the same, wherever it lies."""

import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from pytest_d4r.run.options import OPTIONS, Options, anchor
from pytest_d4r.run.run import Run
from pytest_d4r.run.shards import run_identity
from tests import samples
from tests.helpers import d4r, flip_bit

RECIPE = """version = 1
source = "kernel.cu"
includes = ["include"]
passes = ["passes.py:rewrite"]
generate = "generator.py:bodies"
expect = "../recorded"
buffers.x = { type = "u8", shape = 4, fill.file = "data.bin" }
buffers.y = { type = "u8", shape = 4, fill.function = "fill.py:ones" }
[[launch]]
kernel = "kernel"
grid = 1
block = 1
args = ["x", "y"]
reference = "check.py:kernel"
"""
FILES = {
    "recipe/recipe.toml": RECIPE,
    "recipe/kernel.cu": '#include "near.h"\n',
    "recipe/near.h": '#include <far.h>\n#include "near.h"\n',
    "recipe/include/far.h": "",
    "recipe/passes.py": "",
    "recipe/generator.py": "def bodies():\n    yield {'name': 'only'}\n",
    "recipe/data.bin": "abcd",
    "recipe/fill.py": "",
    "recipe/check.py": "",
    "recorded/d4r.toml": "",
    "d4r.toml": "",
    "facts.toml": "",
    "known.toml": "",
    "given.ptx": samples.MODULE,
    "old.ptx": samples.MODULE,
}
GIVEN = {
    "capture": ["capture"],
    "recipe": ["recipe/recipe.toml"],
    "facts": ["facts.toml"],
    "modules": ["given.ptx"],
    "tex": ["8=texture.bin:1:1"],
    "known_failures": "known.toml",
    "against": "old.ptx",
}


def identity(given):
    plain = {name: anchor(OPTIONS[name], value, Path.cwd()) for name, value in given.items()}
    with Run(Options.from_plain(Path.cwd(), plain | {"device": "cpu"})) as run:
        return run_identity(run, "")


def test_each_input_counts_and_its_place_does_not(capture, tmp_path_factory):
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("texture.bin").write_bytes(bytes(16))
    seen = [identity(GIVEN)]
    with chdir(shutil.copytree(Path.cwd(), tmp_path_factory.mktemp("other") / "checkout")):
        Path("recipe/unused.py").touch()
        Path("capture/dump/.DS_Store").touch()
        assert identity(GIVEN) == seen[0]
    for name, text in FILES.items():
        Path(name).write_text(f"{text}\n")
        seen.append(identity(GIVEN))
        assert seen[-1] not in seen[:-1], name
    flip_bit(Path("texture.bin"), 0)
    assert identity(GIVEN) not in seen


@pytest.fixture
def long_file(capture):
    path = samples.dump(capture, 998, 16)
    path.write_bytes(bytes(3 << 20))
    return path


@pytest.mark.parametrize("is_packed", [False, True])
def test_one_bit_in_the_middle_of_a_long_file_makes_another_run(long_file, is_packed):
    def taken(name):
        if is_packed:
            d4r("pack", "capture", f"{name}/capture").expect(0)
        return identity({"capture": [f"{name}/capture" if is_packed else "capture"]})

    before = taken("first")
    assert taken("again") == before
    flip_bit(long_file, 3 << 19)
    assert taken("changed") != before
