"""`d4r pack` and `d4r unpack`, as a user runs them."""

import os
import shutil
from pathlib import Path

import pytest

from pytest_d4r.sources.pack.writer import PackWriter
from tests import samples
from tests.helpers import ROOT, contents, d4r, flip_bit, run_pytest

PACK = Path("packed/capture.d4rpack")


def tree(folder):
    return contents(folder), sorted(path.relative_to(folder) for path in folder.rglob("*"))


def test_unpacking_gives_the_same_files_back(capture):
    (capture / "notes" / "empty").mkdir(parents=True)
    (capture / "notes" / ".häßlich").write_bytes(b"")
    (capture / "long.bin").write_bytes(os.urandom(1_100_000))
    os.link(capture / "long.bin", capture / "twin.bin")
    before = tree(capture)
    d4r("pack", capture, "packed").expect(0, "packed 4 launches")
    d4r("unpack", "packed", "back").expect(0, f"unpacked {len(before[0])} files")
    assert tree(Path("back")) == tree(capture) == before
    d4r("pack", "back", "again").expect(0)
    assert contents(Path("again")) == contents(PACK.parent)


def test_a_pack_of_version_1_is_unpacked_and_brought_up_to_date():
    released = ROOT / "tests" / "capture" / "released"
    d4r("unpack", released / "pack" / PACK.name, "old").expect(0)
    d4r("pack", released / "pack", "packed").expect(0)
    shutil.move(PACK, "renamed.bin")
    d4r("unpack", "renamed.bin", "new").expect(0)
    assert Path("renamed.bin").read_bytes().startswith(b"d4rpack\n\2\0\0\0")
    assert contents(Path("new")) == contents(Path("old"))
    assert contents(Path("old/dump")) == contents(released / "folder" / "dump")


def test_a_damaged_block_fails_only_the_launch_that_needs_it(capture):
    (capture / "replay" / "replay-000005-cut_off").mkdir()
    d4r("pack", capture, "packed").expect(0)
    # Random floats may be stored as they are, or not. The frame is found either way.
    with PackWriter(Path("probe")) as probe:
        probe.write("x", samples.dump(capture, 999, 8).read_bytes())
        frame = Path("probe").read_bytes()[60:]
    flip_bit(PACK, PACK.read_bytes().index(frame) + len(frame) // 2)
    done = run_pytest("--d4r-capture=packed", "--d4r-device=cpu")
    done.expect(1, "arg008-texture-8x4x1-fmt32.bin is damaged", "does not match its checksum")
    assert done.failed == [5, 999]
    assert [done.states[each] for each in (998, 1000, 1001)] == ["identical"] * 3
    d4r("unpack", "packed", "back").expect(2, "is damaged")
    d4r("pack", "packed", "again").expect(2, "is damaged")
    assert not {"back", "again"} & set(os.listdir())


@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_nothing_of_the_users_is_replaced(capture, command):
    d4r("pack", capture, "packed").expect(0)
    source = capture if command == "pack" else PACK.parent
    Path("used").mkdir()
    Path("used/.mine").write_text("mine")
    before = tree(Path())
    d4r(command, source, "used").expect(2, "is not empty")
    d4r(command, source, "used/.mine").expect(2, "is a file")
    d4r(command, source, source / "new").expect(2, "stays as it is")
    d4r(command, source, ".").expect(2, "stays as it is")
    assert tree(Path()) == before


def test_a_file_that_comes_while_packing_stays(capture, monkeypatch):
    def commit(writer, real=PackWriter.commit):
        Path("packed/notes.txt").write_text("mine")
        real(writer)

    PACK.parent.mkdir()
    monkeypatch.setattr(PackWriter, "commit", commit)
    d4r("pack", capture, "packed").expect(2, "is not empty")
    assert os.listdir("packed") == ["notes.txt"]


def test_a_pack_of_an_edited_recording_is_not_deleted_by_a_new_recording(capture):
    d4r("record", capture, "recorded", "--device=cpu").expect(0)
    Path("recorded/notes.txt").write_text("mine")
    d4r("pack", "recorded", "packed").expect(0)
    before = contents(PACK.parent)
    d4r("record", capture, "packed", "--device=cpu", "--replace").expect(0, ".packed.kept-1")
    assert contents(Path(".packed.kept-1")) == before


def test_links_are_followed_and_named_if_they_lead_out(capture):
    shutil.move(capture / "modules", "elsewhere")
    (capture / "modules").symlink_to(Path("elsewhere").absolute())
    d4r("pack", capture, "packed").expect(0, "modules leads out of the capture")
    d4r("unpack", PACK, "back").expect(0)
    assert Path("back/modules/sample.ptx").read_text() == samples.MODULE


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda path: path.symlink_to(path.parent), "a link to a folder that holds it"),
        (lambda path: path.symlink_to("nowhere"), "a link that leads nowhere"),
        (os.mkfifo, "is not a plain file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
        (lambda path: path.with_name("a\\b").touch(), "Rename it"),
    ],
)
def test_what_cannot_be_packed_is_named(capture, make, phrase):
    make(capture / "odd")
    d4r("pack", capture, "packed").expect(2, phrase)
    assert os.listdir() == ["capture"]


def test_the_wrong_source_is_named(capture):
    samples.write_bridge("second")
    d4r("pack", ".", "../packed").expect(2, "holds 2 captures")
    d4r("pack", capture / "replay/replay-000999-mix_kernel", "packed").expect(2, "is one launch")
    d4r("unpack", capture, "back").expect(2, "is not a pack")
    d4r("unpack", "absent", "back").expect(2, "does not exist")
    d4r("unpack", capture / "d4r.toml", "back").expect(2, "is damaged")


def test_a_pack_that_would_fill_the_disk_is_not_unpacked(capture, monkeypatch):
    d4r("pack", capture, "packed").expect(0)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    d4r("unpack", PACK, "back").expect(2, "has room for 1,000")
