"""Planted faults, through the real worker: each fails just its own items, and says where."""

from pathlib import Path

import pytest

from tests import samples
from tests.helpers import DENOISER, flip_bit, processes_in, run_pytest, wait_until

CAPTURE = "--d4r-capture=capture"
BLEND = [998, 1001]


def test_a_clean_capture_is_identical(capture, on_driver):
    done = run_pytest(CAPTURE, on_driver).expect(0, "4 identical", "library: ", "digest ")
    assert "absent call" not in done.text


def test_the_windows_layout_is_identical(on_driver):
    samples.write_windows("windows")
    run_pytest("--d4r-capture=windows", "--d4r-modules=windows.ptx", on_driver).expect(
        0, "2 identical"
    )


def test_flipped_bits_are_found(capture, on_driver):
    flip_bit(samples.dump(capture, 999, 16), 4 * (2 * 8 + 5))
    flip_bit(samples.dump(capture, 1000, 24), 13)
    done = run_pytest(CAPTURE, on_driver).expect(
        1, "1 of 32 elements differs", "max ULP 1", "first at x=5 y=2 channel 0"
    )
    assert "first at byte 13 (pointer 24 + 13" in done.text
    assert done.failed == [999, 1000]


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("mul.rn.f32", "mul.rz.f32", "(pointer 0 + "),
        ("st.global.f32 [at], value;", "", "32 of 32 changed elements differ"),
        ("sust.b.2d.b32.zero [surface, {x, y}], {bits};", "", "never written: x 0..7, y 0..3"),
        ("[small+4], 7", "[small+16], 7", "out of bounds"),
        ("[small+4], 7", "[small+0x40000000], 7", "error 700"),
        (
            "  ret;",
            "again: ld.volatile.global.u32 i, [small]; setp.eq.u32 first, i, 0; @first bra "
            "again; ret;",
            "Timeout",
        ),
    ],
    ids=["instruction", "store", "surface-store", "near-overrun", "far-overrun", "endless"],
)
@pytest.mark.usefixtures("warm_double")
def test_an_edited_kernel_fails_only_its_launches(capture, on_driver, old, new, phrase):
    done = run_pytest(
        CAPTURE, on_driver, samples.edited_module(old, new), "--d4r-timeout=2"
    ).expect(1, phrase)
    assert done.failed == BLEND
    assert [done.states[n] for n in (999, 1000)] == ["identical"] * 2
    wait_until(lambda: not processes_in(Path.cwd()))


@pytest.mark.usefixtures("warm_double")
def test_the_limit_of_pytest_timeout_fails_one_item_and_not_the_run(capture, on_driver):
    endless = samples.edited_module(
        "  ret;",
        "again: ld.volatile.global.u32 i, [small]; setp.eq.u32 first, i, 0; @first bra again; ret;",
    )
    done = run_pytest(
        CAPTURE, on_driver, endless, "--timeout=3", "--timeout-method=thread", "--d4r-frame=1"
    )
    assert done.expect(1).states == {998: "error", 999: "identical", 1000: "identical"}


def test_a_crash_shows_the_drivers_stderr(capture, zluda):
    Path("one.ptx").write_text(
        samples.HEAD + samples.KERNEL.replace("NAME", "mix_kernel") + "// double: crash\n"
    )
    done = run_pytest(CAPTURE, f"--d4r-zluda={zluda}", "--d4r-ptx=one.ptx").expect(
        1, "SIGSEGV", "about to crash"
    )
    assert done.failed == [999]


def test_module_globals_do_not_carry_over(capture, on_driver):
    counting = samples.MODULE.replace(".visible", ".global .u32 runs;\n.visible", 1).replace(
        "@first st.global.u32 [small+4], 7;",
        "@first atom.global.add.u32 i, [runs], 1; add.u32 i, i, 7; @first st.global.u32 "
        "[small+4], i;",
    )
    Path("counting.ptx").write_text(counting)
    run_pytest(CAPTURE, on_driver, "--d4r-ptx=counting.ptx").expect(0, "4 identical")


def test_the_denoiser_replays_through_a_driver(on_driver):
    run_pytest(f"--d4r-capture={DENOISER}", on_driver, "--d4r-frame=3").expect(0, "6 identical")


def test_a_refused_format_gets_a_stand_in_with_a_note(zluda, monkeypatch):
    monkeypatch.setenv("DOUBLE_NO_NORMALIZED_FORMATS", "1")
    words = (
        f"--d4r-capture={DENOISER}",
        f"--d4r-zluda={zluda}",
        "--d4r-kernel=features",
        "--d4r-frame=1",
    )
    run_pytest(*words).expect(0, "u8 stands in for 64x48x4 unorm8", "1 identical")
