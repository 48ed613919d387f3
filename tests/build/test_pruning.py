import shutil
import sys
from pathlib import Path

import pytest

from pytest_d4r.intercept import program
from pytest_d4r.support import cache
from pytest_d4r.support.cache import BuildCache, Product
from pytest_d4r.support.outputs import mark_cache
from tests.helpers import contents, d4r

RELEASED = Path(__file__).with_name("released") / "builds-v1"
CACHE = Path("shared")
LIKE_OURS = (
    "runs/202612251140/report.html",
    "zluda/5e717459179d/libnvcuda.so",
    "logs/20261225114000.json",
    f"builds-v2/{'0' * 32}.entry",
    "bisect/.0123456789ab.partial",
)


def fill():
    for name in LIKE_OURS:
        (CACHE / name).parent.mkdir(parents=True, exist_ok=True)
        (CACHE / name).write_text("mine")


def test_clearing_takes_what_is_marked_or_sealed_and_nothing_else():
    fill()
    Path("elsewhere").mkdir()
    Path("elsewhere/file").touch()
    BuildCache(CACHE).get(["key"], lambda: Product({}))
    (mark_cache(CACHE / "zluda" / "ours") / "link").symlink_to(Path("elsewhere").absolute())
    shutil.copytree(RELEASED, CACHE / "builds-v1")
    d4r("cache", "clear", f"--cache-dir={CACHE}").expect(0, "removed 3 entries", "never removed")
    left = {name.as_posix() for name in contents(CACHE) if name.suffix != ".lock"}
    assert left == set(LIKE_OURS)
    assert Path("elsewhere/file").exists()


def test_the_first_releases_unmarked_entries_go_only_from_our_own_folder(monkeypatch):
    fill()
    (CACHE / "runs" / "notes.txt").touch()
    monkeypatch.setattr(cache, "default_cache_root", CACHE.absolute)
    d4r("cache", "clear", f"--cache-dir={CACHE}").expect(0, "removed 5 entries")
    assert list(contents(CACHE)) == [Path("runs/notes.txt")]


@pytest.mark.skipif(sys.platform != "linux", reason="`d4r capture` runs only on Linux")
def test_the_capture_library_is_listed_and_removed_but_not_its_lookalikes(monkeypatch):
    monkeypatch.setattr(program, "INSTALLED", Path("nothing installed"))
    monkeypatch.setattr(cache, "default_cache_root", CACHE.absolute)
    built = program.hook_library(CACHE)
    lookalikes = {
        "copy.so": built.read_bytes(),
        "0123456789ab.so": b"mine",
        f"d4r_{'0' * 16}-x86_64.so": built.read_bytes(),
        built.name.replace(".so", "_notes.so"): built.name.encode(),
    }
    for name, data in lookalikes.items():
        built.with_name(name).write_bytes(data)
    option = f"--cache-dir={CACHE}"
    d4r("cache", "prune", option).expect(0, "removed 0 entries", "capture libraries: 1,")
    d4r("cache", "clear", option).expect(0, "removed 1 entry")
    assert {path.name for path in built.parent.iterdir()} == set(lookalikes)


def test_an_entry_of_the_first_release_is_never_served():
    BuildCache(CACHE).get(["key"], lambda: Product({}))
    (new,) = CACHE.rglob("*.entry")
    (old,) = shutil.copytree(RELEASED, CACHE / "builds-v1").iterdir()
    old.rename(old.with_name(new.name))
    new.unlink()
    assert BuildCache(CACHE).get(["key"], lambda: Product({"": b"new"})) == {"": b"new"}


def test_a_limit_that_is_no_amount_removes_nothing():
    BuildCache(None).get(["key"], lambda: Product({}))
    d4r("cache", "prune", "--days=-1").expect(2, "0 or more")
    d4r("cache").expect(0, "builds: 1")
