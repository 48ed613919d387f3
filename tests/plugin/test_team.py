"""Shards that are merged, upkeep of envelopes and known failures, and commands that travel."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests import samples
from tests.helpers import d4r, edit, flip_bit, run_forked, run_pytest

CAPTURE = "--d4r-capture=capture"
CPU = "--d4r-device=cpu"
UPDATE = "--snapshot-update"


def rounded():
    return samples.edited_module("mul.rn.f32", "mul.rz.f32")


def without_times(path):
    report = json.loads(Path(path).read_text())
    for result in report["results"]:
        del result["compile_seconds"], result["kernel_seconds"]
    return report


def envelopes():
    return sorted(path.name[:-26] for path in Path("d4r-envelopes").glob("*/*"))


def test_three_shards_merge_into_the_report_of_one_run_and_no_other_set_does(capture):
    nans = samples.edited_module("value, value, t0", "value, value, 0f7FC00000")
    words = CAPTURE, CPU, nans
    run_forked(
        *words, "--d4r-json=one.json", "--d4r-markdown=one.md", "--d4r-html=one.html"
    ).expect(1)
    shards = [f"{number}.json" for number in (1, 2, 3)]
    for number, name in enumerate(shards, 1):
        run_forked(*words, f"--d4r-shard={number}/3", f"--d4r-json={name}")
    outputs = "--json=all.json", "--markdown=all.md", "--html=all.html"
    d4r("merge", *reversed(shards), *outputs).expect(1, "2 regressed, 2 identical")
    assert without_times("all.json") == without_times("one.json")
    assert Path("all.md").read_text() == Path("one.md").read_text()
    pictures = [Path(page).read_text().count('id="pictures-') for page in ("all.html", "one.html")]
    assert pictures == [2, 2]

    # The third shard passes alone.
    d4r("merge", "3.json", "--markdown=all.md").expect(1, "missing: 1/3, 2/3")
    assert "d4r failed" in Path("all.md").read_text()
    d4r("merge", *shards, "3.json").expect(1, "more than once: 3/3")
    run_forked(*words, "--d4r-shard=3/3", "--d4r-json=3.json", "--d4r-ignore=24").expect(0)
    d4r("merge", *shards).expect(1, "3.json is from another run")
    d4r("merge", "one.json").expect(2, "not from a run with --d4r-shard")
    d4r("merge", *shards, "--json=1.json").expect(2)


def test_what_has_no_launch_is_listed_and_only_a_whole_run_prunes_it(capture):
    run_pytest(CAPTURE, CPU, rounded(), UPDATE).expect(0)
    gone = "capture-000001-gone"
    entry = f'{gone} = {{ verdict = "error", error = "launch: x", source = "capture" }}'
    Path("known.toml").write_text(f"version = 2\n[profiles.cpu]\n# Mine.\n{entry}\n")
    shutil.rmtree(capture / "replay" / "replay-001001-blend_kernel")
    words = CAPTURE, CPU, rounded(), "--d4r-known-failures=known.toml"
    listed = "matches 1 envelope,", "blend_kernel-001001", "1 known failure,", gone
    run_pytest(*words).expect(0, *listed)
    run_pytest(*words, "--d4r-prune", "--d4r-frame=1").expect(4, "needs a run of every launch")
    run_pytest(*words, "--d4r-prune", "-k", "mix").expect(1, "removed nothing")
    assert len(envelopes()) == 2

    run_pytest(*words, "--d4r-prune").expect(0, "now removed")
    assert envelopes() == ["blend_kernel-000998"]
    assert gone not in Path("known.toml").read_text()
    assert "# Mine." in Path("known.toml").read_text()


def test_an_updates_markdown_gives_the_old_and_the_new_limits(capture):
    words = CAPTURE, CPU, "--d4r-frame=2", rounded(), UPDATE
    run_pytest(*words).expect(0)
    (path,) = Path("d4r-envelopes").glob("*/*")
    edit(path, "max_ulp = 1", "max_ulp = 7")
    run_pytest(*words, "--d4r-markdown=out.md").expect(0)
    assert "| surface-16 | max\\_ulp | 7 | 1 |" in Path("out.md").read_text()


def test_a_rerun_command_works_in_another_checkout(capture, zluda, tmp_path_factory, monkeypatch):
    shutil.copytree(zluda.parent, "build")
    done = run_pytest(CAPTURE, "--d4r-zluda=build", rounded(), "--d4r-frame=2").expect(1)
    (result,) = done.report["results"]
    assert str(Path.cwd()) not in result["rerun"]
    other = tmp_path_factory.mktemp("elsewhere") / "checkout"
    monkeypatch.chdir(shutil.copytree(Path.cwd(), other))
    shutil.rmtree(capture)
    assert run_pytest(*shlex.split(result["rerun"])[1:]).expect(1).states == {1001: "regressed"}


def test_a_shipped_suite_runs_in_any_folder():
    words = "--d4r-suite=denoiser", CPU, "--d4r-kernel=expose", "--d4r-frame=1"
    (result,) = run_pytest(*words).expect(0, "1 identical").report["results"]
    assert "--d4r-suite=denoiser" in result["rerun"]
    run_pytest("--d4r-suite=nothing").expect(4, "conformance, denoiser")


def test_kernel_times_need_no_baseline(capture):
    done = run_pytest(CAPTURE, CPU, "--d4r-frame=2", "--d4r-time=3").expect(0, "median ms")
    (result,) = done.report["results"]
    assert 0 < result["kernel_seconds"] <= result["median_kernel_seconds"]


def fnv(text):
    """64-bit FNV-1a, from its specification."""
    value = 14695981039346656037
    for byte in text.encode():
        value = (value ^ byte) * 1099511628211 % 2**64
    return f"{value:016x}"


@pytest.fixture
def objects():
    Path("native").mkdir()
    Path("native/kernel_1.hsaco").touch()
    texts = [samples.numbered_module(1, version) for version in ("310.7", "310.9")]
    for name, text in zip(("old.dll", "new.dll"), texts, strict=True):
        Path(name).write_bytes(samples.library_of([text, samples.numbered_module(2)]))
    return texts


def test_the_kernel_list_ties_each_object_to_its_module_in_every_dll(objects):
    d4r("kernel-list", "native", "old.dll", "new.dll").expect(0, "lists 1 kernel\n")
    listed = Path("native/d4r-kernels.txt")
    rows = [line for line in listed.read_text().splitlines() if not line.startswith("#")]
    assert rows == sorted(f"kernel_1 {fnv(text)}" for text in objects)
    edit(listed, "# for", "# Mine, for")
    d4r("kernel-list", "native", "old.dll").expect(2, "changed since")
    Path("native/stranger.hsaco").touch()
    d4r("kernel-list", "native", "old.dll").expect(2, "no binary defines stranger")


@pytest.mark.parametrize(
    ("texts", "phrase"),
    [([], "holds no PTX module"), ([samples.numbered_module(2)], "defines none of kernel_1")],
)
def test_the_kernel_list_names_no_dll_that_it_has_no_line_for(objects, texts, phrase):
    Path("other.dll").write_bytes(samples.library_of(texts))
    d4r("kernel-list", "native", "other.dll").expect(2, phrase)
    d4r("kernel-list", "native", "old.dll", "other.dll").expect(2, phrase)
    assert not Path("native/d4r-kernels.txt").exists()


@pytest.mark.parametrize("change", ["a dump", "the module", "an envelope", "-k"])
def test_a_shard_of_other_data_or_another_choice_is_from_another_run(capture, change):
    words = [CAPTURE, CPU]
    run_forked(*words, "--d4r-shard=1/2", "--d4r-json=1.json").expect(0)
    if change == "a dump":
        flip_bit(samples.dump(capture, 998, 16), 0)
    elif change == "the module":
        edit(next(capture.glob("modules/*.ptx")), "mul.rn.f32", "mul.rz.f32")
    elif change == "an envelope":
        run_pytest(*words, rounded(), UPDATE).expect(0)
    else:
        words += ["-k", "kernel"]
    run_forked(*words, "--d4r-shard=2/2", "--d4r-json=2.json").expect(0)
    d4r("merge", "1.json", "2.json").expect(1, "from another run")


def test_a_run_of_a_part_of_a_capture_prunes_nothing(capture):
    run_pytest(CAPTURE, CPU, rounded(), UPDATE).expect(0)
    part = f"{CAPTURE}/replay/replay-000998-blend_kernel"
    run_pytest(part, CPU, rounded(), "--d4r-prune").expect(1, "as this run left out a part")
    assert len(envelopes()) == 2


def test_a_launch_that_fails_to_run_leaves_no_older_outputs(capture):
    words = CAPTURE, CPU, "--d4r-work=work"
    run_pytest(*words).expect(0)
    d4r("compare", "capture", "work").expect(0)
    run_pytest(*words, samples.edited_module("mul.rn.f32", "trap; mul.rn.f32")).expect(1)
    d4r("compare", "capture", "work").expect(1, "only A holds")
