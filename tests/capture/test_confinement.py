"""A capture cannot reach outside itself."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from pytest_d4r.errors import InputError
from pytest_d4r.sources.capture.layouts import is_capture
from pytest_d4r.sources.capture.store import FolderStore
from pytest_d4r.sources.capture.zluda_trace import is_trace
from tests import samples
from tests.helpers import d4r, edit, run, run_pytest

LAUNCH = "replay/replay-000999-mix_kernel"
CPU = "--device=cpu"
LINKED = [
    f"{LAUNCH}/alloc-0.bin",
    LAUNCH,
    "dump",
    "modules",
    "modules/sample.ptx",
    "run",
    "d4r.toml",
]


def move_out(capture, name):
    Path("private").mkdir()
    shutil.move(capture / name, "private/moved")
    (capture / name).symlink_to(Path("private/moved").absolute())


@pytest.mark.parametrize("name", LINKED)
def test_no_command_follows_a_link_out(capture, name):
    move_out(capture, name)
    refusal = f"{name} is a link that leads outside the capture", "D4R_ALLOW_LINKS_INTO"
    d4r("record", capture, "out", CPU).expect(2, *refusal)
    d4r("pack", capture, "out").expect(2, *refusal)
    assert not Path("out").exists()


def test_a_link_out_fails_the_launch_that_needs_it(capture):
    move_out(capture, f"{LAUNCH}/alloc-0.bin")
    done = run_pytest("--d4r-capture=capture", "--d4r-device=cpu")
    assert done.expect(1, "leads outside the capture").failed == [999]


def test_the_user_allows_links_into_one_folder_and_no_other(capture, monkeypatch):
    move_out(capture, "modules")
    monkeypatch.setenv("D4R_ALLOW_LINKS_INTO", str(Path("priv").absolute()))
    d4r("pack", capture, "out").expect(2, "leads outside")
    monkeypatch.setenv("D4R_ALLOW_LINKS_INTO", os.pathsep.join(["other", "private"]))
    d4r("pack", capture, "out").expect(0)


def test_a_link_cannot_leave_by_way_of_another(capture):
    (capture / "up").symlink_to("..")
    (capture / "twice").symlink_to("up/secret")
    Path("secret").write_text("mine")
    with pytest.raises(InputError, match="leads outside"):
        FolderStore(capture).blob("twice")


@pytest.mark.parametrize("name", ["../private", "/private", "C:/private", "a\\\\..\\\\..\\\\b.ptx"])
def test_modules_cannot_be_named_outside(capture, name):
    edit(capture / "d4r.toml", "version = 1", f'version = 1\nmodules = ["{name}"]')
    d4r("record", capture, "out", CPU).expect(2, "outside the capture")
    d4r("pack", capture, "out").expect(2, "outside the capture")


@pytest.mark.parametrize(
    "name", ["d4r.toml", "run/run.log", "modules/sample.ptx", f"{LAUNCH}/manifest.txt"]
)
def test_a_pipe_in_a_capture_is_not_opened(capture, name):
    (capture / name).unlink()
    os.mkfifo(capture / name)
    d4r("record", capture, "out", CPU).expect(2, "is not a plain file")


def test_a_pipe_in_a_packs_place_is_not_opened():
    Path("bug").mkdir()
    os.mkfifo("bug/capture.d4rpack")
    d4r("inspect", "bug").expect(2, "capture.d4rpack")


def test_a_folder_of_links_to_captures_works_and_none_takes_a_report(capture):
    d4r("pack", capture, "packed").expect(0)
    Path("all/second").mkdir(parents=True)
    Path("all/first").symlink_to(capture)
    Path("all/second/capture.d4rpack").symlink_to("../../packed/capture.d4rpack")
    words = "--d4r-capture=all", "--d4r-device=cpu"
    run_pytest(*words).expect(0, "8 identical")
    run_pytest(*words, "--d4r-html=all/first/out.html").expect(4, "lies in the input")


def test_a_trace_cannot_link_to_a_module_outside():
    Path("trace").mkdir()
    Path("trace/log.txt").touch()
    Path("private.ptx").write_text(samples.MODULE)
    Path("trace/module_0001_01.ptx").symlink_to("../private.ptx")
    with pytest.raises(InputError, match="leads outside"):
        is_trace(Path("trace"))


def test_only_a_captures_own_folder_is_a_capture(capture):
    samples.write_windows("windows")
    d4r("record", capture, "packed", CPU, "--pack").expect(0)
    d4r("unpack", "packed", "own").expect(0)
    Path("rocket/launches/1-apollo").mkdir(parents=True)
    Path("rocket/replay-1-apollo.zip").touch()
    assert all(is_capture(Path(name)) for name in (capture, "windows", "packed", "own"))
    others = ".", "rocket", "absent", "windows.ptx", capture / LAUNCH
    assert not any(is_capture(Path(name)) for name in others)


def test_telling_a_capture_loads_no_numpy():
    code = "import sys, pytest_d4r.sources.capture.layouts; sys.exit('numpy' in sys.modules)"
    run(sys.executable, "-c", code).expect(0)
