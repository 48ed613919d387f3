"""Calls against a baseline, and what a run makes of them."""

from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.kernels import Tolerance
from pytest_d4r.kernels.calls import CallFailed
from tests.helpers import d4r, run_pytest

PTX = """
.version 8.0
.target sm_89
.address_size 64
.visible .entry halve(.param .u64 p) {
    .reg .b32 i, v;
    .reg .b64 at;
    ld.param.u64 at, [p];
    mov.u32 i, %tid.x;
    mad.wide.u32 at, i, 4, at;
    ld.global.b32 v, [at];
    shr.s32 v, v, 1;
    st.global.b32 [at], v;
    ret;
}
"""
WRONG = PTX.replace("shr.s32", "shr.u32")
HEAD = "import numpy as np, pytest\n"
TESTS = """
import time
from hypothesis import given, settings, strategies as st

PAUSES = [0.3]  # as a compile is, longer than the deadline

@given(st.lists(st.integers(-9, 9), min_size=1, max_size=8))
@settings(derandomize=True)
def test_any(d4r_kernel, values):
    time.sleep(PAUSES.pop() if PAUSES else 0)
    d4r_kernel("halve.ptx", "halve")[1, len(values)](np.array(values, "i4"))

@pytest.mark.parametrize("value", [4, 6])
def test_positive(d4r_kernel, value):
    x = np.array([value], "i4")
    d4r_kernel("halve.ptx", "halve")[1, 1](x)
    assert x[0] == 2
"""
SWALLOWS = """
def test_swallows(d4r_kernel):
    halve = d4r_kernel("halve.ptx", "halve")[1, 1]
    with pytest.raises(AssertionError):
        halve(np.array([-2], "i4"))
    halve(np.array([2], "i4"))
"""
ONE_CALL = """
def test_one(d4r_kernel):
    d4r_kernel("halve.ptx", "halve")[1, 1](np.array([2], "i4"))
"""
IN_A_FIXTURE = """
@pytest.fixture(scope="module")
def halve(d4r_kernel):
    halve = d4r_kernel("halve.ptx", "halve")[1, 1]
    halve(np.array([8], "i4"))
    return halve

def test_one(halve):
    halve(np.array([2], "i4"))

def test_known(halve):
    halve(None)
"""
KNOWN = """version = 2
[profiles.cpu."own.test_own.test_known-halve"]
verdict = "unproven"
error = "input: no expected output"
"""


def write_tests(text):
    Path("own").mkdir()
    Path("own/halve.ptx").write_text(PTX)
    Path("own/test_own.py").write_text(HEAD + text)
    Path("wrong.ptx").write_text(WRONG)


def test_hypothesis_shrinks_a_fault_of_zluda_to_one_element(zluda, monkeypatch):
    write_tests(TESTS)
    monkeypatch.setenv("DOUBLE_FAULT", "shr.s32=>shr.u32")
    sides = (f"--d4r-zluda={zluda}", "--d4r-against=cpu")
    done = run_pytest("own", *sides, "--d4r-work=work", "--d4r-html=report.html")
    done.expect(1, "values=[-1]", "further (regressed)", "1 of 1 changed element differs")
    assert "running.py" not in done.text
    assert "Explanation" not in done.text
    assert "warning" not in done.text.lower()
    shrunk, right, own_check = done.report["results"]
    assert shrunk["calls"] > 2
    assert (shrunk["id"], shrunk["direction"]) == ("own.test_own.test_any-halve", "further")
    assert shrunk["rerun"].startswith("pytest own/test_own.py::test_any ")
    assert (right["outcome"], right["direction"]) == ("passed", "same")
    assert (own_check["outcome"], own_check["tag"]) == ("failed", "the test's own check")
    assert 'id="pictures-0">{"alloc-0"' in Path("report.html").read_text()
    found = d4r(
        *("bisect", "instruction", "--capture=work/own.test_own.test_any-halve"),
        *("--good=cpu", f"--bad={zluda}"),
    )
    found.expect(0, "shr.s32")


def test_a_swallowed_failure_fails_the_run():
    write_tests(SWALLOWS)
    done = run_pytest("own", "--d4r-device=cpu", "--d4r-ptx=wrong.ptx", "--d4r-against=cpu")
    done.expect(1, "1 passed", "failed, although their tests did not: own.test_own.test_swallows")


def test_a_gate_that_compared_no_call_fails():
    write_tests(ONE_CALL)
    done = run_pytest("own", "--d4r-device=cpu", "--d4r-against=cpu")
    done.expect(1, "1 passed", "no call of a kernel was compared", "both sides are the same")


def test_workers_send_the_calls_of_fixtures_and_known_failures_apply():
    write_tests(IN_A_FIXTURE)
    Path("known.toml").write_text(KNOWN)
    sides = ("--d4r-device=cpu", "--d4r-against=wrong.ptx", "--d4r-known-failures=known.toml")
    done = run_pytest("own", *sides, "-n1", "--d4r-arch=sm_80")
    done.expect(0, "1 passed, 1 xfailed", "1 identical, 1 known to fail")
    assert sorted(each["calls"] for each in done.report["results"]) == [1, 2]


def against(factory, text, suffix="ptx"):
    baseline = Path(f"baseline.{suffix}").absolute()
    baseline.write_text(text)
    return factory(against=str(baseline))


def test_a_baseline_that_fails_proves_nothing(factory):
    halve = against(factory, PTX.replace("ret;", "trap;"))(PTX, "halve")
    with pytest.raises(CallFailed, match=r"^unproven: .* only the baseline .* failed"):
        halve[1, 1](np.array([2], "i4"))


def test_a_candidate_that_fails_is_a_new_error(factory):
    halve = against(factory, PTX)(PTX.replace("ret;", "trap;"), "halve")
    with pytest.raises(CallFailed, match=r"^new error"):
        halve[1, 1](np.array([2], "i4"))


def test_a_call_that_changes_nothing_is_not_counted_as_compared(factory, journal):
    halve = against(factory, WRONG)(PTX, "halve")[1, 1]
    halve(np.array([0], "i4"))
    assert not journal.result().was_compared
    halve(np.array([2], "i4"))
    halve(np.array([0], "i4"))
    assert journal.result().was_compared


def test_bytes_with_no_type_are_mended_in_the_call(factory):
    halve = against(factory, WRONG)(PTX, "halve")[1, 1]
    with pytest.raises(CallFailed, match="type: pass it as an array of numbers"):
        halve(np.array([(-2,)], [("value", "i4")]))


def test_a_tolerance_covers_floats_alone(factory):
    source = "template <class T> __global__ void put(T* y) { *y = BASE + STEP; }"
    kernel = against(factory, source.replace("STEP", "2 * STEP"), "cu")
    options = {"defines": {"BASE": 2**23, "STEP": 1}, "tolerance": Tolerance(ulp=1)}
    y = np.zeros(1, "f4")
    kernel(source, "put<float>", **options)[1, 1](y)
    assert y[0] == 2**23 + 1
    with pytest.raises(CallFailed, match="further"):
        kernel(source, "put<int>", **options)[1, 1](np.zeros(1, "i4"))
    options["defines"]["STEP"] = 2
    with pytest.raises(CallFailed, match="max ULP 2"):
        kernel(source, "put<float>", **options)[1, 1](y)


def test_a_baseline_that_differs_from_itself_proves_nothing(factory, monkeypatch):
    halve = against(factory, WRONG)(PTX, "halve")[1, 1]
    runs = []
    steady = CpuDevice.run

    def unsteady(*arguments, **options):
        runs.append(steady(*arguments, **options))
        runs[-1].allocations[0][0] += len(runs) == 3  # the baseline's second run
        return runs[-1]

    monkeypatch.setattr(CpuDevice, "run", unsteady)
    with pytest.raises(CallFailed, match=r"^unproven: .* two runs on it differ"):
        halve(np.array([2], "i4"))


@pytest.mark.parametrize("candidate", [PTX, PTX.replace("ret;", "trap;")], ids=["differs", "fails"])
def test_a_baseline_that_fails_on_its_second_run_excuses_nothing(factory, monkeypatch, candidate):
    halve = against(factory, WRONG)(candidate, "halve")[1, 1]
    baseline_runs = []
    steady = CpuDevice.run

    def unsteady(device, launch, **options):
        if "shr.u32" in launch.module.ptx:
            baseline_runs.append(launch)
            if len(baseline_runs) == 2:
                raise DeviceError("a fault that comes and goes")
        return steady(device, launch, **options)

    monkeypatch.setattr(CpuDevice, "run", unsteady)
    with pytest.raises(CallFailed, match=r"^(further|new error)"):
        halve(np.array([-2], "i4"))


def test_a_baseline_that_takes_other_parameters_proves_nothing(factory):
    source = "__global__ void k({} a, float* y) {{ *y = a; }}"
    for old in ("double", "int"):
        Path("old.cu").write_text(source.format(old))
        kernel = factory(against=str(Path("old.cu").absolute()))(source.format("float"), "k")
        with pytest.raises(CallFailed, match="takes other parameters"):
            kernel[1, 1](1, np.zeros(1, "f4"))


def test_no_two_tests_share_a_kept_capture():
    test = (
        "@pytest.mark.parametrize('sign', '<>')\ndef test_it(d4r_kernel, sign):\n"
        "    d4r_kernel('../halve.ptx', 'halve')[1, 1](np.array([4], 'i4'))\n"
    )
    Path("halve.ptx").write_text(PTX)
    for folder in ("one", "two"):
        Path(folder).mkdir()
        Path(folder, "test_x.py").write_text(HEAD + test)
    words = "--import-mode=importlib", "--d4r-device=cpu", "--d4r-work=kept"
    run_pytest("one", "two", *words).expect(0, "4 passed")
    assert len(list(Path("kept").iterdir())) == 4
