"""Captures as users really have them."""

import codecs
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.errors import InputError, UsageError
from pytest_d4r.run.options import OPTIONS, Options, anchor
from pytest_d4r.run.run import Run
from tests import samples
from tests.helpers import d4r, edit, flip_bit, run_pytest

FOLDER = "replay/replay-000999-mix_kernel"


def results(path, **options):
    """By sequence number, as the plugin reaches them."""
    found = {}
    settings = Options(capture=(Path(path).absolute(),), device="cpu", **options)
    with Run(settings) as run:
        for case in run.cases:
            examination = run.examine(case, run.candidate())
            found[case.sequence] = examination.result(settings)
    return found


def is_clean(found):
    return [(each.state, each.notes) for each in found.values()] == [("identical", ())] * 4


SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_text_files_read_alike_however_they_were_saved(capture, saving):
    for path in capture.rglob("*"):
        if path.suffix in (".txt", ".log", ".toml", ".ptx"):
            path.write_bytes(SAVINGS[saving](path.read_text()))
    assert is_clean(results(capture))


def test_stray_bytes_and_files_change_nothing(capture):
    log = capture / "run" / "run.log"
    log.write_bytes(log.read_bytes().replace(b"[d4r nvcuda] ", b"\xff\xfe\0wine: \x9b\n"))
    for name in (
        "dump/Thumbs.db",
        "replay/notes.txt",
        f"{FOLDER}/.DS_Store",
        "modules/._sample.ptx",
        "replay/replay-1-x.zip",
    ):
        (capture / name).write_bytes(b"\0stray")
    assert is_clean(results(capture))


def test_a_linked_read_only_capture_with_accents_replays(capture):
    moved = capture.rename("déjà vu [1]")
    samples.dump(moved, 999, 16).rename(moved / "elsewhere.bin")
    (moved / "dump" / "launch-999-mix_kernel-arg016-surface-8x4x1-fmt32.bin").symlink_to(
        "../elsewhere.bin"
    )
    for path in (moved, *moved.rglob("*")):
        path.chmod(0o555)
    Path("link").symlink_to(moved)
    assert is_clean(results("link"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-24])


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (
            lambda c: cut(c / FOLDER / "alloc-0.bin"),
            "alloc-0.bin has 1,000 bytes and should have 1,024",
        ),
        (lambda c: cut(c / FOLDER / "manifest.txt"), "manifest.txt:8"),
        (lambda c: edit(c / FOLDER / "manifest.txt", "surface 16\n", ""), "does not account for"),
        (
            lambda c: edit(c / FOLDER / "manifest.txt", "0 0 256", "0 0 2048"),
            "outside its 1,024 bytes",
        ),
        (lambda c: edit(c / FOLDER / "manifest.txt", " 1024", " 99999999999999"), "past the limit"),
        (
            lambda c: edit(c / FOLDER / "manifest.txt", "alloc 1 0x7f0000100000 16\n", ""),
            "read-back failed",
        ),
        (lambda c: (c / FOLDER / "args.bin").unlink(), "args.bin is missing"),
        (lambda c: samples.dump(c, 999, 0).unlink(), "D4R_CUDA_LAUNCH_DUMP_DIR"),
        (lambda c: samples.dump(c, 999, 8).unlink(), "--d4r-tex=8=FILE:W:H"),
        (lambda c: samples.dump(c, 999, 16).unlink(), "--d4r-zero-stand-ins"),
        (
            lambda c: samples.dump(c, 999, 16).write_text(
                "version https://git-lfs.github.com/spec/v1\n"
            ),
            "git lfs pull",
        ),
    ],
)
def test_damage_fails_only_its_own_launch(capture, damage, phrase):
    damage(capture)
    found = results(capture)
    assert found.pop(999).state in ("error", "unproven")
    assert phrase in results(capture)[999].reasons[0]
    assert {each.state for each in found.values()} == {"identical"}


@pytest.mark.parametrize("logged", ["nothing", "view=0x7f10"])
def test_a_sampler_that_the_log_does_not_give_must_be_stated(capture, logged):
    log = capture / "run" / "run.log"
    log.write_text(log.read_text().replace("view=(nil)", logged) if "=" in logged else "")
    refused = results(capture)[998]
    assert (refused.state, "`samplers.8 = {" in refused.reasons[0]) == ("unproven", True)
    Path("d4r.toml").write_text('[kernels."*"]\nsamplers.8 = { address = "wrap" }\n')
    assert is_clean(results(capture))


def test_a_texture_can_be_supplied_by_a_windows_path(capture):
    texels = np.fromfile(samples.dump(capture, 1001, 8), np.float32)
    samples.dump(capture, 1001, 8).unlink()
    Path("my textures").mkdir()
    texels.repeat(4).tofile("my textures/a.bin")
    Path("d4r.toml").write_text('[kernels."*"]\nsamplers.8 = { address = "wrap" }\n')
    given = anchor(OPTIONS["tex"], r"8=my textures\a.bin:8:4", Path.cwd())
    assert results(capture, tex=(given,))[1001].state == "identical"


def test_zero_stand_ins_are_opt_in_and_noted(capture):
    samples.dump(capture, 999, 16).unlink()
    result = results(capture, zero_stand_ins=True)[999]
    assert (result.state, "was not compared" in result.notes[0]) == ("identical", True)


def test_an_ignored_channel_or_region_is_left_out(capture):
    flip_bit(samples.dump(capture, 999, 16), 0)
    flip_bit(samples.dump(capture, 999, 0), 3)
    assert len(results(capture)[999].outputs) == 2
    Path("d4r.toml").write_text('[kernels."mix*"]\nregions = [{ bytes = 4, ignore = true }]\n')
    assert results(capture, ignore=("16:0",))[999].state == "identical"


@pytest.mark.parametrize(
    ("options", "sequences"),
    [
        ({"kernel": ("mix",)}, [999]),
        ({"kernel": ("diamond",)}, [1000]),
        ({"kernel": ("blend_kernel",), "frame": "2"}, [1001]),
        ({"kernel": ("blend",), "frame": "1-2"}, [998, 1001]),
        ({"shard": "1/2"}, [998, 1001]),
        ({"shard": "2/2"}, [999, 1000]),
    ],
)
def test_selection(capture, options, sequences):
    assert list(results(capture, **options)) == sequences


def test_one_launch_or_a_folder_of_captures_can_be_named(capture):
    assert list(results(capture / FOLDER)) == [999]
    assert is_clean(results(capture.parent))
    with pytest.raises(UsageError, match="frames 1 to 2"):
        results(capture, frame="3")


def test_two_different_modules_for_a_kernel_are_refused_and_given_ones_come_first(capture):
    wrong = samples.MODULE.replace("add.rn", "sub.rn")
    (capture / "modules" / "other.ptx").write_text(wrong)
    assert "2 different modules define blend_kernel" in results(capture)[998].reasons[0]
    assert results(capture, modules=(capture / "modules" / "other.ptx",))[998].state == "regressed"


def test_the_corpus_is_the_last_place_to_look(capture):
    (Path.home() / ".cache").mkdir()
    (capture / "modules").rename("modules")
    assert "D4R_CUDA_CAPTURE_DIR" in results(capture)[998].reasons[0]
    shutil.move("modules", Path.home() / ".cache" / "d4r-rr-corpus")
    assert is_clean(results(capture))


def test_a_capture_cannot_name_files_outside_itself(capture):
    (capture / "modules").rename("elsewhere")
    edit(capture / "d4r.toml", "version = 1", 'version = 1\nmodules = ["../secret.ptx"]')
    assert "outside the capture" in results(capture)[998].reasons[0]


def test_a_mistake_in_the_facts_names_the_key_and_a_spelling(capture):
    edit(capture / "d4r.toml", "type =", "typ =")
    with pytest.raises(
        InputError, match=r"d4r.toml: kernels.\*.typ: unknown key. Did you mean 'type'"
    ):
        results(capture)


def test_a_pitch_linear_texture_needs_its_pitch():
    capture = samples.write_bridge("capture", {999: "mix_kernel"})
    texels = samples.dump(capture, 999, 8)
    rows = np.pad(
        np.fromfile(texels, np.float32).reshape(4, 8), ((0, 0), (0, 8)), constant_values=9
    )
    rows.tofile(texels.with_name("launch-999-mix_kernel-arg008-buffer-base0x5000+0x0-fmt-1.bin"))
    texels.unlink()
    registered = "d4rRegisterLinearTexture object=0x5 8x4 format=32 channels=1 stand-in array=0x2"
    edit(capture / "run" / "run.log", "launch[999]", f"{registered}\nlaunch[999]")
    assert "pitches.8 = BYTES" in results(capture)[999].reasons[0]
    Path("d4r.toml").write_text('[kernels."*"]\npitches.8 = 64\n')
    assert results(capture)[999].state == "identical"


FORGED = r"\u001b[2J\n::error::x\n9 passed \u202e ##vso[task.complete]"


def assert_harmless(said):
    assert "9 passed" in said
    assert not re.search(r"\x1b|\u202e|##vso|^\s*::|^9 passed", said, re.MULTILINE)


def test_pytest_prints_nothing_that_a_capture_would_have_a_terminal_obey(capture):
    region = f'{{ type = "f32", name = "{FORGED}" }}'
    facts = f'[launches.998]\nlabel = "{FORGED}"\nnotes = "{FORGED}"\nregions = {region}'
    (capture / "d4r.toml").write_text(facts)
    edited = samples.edited_module("mul.rn", "mul.rz")
    assert_harmless(run_pytest(f"--d4r-capture={capture}", "--d4r-device=cpu", edited, "-v").text)


def test_no_command_prints_what_a_capture_would_have_a_terminal_obey(capture):
    for facts in (f'"{FORGED}" = 1', f'provenance.by = "{FORGED}"'):
        (capture / "d4r.toml").write_text(facts)
        assert_harmless(d4r("inspect", capture).text)
    as_json = d4r("inspect", capture, "--json")
    assert "##vso" not in as_json.text
    assert "##vso" in as_json.report["captures"][0]["provenance"]["by"]


def test_a_stray_byte_in_a_samplers_line_does_not_keep_a_capture_from_being_packed(capture):
    log = capture / "run" / "run.log"
    log.write_bytes(log.read_bytes().replace(b"resource=0x1", b"resource=\xff"))
    d4r("pack", capture, "packed").expect(0)
    assert is_clean(results("packed"))
