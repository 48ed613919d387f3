"""Blessing, and what an envelope then lets through."""

import tomllib
from pathlib import Path

import pytest

from tests import samples
from tests.helpers import contents, edit, run_pytest

CAPTURE, CPU, UPDATE = "--d4r-capture=capture", "--d4r-device=cpu", "--snapshot-update"
SMALL_CHANGE = "mul.rn.f32", "mul.rz.f32"


def envelopes():
    return sorted(Path("d4r-envelopes").glob("*/*"))


def test_a_blessed_change_passes_and_a_larger_one_fails(capture, on_driver):
    changed = samples.edited_module(*SMALL_CHANGE)
    run_pytest(CAPTURE, on_driver, changed, UPDATE).expect(0)
    assert run_pytest(CAPTURE, on_driver, changed).expect(0).states[998] == "within"
    blessed = tomllib.loads(envelopes()[0].read_text())
    assert blessed["kernel"] == "blend_kernel"
    assert 1 <= blessed["outputs"]["surface-16"]["max_ulp"] <= 2
    larger = samples.edited_module("value, value, gain", "value, value, 0f3F8CD000")
    assert run_pytest(CAPTURE, on_driver, larger).expect(1, "is above the blessed").failed == [
        998,
        1001,
    ]


def test_updating_under_n_spares_others_and_removes_what_is_identical(capture):
    run_pytest(CAPTURE, CPU, samples.edited_module(*SMALL_CHANGE), UPDATE, "-n2").expect(0)
    first, second = envelopes()
    other = Path("d4r-envelopes/zluda-gfx1201") / first.name
    other.parent.mkdir()
    other.write_text(first.read_text())
    run_pytest(CAPTURE, CPU, UPDATE, "--d4r-frame=1").expect(0)
    assert envelopes() == [second, other]


def test_a_moved_capture_keeps_its_envelopes_and_drift_fails_only_when_strict(capture):
    changed = samples.edited_module(*SMALL_CHANGE)
    run_pytest(CAPTURE, CPU, changed, UPDATE).expect(0)
    capture.rename("other name")
    edit(envelopes()[0], 'bits = "', 'bits = "0')
    words = "--d4r-capture=other name", CPU, changed
    run_pytest(*words).expect(0, "1 drifted, 1 within")
    assert run_pytest(*words, "--d4r-strict").expect(1).failed == [998]


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("value, value, t0", "value, value, 0f7FC00000", "new NaNs"),
        ("st.global.f32 [at], value;", "", "nothing was written"),
        ("add.rn.f32", "sub.rn.f32", "below the floor"),
    ],
)
def test_broken_output_is_blessed_only_by_force(capture, old, new, phrase):
    words = CAPTURE, CPU, samples.edited_module(old, new), UPDATE
    run_pytest(*words).expect(1, phrase)
    assert not envelopes()
    run_pytest(*words, "--d4r-force-update").expect(0)
    assert len(envelopes()) == 2


def test_the_mask_of_a_partly_written_surface_is_pinned(capture):
    def writing(rows):
        return samples.edited_module("sust.b", f"setp.lt.u32 first, y, {rows}; @first sust.b")

    run_pytest(CAPTURE, CPU, writing(3)).expect(1, "24 of 32 elements, and all of those match")
    run_pytest(CAPTURE, CPU, writing(3), UPDATE).expect(0, "2 within")
    run_pytest(CAPTURE, CPU, writing(2)).expect(1, "other texels are written")


def test_a_damaged_or_newer_snapshot_is_an_error_and_stays(capture):
    run_pytest(CAPTURE, CPU, samples.edited_module(*SMALL_CHANGE), UPDATE).expect(0)
    first, second = envelopes()
    first.write_text(first.read_text()[:40])
    edit(second, "version = 3", "version = 4")
    before = contents(Path("d4r-envelopes"))
    done = run_pytest(CAPTURE, CPU, UPDATE).expect(1, first.name, "Upgrade pytest-d4r")
    assert done.failed == [998, 1001]
    assert contents(Path("d4r-envelopes")) == before


def test_a_needless_envelope_is_reported_and_an_update_keeps_its_comments(capture):
    words = CAPTURE, CPU, "--d4r-frame=2"
    run_pytest(*words, samples.edited_module(*SMALL_CHANGE), UPDATE).expect(0)
    (path,) = envelopes()
    edit(path, "max_ulp", "# Agreed for the new rounding.\nmax_ulp")
    run_pytest(*words).expect(0, "no longer needed")
    run_pytest(*words, "--d4r-strict").expect(1, "1 failed: needless envelope")
    run_pytest(*words, UPDATE).expect(0)
    assert "# Agreed for the new rounding." in path.read_text()
    run_pytest(*words, samples.edited_module(*SMALL_CHANGE)).expect(
        1, "did not when it was blessed"
    )


def test_garbage_with_no_type_is_blessed_only_by_force_and_the_file_shows_the_counts(capture):
    (capture / "d4r.toml").unlink()
    garbage = samples.edited_module("[at], value;", "[at], 0fDEADBEEF;")
    words = CAPTURE, CPU, garbage, "--d4r-frame=2", UPDATE
    run_pytest(*words).expect(1, "cannot be told from garbage")
    run_pytest(*words, "--d4r-force-update").expect(0)
    blessed = tomllib.loads(envelopes()[0].read_text())["outputs"]["alloc-0"]
    assert 120 < blessed["differing_bytes"] <= blessed["changed_bytes"] == 128


def test_nans_never_read_as_a_perfect_score(capture):
    nans = samples.edited_module("value, value, t0", "value, value, 0f7FC00000")
    done = run_pytest(CAPTURE, CPU, nans, "--d4r-frame=2").expect(1, "non-finite")
    (output, _) = done.report["results"][0]["outputs"]
    assert (output["max_abs"], output["max_ulp"], output["psnr"]) == ("inf", "inf", "-inf")
    assert "PSNR inf" not in done.text
