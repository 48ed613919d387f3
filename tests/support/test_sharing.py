"""What we write for sharing names no place on the user's machine."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_d4r.support.sharing import without_paths, without_source_paths
from tests import samples
from tests.helpers import contents, d4r, edit, run_forked

CPU = "--d4r-device=cpu"


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("--d4r-zluda={here}/home/ann/zluda/new", "--d4r-zluda=./new"),
        ("cannot list {here}/home/ann/zluda: gone", "cannot list .: gone"),
        ("'{here}/home/ann/zluda copy/a'", "'~/zluda copy/a'"),
        ("{here}/home/ann/zluda2/a.cu(3): error", "~/zluda2/a.cu(3): error"),
        ("-I{here}/home/ann/inc {here}/home/anna/x", "-I~/inc ../../anna/x"),
        ("{here}/scratch/ann/b:{here}/c", "../../../scratch/${USER}/b:../../../c"),
        ("{here}/home/ann/zluda/ann/a", "./ann/a"),
        ("/usr/lib/libcuda.so", "/usr/lib/libcuda.so"),
        ("1/2, https://a.invalid/tmp/x, ../tmp/x, /no-such/ann", None),
    ],
)
def test_a_path_is_spelled_from_the_projects_root(tmp_path, monkeypatch, text, shared):
    root = tmp_path / "home/ann/zluda"
    root.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(root.parent))
    monkeypatch.setenv("USER", "ann")
    text = text.replace("{here}", str(tmp_path))
    assert without_paths({"a": [(text, 1)]}, root) == {"a": [(shared or text, 1)]}
    assert without_paths(shared or text, root) == (shared or text)


def test_a_vendors_module_keeps_its_text():
    ptx = '.file 1 "/tmp/their-build/net.cu"\n.file 2 "net.h"\n'
    assert without_source_paths(ptx) == ptx


@pytest.mark.parametrize("command", [["pack"], ["record", "--device=cpu"]])
def test_a_pack_or_a_recording_names_no_source_by_its_path(capture, tmp_path, command):
    lines = f'.file 1 "{tmp_path}/src/k.cu", 5, 7\n\t.file\t2 "{Path.home()}/k.h"\n'
    edit(capture / "modules/sample.ptx", samples.HEAD, samples.HEAD + lines)
    d4r(*command, capture, "out").expect(0)
    if command == ["pack"]:
        d4r("unpack", "out", "files").expect(0)
    written = b"".join(contents(Path("files" if command == ["pack"] else "out")).values())
    assert b'.file 1 "./src/k.cu", 5, 7\n\t.file\t2 "~/k.h"\n' in written
    assert bytes(tmp_path.parent) not in written


def test_reports_name_no_path_and_their_command_still_works(tmp_path, monkeypatch):
    capture = samples.write_bridge(tmp_path / "data_é")
    (capture / "replay/replay-000999-mix_kernel/alloc-0.bin").unlink()
    edited = Path.home() / "edited.ptx"
    option = samples.edited_module("add.rn", "sub.rn", edited)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("pytest.ini").touch()
    reports = [f"--d4r-{name}=out.{name}" for name in ("json", "markdown", "html")]
    run_forked(f"--d4r-capture={capture}", CPU, option, *reports).expect(1)
    for report in Path().glob("out.*"):
        assert tmp_path.parent.name not in report.read_text("utf-8")
    results = json.loads(Path("out.json").read_text())["results"]
    words = shlex.split(results[0]["rerun"])
    assert {"--d4r-capture=../data_é", "--d4r-ptx=~/edited.ptx"} <= set(words)
    run_forked(*words[1:]).expect(1, "1 failed")
    d4r("known-failures", "out.json", capture / "known.toml").expect(2, "lies in the input")
    d4r("known-failures", "out.json", "known.toml").expect(0)
    known = "--d4r-known-failures=known.toml"
    run_forked(f"--d4r-capture={capture}", CPU, option, known).expect(0)


@pytest.mark.parametrize(("encoding", "end"), [("utf-16", "\n"), ("utf-8", "\r")])
def test_a_pack_has_no_path_and_no_spare_file_however_the_capture_was_saved(capture, encoding, end):
    private = Path.home() / "secret"
    text = f'{samples.MODULE}.file 1 "{private}/k.cu"\n'.replace("\n", end)
    (capture / "modules/sample.ptx").write_bytes(text.encode(encoding))
    launch = capture / "replay/replay-000998-blend_kernel"
    with (launch / "manifest.txt").open("a") as manifest:
        manifest.write(f"# {private}\n")
    (capture / "replay/replay-000999-mix_kernel/alloc-9.bin").write_text(str(private))
    d4r("pack", capture, "packed").expect(0, "alloc-9.bin")
    d4r("unpack", "packed", "loose").expect(0)
    written = b"".join(contents(Path("loose")).values())
    assert written.count(b"~/secret") == 2
    assert str(Path.home()).encode() not in written.replace(b"\0", b"")
