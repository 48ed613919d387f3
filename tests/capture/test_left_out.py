"""No launch under a path that was named is passed over in silence."""

import shutil
from pathlib import Path

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.run.cases import Inputs
from pytest_d4r.run.options import Options
from pytest_d4r.run.selection import find_cases
from pytest_d4r.sources.capture.folder import find_captures
from pytest_d4r.sources.pack.writer import PackWriter
from tests import samples
from tests.helpers import d4r

PACK = "capture.d4rpack"
LAUNCH = "replay/replay-000998-blend_kernel"


def remarks(*paths):
    settings = Options(capture=tuple(Path(each).absolute() for each in paths))
    found = find_cases(Inputs(settings))
    return [line.replace(f"{Path.cwd()}/", "") for line in (*found.unread, *found.remarks)]


@pytest.fixture
def pack(capture):
    d4r("pack", "capture", "packed").expect(0)
    return Path("packed", PACK)


@pytest.mark.parametrize("named", [".", "capture", f"capture/{PACK}", f"capture/{LAUNCH}"])
def test_launches_beside_a_pack_are_refused_however_they_are_named(pack, named):
    shutil.copy(pack, "capture")
    with pytest.raises(D4rError, match="beside it, 4 loose launches"):
        find_captures(Path(named).absolute())


def test_no_command_reads_half_of_a_folder(pack):
    shutil.copytree("capture", "both")
    shutil.copy(pack, "both")
    for words in (["inspect", "both"], ["compare", "capture", "both"], ["pack", "both", "new"]):
        d4r(*words).expect(2, "loose launches")
    Path("packed/alloc-0.bin").touch()
    d4r("compare", "capture", "packed").expect(2, "beside it, loose outputs")


def test_an_empty_or_missing_pack_hides_nothing(capture):
    shutil.copytree(capture, "other")
    with PackWriter(Path("other", PACK)) as writer:
        writer.write("d4r.toml", b"")
    with pytest.raises(D4rError, match="4 loose launches"):
        remarks(".")
    shutil.rmtree("other/replay")
    assert remarks(".")[0].startswith("other is not replayed: its pack is empty")
    Path("other", PACK).unlink()
    Path("other", PACK).symlink_to("never-fetched")
    with pytest.raises(D4rError, match="cannot read"):
        remarks(".")


def test_two_launches_of_one_name_are_refused(capture):
    shutil.copytree(capture / LAUNCH, capture / Path(LAUNCH).name)
    with pytest.raises(D4rError, match=r"launch 998 \(blend_kernel\) twice"):
        find_captures(capture)


def test_a_launch_that_lost_all_its_files_is_still_a_launch(capture):
    d4r("record", "capture", "packed", "--device=cpu", "--pack").expect(0)
    d4r("unpack", "packed", "loose").expect(0)
    folders = sorted(Path("loose/launches").iterdir())
    shutil.rmtree(folders[0])
    folders[0].mkdir()
    ((_, entries),) = find_captures(Path("loose"))
    assert len(entries) == len(folders)


def test_what_the_search_passes_over_is_named(pack):
    for place in ("all/first", "all/first/inner", "all/a/b/c/deep", "all/.hidden"):
        samples.write_bridge(Path(place))
    shutil.copytree("capture/dump", "all/outputs/dump")
    shutil.copy(pack, "all/renamed.d4rpack")
    Path("all/unfetched").symlink_to("nowhere")
    Path("all/first/loop").symlink_to(".")
    named = {line.partition(" is not replayed")[0] for line in remarks("all")}
    others = {"all/a/b/c/deep", "all/outputs", "all/renamed.d4rpack", "all/unfetched"}
    assert named == {"all/first/inner", *others}
    assert len(remarks("all", "all/first/inner")) == len(others)


@pytest.mark.parametrize("named", ["capture", "capture/replay", f"capture/{LAUNCH}", "packed", "."])
def test_a_plain_capture_gets_no_remark(pack, named):
    assert remarks(named) == []


def test_facts_beside_a_pack_are_said_to_be_unread(pack):
    Path("packed/d4r.toml").touch()
    (remark,) = remarks("packed")
    assert remark.startswith("packed/d4r.toml is not read")
