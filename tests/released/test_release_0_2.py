"""What release 0.2.0 documented still works, and what it stored still opens.

That release wrote everything in `stored/0.2.0` but the recipe and its PTX. It must never be made
again. In the JSON reports, the folder that it ran in is spelt `/project`.
"""

import json
import shutil
from pathlib import Path

import pytest

from pytest_d4r.run.options import OPTIONS
from pytest_d4r.support.cache import BuildCache
from pytest_d4r.zluda.cache import Cache
from tests.helpers import D4R, contents, d4r, run, run_forked, run_pytest

HERE = Path(__file__).parent
CPU = "--d4r-device=cpu"
ROUNDED = "--d4r-capture=pack", "--d4r-ptx=rounded.ptx", CPU
NEW_OPTIONS = "suite wrap prune compile-only max-growth time races"
COMMANDS = """
    inspect extract capture pack unpack record compile cache zluda precompile doctor texture
    kernel-list compare merge known-failures bisect
"""
ZLUDA_BUILD = "8587eef4de0e87e37b898e445245b968"  # the digest of the build that filled the cache


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(HERE / "stored" / "0.2.0", tmp_path, dirs_exist_ok=True)


def test_every_option_and_command_is_still_there():
    assert set(NEW_OPTIONS.split()) <= {option.dashed for option in OPTIONS.values()}
    assert set(COMMANDS.split()) <= set(run(*D4R, "--help").expect(0).text.split())


def test_each_layout_replays():
    sources = "--d4r-capture=folder", "--d4r-capture=pack", "--d4r-capture=own"
    run_pytest(*sources, CPU).expect(0, "6 identical")


def test_a_pack_unpacks_to_the_files_that_it_did():
    d4r("unpack", "pack", "again").expect(0)
    assert contents(Path("own")).items() <= contents(Path("again")).items()


def test_envelopes_hold_and_an_update_leaves_them_as_they_are():
    before = contents(Path("envelopes"))
    words = *ROUNDED, "--d4r-snapshots=envelopes", "--d4r-strict"
    run_pytest(*words).expect(0, "2 within")
    run_pytest(*words, "--snapshot-update").expect(0, "2 within")
    assert contents(Path("envelopes")) == before


def test_known_failures_hold_and_can_be_made_from_an_old_report():
    run_pytest(*ROUNDED, "--d4r-known-failures=known.toml", "--d4r-strict").expect(0, "2 xfailed")
    d4r("known-failures", "report.json", "again.toml").expect(0, "2 added")
    run_pytest(*ROUNDED, "--d4r-known-failures=again.toml").expect(0, "2 xfailed")


def test_known_errors_open_and_hold_once_they_pin_where_the_fault_is():
    words = "--d4r-capture=pack", "--d4r-ptx=overrun.ptx", "--d4r-known-failures=known-errors.toml"
    run_forked(*words, CPU, "--d4r-json=new.json").expect(1, "2 failed", "`d4r known-failures`")
    d4r("known-failures", "new.json", "known-errors.toml").expect(0, "2 pinned")
    run_pytest(*words, CPU).expect(1, "2 xfailed", "none was compared")


def test_shards_merge_with_their_pictures():
    d4r("merge", "shard-1.json", "shard-2.json", "--html=all.html").expect(1, "2 regressed")
    page = Path("all.html").read_text()
    for shard in ("shard-1.json", "shard-2.json"):
        (pictures,) = json.loads(Path(shard).read_text())["pictures"]["kept"].values()
        assert max(json.dumps(pictures).split('"'), key=len) in page


def test_the_json_report_keeps_its_documented_keys_and_values():
    old = json.loads(Path("report.json").read_text())
    new = run_pytest(*ROUNDED).expect(1).report
    assert set(old) <= set(new)
    stable = """
        id kernel sequence profile state direction outcome verdict calls baseline_outputs movements
        baseline_kernel_seconds median_kernel_seconds target totals baseline_totals code
        baseline_compile_seconds
    """
    others = "test source rerun reasons notes pin is_edited compile_seconds kernel_seconds"
    for was, now in zip(old["results"], new["results"], strict=True):
        assert set(others.split()) <= set(now)
        for key in stable.split():
            assert now[key] == was[key]
        for old_output, new_output in zip(was["outputs"], now["outputs"], strict=True):
            assert old_output.items() <= new_output.items()


def test_the_files_that_it_marked_as_its_own_are_still_ours_to_replace():
    d4r("record", "scale.toml", "folder", "--device=cpu", "--replace").expect(0)
    run_pytest(*ROUNDED, "--d4r-work=work").expect(1)
    assert not list(Path("work").rglob("*.kept-*"))


def test_its_cache_is_served_and_can_be_cleared():
    files = BuildCache(Path("cache")).get(["scale"], make=pytest.fail)
    assert files == {"module.ptx": Path("scale.ptx").read_bytes()}
    d4r("cache", "clear", "--cache-dir=cache").expect(0)
    assert not contents(Path("cache/zluda"))
    assert not list(Path("cache").rglob("*.entry"))


def test_its_table_in_zludas_cache_still_says_which_build_made_a_row():
    cache = Cache(Path("zluda-cache"))
    (row,) = cache.rows()
    assert cache.rows_made_by(ZLUDA_BUILD, [row.key]) == [row]
    assert not cache.rows_made_by("another", [row.key])


def test_a_users_tests_find_every_name():
    shutil.copy(HERE / "calls_every_way.py", "test_user.py")
    run_pytest("test_user.py", "--d4r-capture=pack", CPU).expect(0, "6 passed", "2 identical")
    run_pytest("--d4r-capture=saved", CPU).expect(0, "1 identical")
