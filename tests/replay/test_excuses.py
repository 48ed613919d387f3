"""A candidate cannot hide behind a failure of the baseline."""

from pathlib import Path

import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.run.examination import Examination
from pytest_d4r.run.options import Options
from pytest_d4r.run.session import open_session
from tests import samples
from tests.helpers import d4r, flip_bit, run_forked

MODULE = (
    samples.HEAD
    + """
.visible .entry aim(.param .u64 p) {
    .reg .b64 at;
    ld.param.u64 at, [p];
    st.global.u32 [at], 4;
    ret;
}
.visible .entry store(.param .u64 p) {
    .reg .b64 at, step; .reg .b32 offset;
    ld.param.u64 at, [p];
    ld.global.u32 offset, [at];
    cvt.u64.u32 step, offset;
    add.u64 at, at, step;
    st.global.u32 [at], 1;
    ret;
}
"""
)
RECIPE = """version = 1
source = "module.ptx"
buffers.x = { type = "u32", shape = 2 }
[[launch]]
kernel = "aim"
grid = 1
block = 1
args = ["x"]
check = false
[[launch]]
kernel = "store"
grid = 1
block = 1
args = ["x"]
reference = "reference.py:store"
"""


def first_verdict(monkeypatch, run, **options):
    """`run` is a test double of the devices, which is told whether the candidate is running."""
    real_run = CpuDevice.run
    with open_session(Options(device="cpu", against="cpu:nearest", **options)) as session:
        candidate, baseline = session.sides()
        # The two would otherwise count as one side.
        monkeypatch.setattr(type(candidate), "runs_as", lambda *_: False)

        def double(device, launch, **limits):
            return run(device is candidate.backend, launch, real_run(device, launch, **limits))

        monkeypatch.setattr(CpuDevice, "run", double)
        return outcome(Examination(session, session.plan.cases[0], candidate, baseline).evidence)


def test_a_baseline_that_fails_once_is_asked_again(capture, monkeypatch):
    failures = [DeviceError("a fault that comes and goes")]

    def run(is_candidate, launch, outputs):
        if is_candidate:
            outputs.allocations[1][4] = 8
        elif failures:
            raise failures.pop()
        return outputs

    verdict = first_verdict(monkeypatch, run, capture=(capture,))
    assert (verdict.outcome, verdict.direction) == ("failed", "further")


def test_a_candidate_gives_back_the_memory_that_the_baseline_lacks(capture, monkeypatch):
    closed = []
    monkeypatch.setattr(CpuDevice, "close", lambda device: closed.append(device))

    def run(is_candidate, launch, outputs):
        if is_candidate:
            outputs.allocations[1][4] = 8
        elif not closed and launch.kernel in samples.KERNELS:
            raise DeviceError("cuMemAlloc_v2 failed with error 2: CUDA_ERROR_OUT_OF_MEMORY")
        return outputs

    verdict = first_verdict(monkeypatch, run, capture=(capture,))
    assert (verdict.outcome, verdict.direction) == ("failed", "further")


def test_a_candidate_that_hangs_the_gpu_for_both_sides_fails(capture, monkeypatch):
    def run(*_):
        raise DeviceError("the GPU does not answer")

    verdict = first_verdict(monkeypatch, run, capture=(capture,))
    assert (verdict.outcome, verdict.state) == ("failed", "unproven")
    assert "cannot run even a trivial kernel" in verdict.reasons[0]


@pytest.mark.parametrize(
    ("is_old_fault", "ending"), [(False, ("failed", "unproven")), (True, ("xfailed", "error"))]
)
def test_inputs_that_the_candidate_spoilt_excuse_nothing(monkeypatch, is_old_fault, ending):
    Path("module.ptx").write_text(MODULE)
    Path("recipe.toml").write_text(RECIPE)
    Path("reference.py").write_text("def store(x):\n    return {'x': [x[0], 1]}\n")

    def run(is_candidate, launch, outputs):
        if launch.kernel == "aim" and (is_candidate or is_old_fault):
            outputs.allocations[0][0] = 64  # beyond the buffer
        return outputs

    verdict = first_verdict(monkeypatch, run, recipe=(Path("recipe.toml").absolute(),))
    assert (verdict.outcome, verdict.state) == ending


def test_each_report_warns_of_a_launch_that_was_not_gated(capture):
    flip_bit(samples.dump(capture, 998, 16), 0)
    samples.edited_module("[small+4], 7", "[small+64], 7", "old.ptx")
    words = "--d4r-capture=capture", "--d4r-device=cpu", "--d4r-against=old.ptx", "--d4r-shard=1/1"
    done = run_forked(*words, "--d4r-json=run.json")
    warning = "WARNING: 1 launch failed on the candidate and could not be gated"
    cause = "not gated: capture-000998-blend_kernel on cpu: the baseline failed: "
    done.expect(0, "1 xfailed", warning, cause)
    d4r("merge", "run.json", "--markdown=all.md", "--html=all.html").expect(0, warning, cause)
    assert warning in Path("all.md").read_text()
    assert warning in Path("all.html").read_text()
