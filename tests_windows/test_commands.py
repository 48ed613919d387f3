"""The `d4r` command, and command lines that go through cmd."""

import json
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

from pytest_d4r.bisect.git import _run_in_shell
from pytest_d4r.support.processes import command_line, split_command
from tests import samples
from tests.helpers import d4r, run, run_pytest


def test_words_reach_a_program_unchanged_through_cmd():
    words = ["a b", "a&echo b", "%OS%", "%OS:W=x%", "50%", "^a^", "!OS!", "(a|b)", "<a>", "", "é"]
    words += ['a" & echo "b', "C:\\a b\\", 'a\\"b', "a,b;c=d", "%OS%%OS%", "%1 %~f0", '%"%']
    Path("echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    line = command_line([sys.executable, "-S", "echo.py", *words])
    assert json.loads(subprocess.check_output(line, shell=True)) == words


def test_a_typed_command_keeps_its_backslashes():
    words = split_command(r'"C:\Program Files\tool.exe" --log C:\temp\it' + "'s")
    assert words == [r"C:\Program Files\tool.exe", "--log", r"C:\temp\it's"]


def test_a_build_command_keeps_its_quotes():
    _run_in_shell(f'"{sys.executable}" -c "open(\'a b\', \'w\')" && echo "x y"> "c d"', Path.cwd())
    assert Path("a b").exists()
    assert Path("c d").read_text().strip() == '"x y"'


def test_precompile_fills_the_cache_and_a_rerun_compiles_nothing(right, monkeypatch):
    monkeypatch.setenv("DOUBLE_JOURNAL", "journal")
    comments = ["", "", "", "double: abort"]
    texts = [samples.numbered_module(*each) for each in enumerate(comments)]
    Path("a.dll").write_bytes(samples.library_of(texts))
    words = "precompile", f"--zluda={right}", "--cache-home=home", "--jobs=2", "a.dll"
    d4r(*words).expect(1, "3 compiled", "1 failed", "LLVM ERROR")
    with closing(sqlite3.connect("home/zluda/ComputeCache/zluda2.db")) as cache:
        assert cache.execute("select count(*) from modules").fetchall() == [(3,)]
    assert [path for path in Path("home/zluda/ComputeCache").iterdir() if path.is_dir()] == []
    Path("a.dll").write_bytes(samples.library_of(texts[:3]))
    d4r(*words).expect(0, "0 compiled, 3 cached")
    assert len(Path("journal").read_text().split()) == 4


def test_an_install_runs_and_is_removed(capture, right):
    with zipfile.ZipFile("zluda.zip", "w") as archive:
        archive.write(right, "zluda/nvcuda.dll")
        archive.writestr("zluda/32/nvcuda.dll", b"for 32-bit programs")
        archive.writestr("zluda/cublas.dll", b"replay does not load this")
    run("d4r", "zluda", "install", "--archive=zluda.zip").expect(0)
    (folder,) = Path("../data/zluda").glob("[!.]*")
    assert (folder / "cublas64_11.dll").read_bytes() == b"replay does not load this"
    run_pytest("--d4r-capture=capture", "--d4r-device=zluda").expect(0, "4 identical")
    d4r("zluda", "remove", folder.name).expect(0)
    assert not folder.exists()


def test_doctor_runs_a_kernel(right):
    checks = d4r("doctor", f"--zluda={right}", "--json").expect(0).report["checks"]
    assert any(each["state"] == "ok" and "gfx1201" in each["detail"] for each in checks)
