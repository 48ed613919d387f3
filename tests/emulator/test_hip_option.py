"""--d4r-emulate, and --emulate on the commands."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.judge.known_failures import KnownFailures
from pytest_d4r.model import Outputs
from pytest_d4r.run.options import OPTIONS, anchor
from pytest_d4r.sources.capture.recording import save_recording, with_expected
from tests.emulator.on_hip import KERNEL, build_zluda, code_of, launch_with
from tests.helpers import d4r, run_pytest

UNKNOWN = 'asm("s_sendmsg 1");'


def save(*launches):
    outputs = Outputs({0: np.array([41, 42], "u4").view("u1")}, {})
    numbered = (replace(each, sequence=number) for number, each in enumerate(launches, 1))
    recorded = ((with_expected(each, outputs), "") for each in numbered)
    save_recording(Path("capture"), recorded, {}, packed=True, again=False)


def test_a_gate_fails_a_wrong_number_and_unjudged_code_that_changed(linked_zluda):
    save(
        launch_with("same", good=code_of(), bad=code_of()),
        launch_with("wrong", good=code_of(), bad=code_of("at[1] = at[0] + 2;")),
        launch_with("unknown", good=code_of(UNKNOWN), bad=code_of(UNKNOWN)),
        launch_with("changed", good=code_of(UNKNOWN), bad=code_of(UNKNOWN * 2)),
    )
    trivial = f"{KERNEL} doubled(float *at) {{ at[__builtin_amdgcn_workitem_id_x()] *= 2; }}"
    launch_with("plain", good=code_of(before=trivial))
    bad = build_zluda(Path("bad").absolute(), "bad", "libamdhip64.so")
    sides = f"--d4r-zluda={bad}", f"--d4r-against={linked_zluda}"
    done = run_pytest("--d4r-capture=capture", *sides, "--d4r-emulate=gfx1100")
    done.expect(1, "profile zluda-gfx1100-emulated", "no AMD GPU has confirmed")
    assert done.states == {1: "identical", 2: "regressed", 3: "unjudged", 4: "unjudged"}
    assert done.failed == [2, 4]


def test_a_native_object_is_validated_with_a_build_that_cannot_take_it(linked_zluda):
    save(launch_with(good=code_of("at[1] = 0;")))
    Path("native").mkdir()
    Path("native/probe.hsaco").write_bytes(code_of())
    words = "--d4r-capture=capture", f"--d4r-zluda={linked_zluda}", "--d4r-native=native"
    run_pytest(*words, "--d4r-emulate=gfx1100").expect(0, "probe.hsaco: validated by 1 launch")
    assert "zluda-gfx1100-emulated" in Path("native/build-info.json").read_text()


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ([], "no ZLUDA was found"),
        (["--d4r-device=cpu"], "--d4r-emulate would have no effect"),
        (["--d4r-time=3"], "would time the emulator"),
    ],
)
def test_no_other_device_stands_in_and_nothing_is_timed(capture, words, problem):
    run_pytest(f"--d4r-capture={capture}", "--d4r-emulate=gfx1100", *words).expect(4, problem)


@pytest.mark.parametrize(
    ("gpu", "problem"),
    [
        ("gfx1201", "Give it as gfx1201@MHZ"),
        ("gfx1010@1750", "as in gfx1010:xnack-"),
        ("gfx1100,gfx1201", "takes one GPU"),
    ],
)
def test_a_precompile_asks_for_what_a_key_holds(linked_zluda, gpu, problem):
    Path("k.ptx").write_text(launch_with().module.ptx)
    d4r("precompile", "k.ptx", f"--zluda={linked_zluda}", f"--emulate={gpu}").expect(2, problem)


def test_the_list_of_upstreams_failures_is_found_by_name_unless_a_file_has_it(tmp_path):
    def named():
        return Path(anchor(OPTIONS["known_failures"], "upstream-zluda", tmp_path))

    assert KnownFailures.read(named()).find("zluda-gfx1100-emulated", "conformance-000122-cnot.b32")
    Path("upstream-zluda").touch()
    assert named() == tmp_path / "upstream-zluda"
