import json
from pathlib import Path

import pytest

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.report.files import report_outputs
from pytest_d4r.support import outputs
from pytest_d4r.support.outputs import MARKER, OwnedFolder, is_cache, mark_cache
from tests import samples
from tests.helpers import contents, d4r

OUT = Path("out")


def test_only_what_we_wrote_and_nobody_changed_is_overwritten():
    OwnedFolder(OUT).write({"a": b"1", "sub/b": b"1"})
    OwnedFolder(OUT).write({"a": b"2"})
    (OUT / "sub/b").write_text("edited")
    (OUT / "c").write_text("mine")
    before = contents(OUT)
    assert before[Path("a")] == b"2"
    with pytest.raises(UsageError, match=r"changed since: c, sub/b\."):
        OwnedFolder(OUT).write({"a": b"3", "sub/b": b"3", "c": b"3"})
    assert contents(OUT) == before


def test_a_write_that_was_cut_short_can_be_done_again(monkeypatch):
    def stop_at_b(path, data, write=outputs.write_atomic):
        if path.name == "b":
            raise KeyboardInterrupt
        write(path, data)

    OwnedFolder(OUT).write({"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_atomic", stop_at_b)
        with pytest.raises(KeyboardInterrupt):
            OwnedFolder(OUT).write({"a": b"2", "b": b"2"})
    assert OwnedFolder(OUT).foreign() == []


def test_removing_leaves_what_is_not_ours():
    OwnedFolder(OUT).write({"a": b"1", "gone/b": b"1", "moved/c": b"1", "d": b"1"})
    (OUT / "d").write_text("edited")
    (OUT / "moved").rename("elsewhere")
    (OUT / "moved").symlink_to("../elsewhere")
    assert OwnedFolder(OUT).remove() == ["d", "moved"]
    assert sorted(path.name for path in OUT.iterdir()) == ["d", "moved"]
    assert Path("elsewhere/c").exists()


def test_a_marker_from_a_newer_release_is_refused():
    OUT.mkdir()
    (OUT / MARKER).write_text(json.dumps({"version": 2, "files": {}}))
    with pytest.raises(InputError, match="Upgrade pytest-d4r"):
        OwnedFolder(OUT)


def test_a_link_to_a_cache_entry_is_not_one():
    Path("link").symlink_to(mark_cache(OUT))
    assert [is_cache(Path(name)) for name in ("out", "link", ".")] == [True, False, False]


@pytest.mark.parametrize("option", ["--json", "--html", "--markdown"])
def test_merge_never_replaces_a_shard(option):
    shard = json.dumps({"version": 1, "pytest_d4r": "0.2.0", "shard": {"number": 1}})
    for name in ("1.json", "2.json"):
        Path(name).write_text(shard)
    d4r("merge", option, "1.json", "2.json").expect(2, "1.json, which is a shard's report")
    assert Path("1.json").read_text() == shard


def test_a_report_of_another_format_is_kept():
    Path("out").write_text("### d4r passed")
    (remark,) = outputs.claim(report_outputs({"json": Path("out")}), [])
    assert ".out.kept-1" in remark
    assert Path(".out.kept-1").read_text() == "### d4r passed"


def test_compile_replaces_its_own_output_and_keeps_one_that_was_edited():
    def compile_module(number):
        Path("in.ptx").write_text(samples.numbered_module(number))
        return d4r("compile", "in.ptx", "-o", "out.ptx").expect(0).text

    assert "kept" not in compile_module(1) + compile_module(2)
    Path("out.ptx").write_text("edited")
    assert "kept" in compile_module(3)
    assert Path(".out.ptx.kept-1").read_text() == "edited"
    assert "kernel_3" in Path("out.ptx").read_text()
