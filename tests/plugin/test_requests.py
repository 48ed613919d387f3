"""A run does what it was asked, or fails: whatever the ini file and the user's tests select."""

import json
import os
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.run.destinations import INPUT_OPTIONS, claim_outputs
from pytest_d4r.run.options import OPTIONS, Options, anchor
from pytest_d4r.support.outputs import Output
from tests import samples
from tests.helpers import DENOISER, contents, d4r, flip_bit, run_forked, run_pytest

CAPTURE = "--d4r-capture=capture"
CPU = "--d4r-device=cpu"
INI = "[pytest]\ntestpaths = tests\nd4r_capture = capture\n"


@pytest.fixture
def project(capture):
    """Its ini file names a capture that none of its tests uses."""
    Path("pytest.ini").write_text(INI)
    Path("tests").mkdir()
    Path("tests/test_other.py").write_text("def test_other():\n    pass\n")


def write_test(body, marks=""):
    Path("tests/test_own.py").write_text(f"import pytest\n{marks}\n{body}\n")


def wrong_module():
    return samples.edited_module("add.rn.f32", "sub.rn.f32")


def test_a_run_that_leaves_the_ini_files_capture_out_says_so_in_its_report_too(project):
    Path("pytest.ini").write_text(f"{INI}d4r_markdown = out.md\n")
    Path("out.md").write_text("d4r passed, last week")
    run_forked().expect(0, "1 passed", "from the ini file, was left out")
    assert "d4r did not run" in Path("out.md").read_text()


def test_a_gate_judges_the_launches_that_the_users_tests_do_not(project):
    gate = CPU, wrong_module(), "--d4r-against=cpu"
    assert run_pytest(*gate).expect(1).failed == [998, 1001]
    test = "def test_it(d4r_replay, d4r_tolerance):\n    assert d4r_replay == d4r_tolerance"
    write_test(test, '@pytest.mark.d4r(kernel="mix*")')
    assert run_pytest("tests", *gate).expect(1, "2 failed, 3 passed").failed == [998, 1001]


@pytest.mark.parametrize(
    ("marks", "line", "phrase"),
    [
        ("@pytest.mark.xfail", "assert d4r_replay == d4r_tolerance", "although their tests"),
        ("", "d4r_replay == d4r_tolerance", "although their tests did not"),
        ("", "assert d4r_replay.launch.sequence == 998 or d4r_replay == d4r_tolerance", "tests"),
    ],
)
def test_no_test_can_overrule_or_dodge_a_gate(project, marks, line, phrase):
    write_test(f"def test_it(d4r_replay, d4r_tolerance):\n    {line}", marks)
    words = CPU, wrong_module(), "--d4r-against=cpu", "--d4r-frame=1"
    done = run_pytest("tests", *words).expect(1, phrase)
    assert "FAILED tests/" not in done.text


def test_a_run_that_was_asked_for_launches_and_selects_none_fails(project):
    run_pytest("tests", CPU).expect(1, "none was compared")
    run_forked("tests", CPU).expect(1, "no selected test uses pytest-d4r")


def test_a_test_that_ends_the_run_with_success_does_not_make_it_pass(project):
    write_test("def test_it(d4r_launch):\n    pytest.exit('enough', returncode=0)")
    assert not run_pytest(CPU).expect(1, "stopped before its end").report["complete"]


def test_a_users_own_failure_is_the_reason_in_the_report(project):
    write_test("def test_it(d4r_replay):\n    assert d4r_replay.kernel_seconds < 0, 'too slow'")
    (result,) = run_pytest(CPU, "--d4r-frame=2").expect(1).report["results"]
    assert "too slow" in result["reasons"][0]


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["-od4r_device=cpu", "--d4r-zluda=anywhere"], "--d4r-zluda would have no effect"),
        ([CPU, "-od4r_zluda=anywhere"], "--d4r-zluda would have no effect"),
        ([CPU, "--d4r-switches=D4R_ZLUDA_WMMA=1"], "--d4r-switches would have no effect"),
        ([CPU, "--d4r-wrap=gdb"], "--d4r-wrap would have no effect"),
        ([CPU, "--d4r-against="], "Is a shell variable unset?"),
        ([CPU, "--d4r-against=missing.ptx"], "cannot read missing.ptx"),
        ([CPU, "--d4r-frame=1", "--d4r-frame=2"], "It takes one"),
        ([CPU, "--d4r-force-update"], "without --snapshot-update"),
    ],
)
def test_an_option_with_no_effect_is_wrong_use_and_leaves_no_old_report(capture, words, phrase):
    Path("out.md").write_text("d4r passed, last week")
    run_forked(CAPTURE, "--d4r-markdown=out.md", *words).expect(4, phrase)
    assert "d4r passed" not in Path("out.md").read_text()


def test_kernels_repeat_and_take_patterns(capture):
    done = run_pytest(CAPTURE, CPU, "--d4r-kernel=*wallaby", "--d4r-kernel=blend")
    assert list(done.expect(0).states) == [998, 1000, 1001]


def test_a_launch_that_is_lost_with_its_worker_is_an_error_in_every_report(capture):
    Path("conftest.py").write_text(
        "import os\ndef pytest_runtest_call(item):\n"
        "    if '000999' in item.nodeid:\n        os._exit(9)\n"
    )
    reports = "--d4r-markdown=out.md", "--d4r-html=out.html", "--d4r-shard=1/1"
    done = run_pytest(CAPTURE, CPU, "-n1", "-pconftest", "-opythonpath=.", *reports).expect(1)
    assert done.states == {998: "identical", 999: "error", 1000: "identical", 1001: "identical"}
    for report in ("out.md", "out.html"):
        assert "the launch was lost" in Path(report).read_text()


@pytest.mark.parametrize(
    "words",
    [
        ["--d4r-html=capture/d4r.toml"],
        ["--d4r-work=link/work"],
        ["--d4r-snapshots=capture/envelopes", "--snapshot-update"],
        ["--d4r-ptx=edited.ptx", "--d4r-markdown=edited.ptx"],
    ],
)
def test_nothing_is_written_inside_an_input(capture, words):
    Path("link").symlink_to("capture")
    wrong_module()
    before = contents(capture), Path("edited.ptx").read_text()
    run_forked(CAPTURE, CPU, *words).expect(4)
    assert (contents(capture), Path("edited.ptx").read_text()) == before


def test_no_report_replaces_a_file_that_any_option_names(capture):
    d4r("record", "capture", "packed", "--device=cpu", "--pack").expect(0)
    d4r("unpack", "packed", "own").expect(0)
    Path("native").mkdir()
    named = {"against": "old.hpp", "zluda": "libcuda", "install": "zluda.zip", "compiler": "cc"}
    for name in (*named.values(), "native/k.hsaco"):
        Path(name).write_text("mine")
    cases = [
        *(({option: name}, name) for option, name in named.items()),
        ({"native": "native"}, "native/k.hsaco"),
        ({"capture": ["own/launches"]}, "own/out.json"),
        ({"capture": ["own/launches/000998-blend_kernel"]}, "own/out.json"),
        ({"suite": ["denoiser"]}, DENOISER / "out.json"),
    ]
    for given, output in cases:
        assert set(given) <= set(INPUT_OPTIONS)
        plain = {name: anchor(OPTIONS[name], value, Path.cwd()) for name, value in given.items()}
        settings = Options.from_plain(Path.cwd(), plain)
        with pytest.raises(UsageError, match="which stays as it is"):
            claim_outputs([Output("--junitxml", Path(output).absolute())], settings)
    run_forked(CAPTURE, CPU, "--junitxml=old.hpp").expect(4, "would replace")
    assert Path("old.hpp").read_text() == "mine"


def test_a_merge_says_what_its_shards_left_out_and_why_it_fails(project):
    write_test("def test_it(d4r_replay):\n    pass\ndef test_plain():\n    assert False")
    run_forked(CPU, "--d4r-frame=2", "--d4r-shard=1/1", "--d4r-json=1.json").expect(1)
    d4r("merge", "1.json").expect(1, "for another reason")
    Path("capture/old.d4rpack").touch()
    run_forked(CPU, "--d4r-frame=2", "--d4r-shard=1/1", "--d4r-json=1.json").expect(1)
    d4r("merge", "1.json").expect(1, "old.d4rpack is not replayed")


def test_reports_go_through_a_pipe_and_a_link(capture):
    os.mkfifo("pipe")
    Path("real.md").write_text("old")
    Path("link.md").symlink_to("real.md")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    run_forked(CAPTURE, CPU, "--d4r-json=pipe", "--d4r-markdown=link.md").expect(0)
    reader.join(10)
    assert json.loads(received[0])["counts"] == {"identical": 4}
    assert Path("pipe").is_fifo()
    assert Path("link.md").is_symlink()
    assert "d4r passed" in Path("real.md").read_text()


def test_a_failure_prints_once_and_no_escape_code_reaches_the_terminal(capture, monkeypatch):
    monkeypatch.setenv("CI", "true")  # pytest's short summary then shows whole messages
    with (capture / "d4r.toml").open("a") as facts:
        facts.write('[provenance]\ngpu = "\\u001b[31mred"\n')
    flip_bit(samples.dump(capture, 998, 16), 0)
    samples.dump(capture, 999, 16).write_bytes(b"cut")
    text = run_pytest(CAPTURE, CPU, "--color=no").expect(1, "2 failed").text
    assert text.count("rerun: ") == 2
    assert "During handling" not in text
    assert "\x1b" not in text


@pytest.mark.parametrize("expression", ["not slow", "other"])
def test_no_mark_takes_a_launch_out_of_a_gate(project, expression):
    Path("pytest.ini").write_text(f"{INI}markers =\n slow\n other\naddopts = -m '{expression}'\n")
    test = "def test_it(d4r_replay, d4r_tolerance):\n    assert d4r_replay == d4r_tolerance"
    write_test(test, "@pytest.mark.slow")
    done = run_pytest("tests", CPU, wrong_module(), "--d4r-against=cpu")
    assert done.expect(1).failed == [998, 1001]


def test_a_gate_can_be_narrowed_by_name(project):
    gate = CPU, wrong_module(), "--d4r-against=cpu"
    assert run_pytest(*gate, "-k", "998").expect(1, "did not run").failed == [998]


@pytest.mark.parametrize("name", ["pytest.ini", "tests/test_other.py"])
def test_a_report_never_replaces_a_source_file(project, name):
    before = Path(name).read_bytes()
    run_forked(CAPTURE, CPU, f"--d4r-json={name}").expect(4, "would replace")
    assert Path(name).read_bytes() == before


def test_what_stood_in_a_reports_place_is_kept_unless_it_was_a_report(capture):
    names = {"json": "a.json", "markdown": "README.md", "html": "a.html"}
    for name in names.values():
        Path(name).write_text("mine")
    words = CAPTURE, CPU, "--d4r-frame=1", *(f"--d4r-{k}={name}" for k, name in names.items())
    run_forked(*words).expect(0, ".README.md.kept-1")
    run_forked(*words).expect(0)
    assert [path.read_text() for path in Path().glob(".*.kept-*")] == ["mine"] * 3


@pytest.mark.parametrize("fault", [["--d4r-zluda=missing"], ["--d4r-ptx", "a.ptx"], ["broken"]])
def test_a_run_that_never_starts_leaves_no_green_report(capture, monkeypatch, fault):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    reports = "--junitxml=out.xml", "--d4r-markdown=out.md"
    run_pytest(CAPTURE, CPU, "--d4r-frame=1", *reports).expect(0)
    Path("broken").mkdir()
    Path("broken/conftest.py").write_text("raise RuntimeError")
    run_pytest(CAPTURE, *reports, *fault).expect(4)
    assert ElementTree.parse("out.xml").find("testsuite").get("errors") == "1"
    assert "d4r passed" not in Path("out.md").read_text()


def test_kept_outputs_replace_only_their_own_kind(capture):
    words = CAPTURE, CPU, "--d4r-frame=1", "--d4r-work=work"
    run_pytest(*words).expect(0)
    edited = next(Path("work").rglob("arena.out.bin"))
    edited.write_text("mine")
    run_pytest(*words).expect(0)
    assert [path.read_text() for path in Path("work").rglob(".*.kept-*")] == ["mine"]
    assert edited.read_bytes() != b"mine"
