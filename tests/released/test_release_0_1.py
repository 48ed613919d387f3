"""What release 0.1.0 documented still works, and what it stored still opens.

That release wrote the captures, envelopes, known failures and report in `stored/0.1.0`, from the
recipe beside them. They must never be made again.
"""

import json
import shutil
from pathlib import Path

import pytest

from pytest_d4r.run.options import OPTIONS
from tests.helpers import contents, d4r, run_forked, run_pytest

HERE = Path(__file__).parent
CPU = "--d4r-device=cpu"
ROUNDED = "--d4r-capture=folder", "--d4r-ptx=rounded.ptx", CPU
RELEASED_OPTIONS = """
    capture recipe kernel frame shard device zluda install rocm switches cache-home dll jobs timeout
    compile-timeout modules ptx facts tex zero-stand-ins pad ignore work snapshots strict psnr-floor
    force-update compiler arch ptx-version cache-dir show-commands texture native against
    max-slowdown repeat known-failures json markdown html
"""


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(HERE / "stored" / "0.1.0", tmp_path, dirs_exist_ok=True)


def test_every_option_is_still_there():
    assert set(RELEASED_OPTIONS.split()) <= {option.dashed for option in OPTIONS.values()}


def test_a_folder_a_pack_and_a_recipe_replay():
    sources = "--d4r-capture=folder", "--d4r-capture=pack", "--d4r-recipe=scale.toml"
    run_pytest(*sources, CPU).expect(0, "6 identical")


def test_envelopes_hold_and_an_update_leaves_them_as_they_are():
    before = contents(Path("envelopes"))
    words = *ROUNDED, "--d4r-snapshots=envelopes", "--d4r-strict"
    run_pytest(*words).expect(0, "2 within")
    run_pytest(*words, "--snapshot-update").expect(0, "2 within")
    assert contents(Path("envelopes")) == before


@pytest.mark.parametrize("name", ["known.toml", "again.toml"])
def test_known_failures_open_and_hold_once_they_are_pinned(name):
    d4r("known-failures", "report.json", "again.toml").expect(0, "2 added")
    words = *ROUNDED, f"--d4r-known-failures={name}"
    run_forked(*words, "--d4r-json=new.json").expect(1, "2 failed", "pins no error and no limits")
    d4r("known-failures", "new.json", name).expect(0, "2 pinned")
    run_pytest(*words).expect(0, "2 xfailed")


def test_the_json_report_keeps_its_keys_and_values():
    old = json.loads(Path("report.json").read_text())
    new = run_pytest(*ROUNDED).expect(1).report
    assert set(old) <= set(new)
    for key in ("version", "complete", "exit_status", "problems", "counts"):
        assert new[key] == old[key]
    for was, now in zip(old["results"], new["results"], strict=True):
        assert set(was) <= set(now)
        for key in ("id", "kernel", "sequence", "profile", "state", "direction", "outcome"):
            assert now[key] == was[key]
        for old_output, new_output in zip(was["outputs"], now["outputs"], strict=True):
            assert old_output.items() <= new_output.items()


def test_a_users_tests_find_every_fixture_and_attribute(zluda):
    shutil.copy(HERE / "uses_every_fixture.py", "test_user.py")
    words = "test_user.py", "--d4r-capture=folder", f"--d4r-zluda={zluda}"
    run_pytest(*words, "-k", "not native").expect(0, "11 passed")
    Path("native").mkdir()
    Path("native/other.hsaco").touch()
    words = "test_user.py::test_native_textures", "--d4r-native=native", "-od4r_capture=folder"
    run_forked(*words).expect(0, "1 passed")


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="`[tool.pytest]` came with pytest 9")
def test_the_ini_twins_take_the_types_that_they_took():
    Path("pyproject.toml").write_text(
        '[tool.pytest]\nd4r_capture = ["folder"]\nd4r_kernel = "scale"\nd4r_frame = "2"\n'
        'd4r_device = "cpu"\nd4r_strict = true\nd4r_timeout = 30.0\nd4r_repeat = 1\n'
    )
    assert run_pytest().expect(0).states == {2: "identical"}


def test_a_recording_is_in_the_bridge_layout():
    d4r("record", "folder", "again", "--device=cpu").expect(0)
    assert len(list(Path("again").glob("replay/*/manifest.txt"))) == 2
    assert Path("again/run/run.log").is_file()
    assert Path("again/modules/module-0000.ptx").is_file()
    run_pytest("--d4r-capture=again", "--d4r-device=cpu").expect(0, "2 identical")
