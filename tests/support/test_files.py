import os
import threading
from pathlib import Path

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.support import files
from pytest_d4r.support.files import safe_name, staged_folder, write_atomic, write_output
from pytest_d4r.support.outputs import refuse_inside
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


@pytest.mark.parametrize("write", [write_atomic, write_output])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("file/a", "file is not a folder"),
        ("file/a/b", "file is not a folder"),
        ("folder", "Is a directory"),
        (".", "cannot write"),
        ("a\0b", "null"),
        ("x" * 300, "too long"),
    ],
)
def test_a_place_that_takes_no_file_is_named(write, name, words):
    Path("file").write_text("mine")
    Path("folder").mkdir()
    with pytest.raises(UsageError, match=words):
        write(Path(name), "new")
    assert contents(Path()) == {Path("file"): b"mine"}


def test_an_output_keeps_its_link_and_its_mode():
    Path("real").write_text("old")
    Path("real").chmod(0o600)
    Path("link").symlink_to("real")
    Path("dangling").symlink_to("later/file")
    write_output(Path("link"), "new")
    write_output(Path("dangling"), "first")
    assert Path("link").is_symlink()
    assert Path("real").read_text() == "new"
    assert Path("real").stat().st_mode & 0o777 == 0o600
    assert Path("later/file").read_text() == "first"


def test_an_output_goes_through_a_pipe():
    os.mkfifo("pipe")
    data = bytes(range(256)) * 4096  # more than a pipe holds
    read = []
    reader = threading.Thread(target=lambda: read.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    write_output(Path("pipe"), data)
    reader.join()
    assert read == [data]
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("is_open", [False, True])
def test_a_pipe_that_nobody_reads_is_an_error(monkeypatch, request, is_open):
    monkeypatch.setattr(files, "PIPE_PATIENCE", 0.05)
    os.mkfifo("pipe")
    if is_open:
        descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
        request.addfinalizer(lambda: os.close(descriptor))
    with pytest.raises(UsageError, match="nothing read from it"):
        write_output(Path("pipe"), bytes(1 << 20))


def test_an_output_that_is_our_own_log_is_added_to_it():
    saved = os.dup(1)
    with open("log", "wb", buffering=0) as log:
        os.dup2(log.fileno(), 1)
        try:
            log.write(b"before ")
            write_output(Path("log"), "report")
            log.write(b" after")
        finally:
            os.dup2(saved, 1)
            os.close(saved)
    assert Path("log").read_text() == "before report after"


@pytest.mark.parametrize("output", ["in", "in/new/a", "link/a", "out/../in/a", "file", "hard"])
def test_an_output_in_an_input_is_refused(output):
    Path("in").mkdir()
    Path("file").touch()
    Path("link").symlink_to("in")
    Path("hard").hardlink_to("file")
    inputs = [Path("in"), Path("file")]
    refuse_inside(Path("in-2/a"), inputs, "--d4r-json")
    with pytest.raises(UsageError, match=r"--d4r-json: .* the input"):
        refuse_inside(Path(output), inputs, "--d4r-json")


def test_a_folder_is_back_in_place_after_a_stop_between_the_renames(monkeypatch):
    def stop_at_the_new_one(source, target, real=os.replace):
        if str(source).endswith(".partial"):
            assert Path(".folder.kept-1/old").exists()  # where a kill would leave it
            raise KeyboardInterrupt
        real(source, target)

    Path("folder").mkdir()
    Path("folder/old").touch()
    monkeypatch.setattr(os, "replace", stop_at_the_new_one)
    with pytest.raises(KeyboardInterrupt), staged_folder(Path("folder")) as staged:
        (staged / "new").touch()
    assert list(contents(Path())) == [Path("folder/old")]
