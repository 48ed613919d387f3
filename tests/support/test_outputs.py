import json
from pathlib import Path

import pytest

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.support import outputs
from pytest_d4r.support.outputs import MARKER, OwnedFolder, is_cache, mark_cache
from tests.helpers import contents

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
