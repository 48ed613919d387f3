from pathlib import Path

import pytest

from pytest_d4r.diagnose import engine, tracer
from tests import doubles, samples
from tests.helpers import d4r, run_pytest

BLEND = "bisect", "instruction", "--capture=capture", "--kernel=blend_kernel", "--json"


def blame(old, new, *words):
    samples.edited_module(old, new)
    return d4r(*BLEND, "--good=cpu", "--bad=edited.ptx", *words)


def test_the_answer_holds_the_line_the_thread_and_the_values(capture):
    found = blame("mad.lo.u32 i, y, 8, x", "mad.lo.u32 i, y, 9, x").expect(0).report
    assert (found["line"], found["block"], found["thread"]) == (
        samples.line_of("mad.lo.u32"),
        [1, 0, 0],
        [0, 0, 0],
    )
    assert found["operands"] == {"y": "0x00000001", "x": "0x00000000"}
    assert (found["good"], found["bad"]) == ({"i": "0x00000008"}, {"i": "0x00000009"})
    run_pytest(f"--d4r-recipe={found['recipe']}", "--d4r-device=cpu").expect(
        1, "expected 8 (0x00000008), got 9"
    )


def test_an_edit_that_brings_a_race_is_blamed(capture):
    """With rows of 7, each block's last element is also the next block's first."""
    found = blame("mad.lo.u32 i, y, 8, x", "mad.lo.u32 i, y, 7, x").expect(0).report
    assert found["line"] == samples.line_of("mad.lo.u32")


def test_a_race_on_the_good_side_is_reported_and_nothing_is_blamed(capture):
    samples.edited_module("mad.lo.u32 i, y, 8, x", "mad.lo.u32 i, y, 7, x")
    found = d4r(*BLEND, "--good=edited.ptx", "--bad=cpu").expect(1, "has a race").report
    assert "st.global.f32 [at], value" in found["race"]
    assert "line" not in found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("add.rn.f32 value, value, t0;", "sub.rn.f32 value, t0, value;"),
        ("add.rn.f32 value, value, t0;", ""),
        ("st.global.f32 [at], value;", "st.global.f32 [at], t0;"),
        ("ld.global.f32 value, [at];", "ld.global.f32 value, [at+256];"),
        ("mad.wide.u32 at, i, 4, at;", "mad.wide.u32 at, i, 8, at;"),
    ],
)
def test_other_kinds_of_edit(capture, old, new):
    assert blame(old, new).expect(0).report["line"] == samples.line_of(old)


def test_a_small_trace_goes_share_by_share_and_block_by_block(capture, monkeypatch):
    monkeypatch.setattr(engine, "PROBES_AT_ONCE", 5)
    monkeypatch.setattr(tracer, "TRACE_WORDS", 1400)
    found = blame("mov.b32 bits, value;", "slct.b32.s32 bits, value, 0, i;\n").expect(1).report
    assert "same bits" in found["answer"][0]
    found = (
        blame(
            "shl.b32 x, x, 2;",
            "shl.b32 x, x, 2; setp.eq.u32 first, y, 3; @first not.b32 bits, bits;",
        )
        .expect(0)
        .report
    )
    assert found["line"] == samples.line_of("shl.b32 x")


@pytest.mark.parametrize(
    ("fault", "line", "evidence"),
    [
        ("at, i, 4, at=>at, i, 8, at", "mad.wide.u32", "result"),
        ("{u, v}=>{v, u}", "tex.2d", "result"),
        ("st.global.f32 [at], value=>st.global.f32 [at], gain", "st.global.f32", "store"),
        ("{x, y}], {bits}=>{x, y}], {i}", "sust.b", "surface_store"),
    ],
)
def test_a_driver_is_blamed_for_its_fault_and_not_for_its_addresses(
    capture, backing, tmp_path, fault, line, evidence
):
    library = doubles.build_zluda_like(tmp_path, backing, fault)
    found = d4r(*BLEND, "--good=cpu", f"--bad={library}").expect(0).report
    assert (found["line"], found["evidence"]) == (samples.line_of(line), evidence)
    if line == "tex.2d":
        run_pytest(f"--d4r-recipe={found['recipe']}", "--d4r-device=cpu").expect(0, "1 identical")


@pytest.mark.parametrize(
    ("fault", "blamed"), [(", 31, =>, 7, ", "mad.lo.u32 bits"), ("sync.down=>sync.bfly", "shfl")]
)
def test_a_shuffle_is_blamed_only_for_a_value_that_is_defined(
    capture, host_driver, tmp_path, fault, blamed
):
    """A block has 8 threads, so a limit of 7 changes only what the last one reads, and discards."""
    library = doubles.build_zluda_like(tmp_path, host_driver, fault)
    edited = samples.edited_module(
        "mov.b32 bits, value;",
        """shfl.sync.down.b32 bits, i, 1, 31, 0xFF;
        { .reg .pred last; setp.eq.u32 last, x, 7; @last mov.b32 bits, 0; }
        mad.lo.u32 bits, i, 31, bits;""",
    )
    found = d4r(*BLEND, edited, "--good=cpu", f"--bad={library}").expect(0).report
    assert found["instruction"].startswith(blamed)


def test_a_fault_that_instrumenting_hides_is_said_to_vanish(capture, host_driver, tmp_path):
    library = doubles.build_zluda_like(tmp_path, host_driver, "gain;\\n  add.rn=>gain;\\n  add.rz")
    d4r(*BLEND, "--good=cpu", f"--bad={library}").expect(
        1, "vanishes once the kernel is instrumented"
    )


def test_a_fault_in_a_callee_is_found(capture):
    callee = ".func (.reg .f32 r) sum(.reg .f32 a, .reg .f32 b) {\n add.rn.f32 r, a, b;\n ret; }\n"
    module = samples.MODULE.replace(
        "add.rn.f32 value, value, t0;", "call (value), sum, (value, t0);"
    ).replace(".visible", callee + ".visible", 1)
    Path("good.ptx").write_text(module)
    Path("bad.ptx").write_text(module.replace("add.rn.f32 r", "add.rz.f32 r"))
    found = d4r(*BLEND, "--good=good.ptx", "--bad=bad.ptx", "--device=cpu").expect(0).report
    assert found["line"] == samples.line_of("add.rn.f32 r", module)


def test_approximations_within_their_bound_are_never_blamed(capture, backing, tmp_path):
    """The double's reciprocal rounds upward, which is within the ISA's 1 ULP."""
    library = doubles.build_zluda_like(tmp_path, backing, "rcp.approx.f32=>rcp.rp.f32")
    edited = samples.edited_module("mul.rn.f32 value, value, gain;", "rcp.approx.f32 value, value;")
    words = *BLEND, edited, "--good=cpu", f"--bad={library}"
    d4r(*words).expect(1, "passed over 2 that differ legally, by approximations")
    d4r(*words, "--pass-approximate").expect(1, "passed over")


def with_a_function_of_an_angle(statements):
    return samples.edited_module("mul.rn.f32 value, value, gain;", statements)


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize("angle", ["300.0", "-300.0", "1e6"])
def test_hoppers_error_at_a_wide_angle_is_passed_over(capture, name, angle):
    edited = with_a_function_of_an_angle(
        f"add.rn.f32 value, value, {angle}; {name}.approx.f32 value, value;"
    )
    words = *BLEND, edited, "--good=cpu", "--bad=cpu:nearest"
    d4r(*words).expect(1, "passed over")


@pytest.mark.parametrize(
    ("angle", "fault", "is_blamed"),
    [
        ("6.0", "add.rn.f32 value, 0fBE8F0F8C, 1e-5", True),  # the literals are the true sines
        ("7.0", "add.rn.f32 value, 0f3F283046, 1e-5", False),
        ("7.0", "add.rn.f32 value, 0f3F283046, 1e-4", True),
        ("314.0", "mov.f32 value, 0.5", True),
        ("315.0", "mov.f32 value, 0.5", False),
        ("315.0", "mov.f32 value, 0f7FFFFFFF", True),
        ("0f7F800000", "mov.f32 value, 0.5", True),
    ],
)
def test_a_sine_is_held_to_the_bound_for_its_angle(
    capture, host_driver, tmp_path, angle, fault, is_blamed
):
    sine = f"sin.approx.f32 value, {angle}"
    library = doubles.build_zluda_like(tmp_path, host_driver, f"{sine}=>{fault}")
    words = *BLEND, with_a_function_of_an_angle(f"{sine};"), "--good=cpu", f"--bad={library}"
    done = d4r(*words)
    if is_blamed:
        assert done.expect(0).report["instruction"].startswith("sin")
    else:
        done.expect(1, "passed over")
