"""A one-line fault in real ZLUDA, from the gate to the instruction."""

import pytest

from tests.helpers import ROOT, d4r, run_pytest

pytestmark = pytest.mark.zluda

CONFORMANCE = ROOT / "captures" / "conformance"


def test_the_gate_fails_just_the_forms_with_the_wrong_instruction(real_zluda, wrong_zluda):
    done = run_pytest(
        f"--d4r-capture={CONFORMANCE}",
        f"--d4r-zluda={wrong_zluda}",
        f"--d4r-against={real_zluda}",
        "--d4r-emulate=gfx1100",
        *("-k", "sad or popc.b or mul.wide"),
    )
    done.expect(1, "3 further", "9 same")
    failed = [each["id"] for each in done.report["results"] if each["outcome"] == "failed"]
    assert {name.rpartition("-")[2] for name in failed} == {"sad.s16", "sad.s32", "sad.s64"}


def test_the_bisection_names_the_instruction(real_zluda, wrong_zluda):
    launch = f"--capture={CONFORMANCE}", "--kernel=sad.s32"
    sides = f"--good={real_zluda}", f"--bad={wrong_zluda}", "--emulate=gfx1100"
    d4r("bisect", "instruction", *launch, *sides).expect(
        0, "its result differs although its operands agree", "sad.s32 d, a, b, c;"
    )
