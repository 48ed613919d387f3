"""`d4r compare`, on captures, dumps alone and a runner's outputs."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import samples
from tests.helpers import contents, d4r, flip_bit, run_pytest


@pytest.fixture
def other(capture):
    return Path(shutil.copytree(capture, "other"))


def states(*words):
    done = d4r("compare", *words, "--json=out.json")
    results = json.loads(Path("out.json").read_text())["results"]
    return done, {each["sequence"]: each["state"] for each in results}


@pytest.mark.parametrize(
    "sides",
    [
        ("capture", "other"),
        ("capture/dump", "other/dump"),
        ("capture", "other/dump"),
        ("capture/dump", "other"),
    ],
)
def test_one_flipped_bit_fails_just_its_launch(other, sides):
    d4r("compare", *sides).expect(0, "4 identical", "nothing was replayed")
    flip_bit(samples.dump(other, 999, 16), 4 * (2 * 8 + 5))
    done, found = states(*sides, "--html=out.html")
    done.expect(1, "first at x=5 y=2 channel 0", "max ULP 1")
    assert found == {998: "identical", 999: "regressed", 1000: "identical", 1001: "identical"}
    rerun = json.loads(Path("out.json").read_text())["results"][1]["rerun"]
    d4r(*shlex.split(rerun)[1:]).expect(1, "1 regressed")


def test_launches_are_paired_by_kernel_and_frame_whatever_their_numbers_and_addresses(other):
    shutil.rmtree(other / "replay")
    for path in list((other / "dump").iterdir()):
        number = int(path.name.split("-")[1])
        renamed = path.name.replace(str(number), str(number + 7000), 1).replace("0x7f00", "0x5500")
        path.rename(path.with_name(renamed))
    d4r("compare", "capture", "other").expect(0, "4 identical")


def test_whatever_one_side_lacks_fails(other):
    samples.dump(other, 998, 24).unlink()
    samples.dump(other, 999, 0).write_bytes(bytes(8))
    for path in other.glob("dump/launch-1001-*"):
        path.unlink()
    flip_bit(samples.dump(other, 1000, 8), 0)
    done, found = states("capture", "other/dump")
    done.expect(1, "only A holds allocation 1", "1,024 bytes in A, and 8 in B", "a texture")
    assert found == {998: "unproven", 999: "error", 1000: "regressed", 1001: "unproven"}
    d4r("compare", "other/dump", "capture").expect(
        1, "only B holds this launch", "only B holds alloc"
    )


def test_types_tolerances_ignores_and_envelopes_apply(capture, other):
    flip_bit(samples.dump(other, 998, 0), 256)
    words = "compare", "capture", "other", "--kernel=blend", "--frame=1"
    d4r(*words).expect(1, "(the arena, f32)")
    d4r(*words, "--ignore=0").expect(0, "ignored, and differs")
    Path("loose.toml").write_text('[kernels."*"]\nregions = [{ type = "f32", tolerance.ulp = 1 }]')
    d4r(*words, "--facts=loose.toml").expect(0, "1 allowed")
    d4r(*words, "--snapshot-update").expect(0)
    d4r(*words).expect(0, "1 within")
    flip_bit(samples.dump(other, 998, 0), 257)
    d4r(*words).expect(1, "is above the blessed")


def test_a_replays_kept_outputs_meet_the_envelopes_of_that_replay(capture):
    rounded = samples.edited_module("mul.rn.f32", "mul.rz.f32")
    words = "--d4r-capture=capture", "--d4r-device=cpu", rounded, "--d4r-work=work"
    run_pytest(*words, "--snapshot-update").expect(0)
    d4r("compare", "capture", "work").expect(1, "2 regressed, 2 identical")
    d4r("compare", "capture", "work", "--profile=cpu").expect(0, "2 within, 2 identical")


def test_a_runners_outputs_are_held_against_one_launch():
    samples.write_windows("windows")
    Path("out").mkdir()
    np.array([41, 42], "u4").tofile("out/alloc-0.bin")
    d4r("compare", "windows", "out").expect(2, "Choose with --kernel")
    d4r("compare", "windows", "out", "--kernel=two").expect(0, "1 identical")
    np.array([41, 43], "u4").tofile("out/alloc-0.bin")
    d4r("compare", "windows/replay-000001-one", "out").expect(1, "first at byte 4")


def test_raw_frames_are_compared_by_name():
    for folder, value in (("a", 1), ("b", 1 + 2**-10)):
        Path(folder).mkdir()
        np.array([value, 1, 1, 1], "f2").tofile(f"{folder}/frame-0001.rgba16f")
    d4r("compare", "a", "b").expect(1, "max ULP 1")


def test_nothing_to_compare_is_no_pass_and_nothing_is_written_into_a_side(capture, other):
    Path("empty").mkdir()
    before = contents(other)
    d4r("compare", "capture", "empty").expect(2, "holds no capture, dumps or outputs")
    d4r("compare", "capture", "other", "--frame=9").expect(1, "none was compared")
    d4r("compare", "capture", "other", "--json=other/out.json").expect(2)
    assert contents(other) == before


def test_a_side_that_holds_a_later_frame_alone_is_held_against_that_frame(capture, other):
    for path in other.glob("dump/launch-998-*"):
        path.unlink()
    for sides in (("capture", "other/dump"), ("other/dump", "capture")):
        found = states(*sides)[1]
        assert (found[998], found[1001]) == ("unproven", "identical")
    launch = "other/replay/replay-001001-blend_kernel"
    d4r("compare", "capture", launch, "--kernel=blend", "--frame=2").expect(0, "1 identical")


def test_a_surface_that_neither_capture_dumped_is_not_identical(capture, other):
    for side in (capture, other):
        samples.dump(side, 999, 16).unlink()
    done, found = states("capture", "other")
    done.expect(1, "no dump of the surface at offset 16")
    assert found[999] == "unproven"
    d4r("compare", "capture/dump", "other/dump").expect(0)


def test_no_file_of_a_runner_is_passed_over_in_silence():
    for name in ("a/alloc-0.bin", "b/alloc-0.out.bin", "b/arena.out.bin", "b/colour.rgba8"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("same")
    d4r("compare", "a", "b").expect(1, "not compared", "b: colour.rgba8")
    d4r("compare", "a", "b/../a").expect(2, "proves nothing")
    Path("b/alloc-0.bin").write_text("same")
    d4r("compare", "a", "b").expect(1, "a second file for allocation 0")
