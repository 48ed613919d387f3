"""No edit, wherever it is made, gets old code from the cache."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_d4r.build.compilers import Source
from pytest_d4r.build.jit import Jit
from pytest_d4r.devices.protocol import DeviceInfo
from pytest_d4r.sources.recipe.recipe import read_recipe
from pytest_d4r.support.cache import BuildCache, Depends, Product
from tests.helpers import tool

OLD = "#define VALUE 1234\n"
NEW = "#define VALUE 5678\n"
KERNEL = '\nextern "C" __global__ void k(int* p) { *p = VALUE; }\n'
IF_THERE = '#if {}\n#include "new.h"\n#else\n' + OLD + "#endif"


def put(files):
    for name, text in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            path.unlink(missing_ok=True)
            path.symlink_to(text[3:])
        else:
            path.write_text(text)


@pytest.fixture
def build():
    """Gives the PTX, and whether it came from the cache."""

    def run(compiler, flags=(), passes=()):
        options = SimpleNamespace(
            compiler=str(compiler),
            arch="",
            ptx_version="",
            cache_dir=None,
            compile_timeout=0,
            show_commands=False,
        )
        source = Source(Path("src/k.cu").absolute(), flags=flags)
        before = stamps()
        ptx = Jit(options).build(source, passes, DeviceInfo("cpu", "")).module.ptx
        return ptx, stamps() == before != {}

    def stamps():
        return {path: path.stat().st_ino for path in BuildCache(None).folder.glob("*.entry")}

    return run


# The source's first lines, the other files, the flags, and the edit.
EDITS = {
    "through a linked folder": (
        '#include "inc/a.h"',
        {"lib/inc/a.h": '#include "../v.h"', "lib/v.h": OLD, "src/inc": "-> ../lib/inc"},
        (),
        {"lib/v.h": NEW},
    ),
    "a link turned": (
        '/* a */ # /* b */ inc\\\nlude "v.h"',
        {"a.h": OLD, "b.h": NEW, "src/v.h": "-> ../a.h"},
        (),
        {"src/v.h": "-> ../b.h"},
    ),
    "a header that was sought": (
        IF_THERE.format('__has_include("new.h")'),
        {},
        (),
        {"src/new.h": NEW},
    ),
    "a nearer header, named by a macro": (
        '#include "sub/a.h"',
        {"src/sub/a.h": "#define NAME(x) #x\n#include NAME(v.h)", "src/v.h": OLD},
        (),
        {"src/sub/v.h": NEW},
    ),
    "a folder that was missing": (
        "#include <deep/v.h>",
        {"late/deep/v.h": OLD},
        ("-Iearly", "-Ilate"),
        {"early/deep/v.h": NEW},
    ),
}
PLAIN_FOR_NVCC = (
    "through a linked folder",
    "a link turned",
)  # nvcc lists these as it does any header


@pytest.mark.parametrize(
    ("compiler", "name"),
    [("nvrtc", name) for name in EDITS] + [("nvcc", n) for n in EDITS if n not in PLAIN_FOR_NVCC],
)
def test_an_edit_is_seen_and_no_edit_is_a_hit(build, compiler, name):
    head, files, flags, edit = EDITS[name]
    put({"src/k.cu": head + KERNEL, **files})
    assert "1234" in build(compiler, flags)[0]
    put({"src/notes.txt": "no compiler looks for this"})
    assert build(compiler, flags)[1]
    put(edit)
    assert "5678" in build(compiler, flags)[0]


def test_a_search_by_a_computed_name_is_never_cached(build):
    put({"src/k.cu": '#define N "new.h"\n' + IF_THERE.format("__has_include(N)") + KERNEL})
    assert "1234" in build("nvrtc")[0]
    put({"src/new.h": NEW})
    assert "5678" in build("nvrtc")[0]


def test_a_precompiled_header_is_seen_through(build):
    put({"src/k.cu": "#include <v.h>" + KERNEL, "src/v.h": OLD})
    build("nvrtc")
    put({"src/k.cu": "#include <v.h>" + KERNEL + "\n"})
    assert "1234" in build("nvrtc")[0]
    put({"src/v.h": NEW})
    assert "5678" in build("nvrtc")[0]


def test_variables_files_of_options_and_the_host_compiler_count(build, monkeypatch):
    put({"src/k.cu": "#include <v.h>" + KERNEL, "a/v.h": OLD, "b/v.h": NEW, "options": "-DNONE"})
    flags = ("--options-file", "options")
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", "a")
    assert "1234" in build("nvcc", flags)[0]
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", "b")
    assert "5678" in build("nvcc", flags)[0]
    put({"options": "-isystem a"})
    assert "1234" in build("nvcc", flags)[0]
    put({"bin/gcc": f'#!/bin/sh\nexec {tool("gcc")} -isystem b "$@"\n'})
    Path("bin/gcc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    assert "5678" in build("nvcc", flags)[0]


@pytest.mark.parametrize(
    "meddle",
    [
        lambda: put({"one/v.h": NEW}),
        lambda: os.replace("two/v.h", "one/v.h"),
        lambda: os.unlink("one/v.h"),
        lambda: put({"link": "-> two"}),
        lambda: (os.rename("one", "gone"), os.rename("two", "one")),
        lambda: shutil.copy2("two/v.h", "nearer.h"),
    ],
)
def test_nothing_is_kept_of_a_build_whose_files_changed_under_it(meddle):
    def make():
        time.sleep(0.02)  # file times come from a coarse clock
        meddle()
        return Product({"": b"old"}, Depends(frozenset(["link/v.h"]), frozenset(["nearer.h"])))

    put({"one/v.h": OLD, "two/v.h": NEW, "link": "-> one"})
    BuildCache(None).get(["key"], make)
    assert BuildCache(None).get(["key"], lambda: Product({"": b"new"})) == {"": b"new"}


def test_a_python_pass_sees_all_that_it_imports_or_reads(build, monkeypatch):
    def rewritten():
        return build("nvrtc", passes=read_recipe(Path("src/r.toml"))[0].passes)[0]

    recipe = 'version = 1\nsource = "k.cu"\npasses = ["p.py:f"]\n'
    code = (
        "import os, pathlib\nfrom .lib.rules import A\nB = pathlib.Path('b').read_text()\n"
        "def f(text): return text.replace('1234', A + B + os.environ['C'])\n"
    )
    put({"src/r.toml": recipe + '[[launch]]\nkernel = "k"\ngrid = 1\nblock = 1\n'})
    put({"src/k.cu": OLD + KERNEL, "src/p.py": code, "src/lib/rules.py": "A = '11'", "b": "22"})
    monkeypatch.setenv("C", "33")
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    assert "112233" in rewritten()
    put({"src/lib/rules.py": "A = '44'", "b": "55"})
    monkeypatch.setenv("C", "66")
    assert "445566" in rewritten()
    assert not list(Path("src").rglob("__pycache__"))
