"""A candidate cannot hide behind a failure of the baseline."""

from pathlib import Path

import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError, OutOfMemoryError
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from tests import samples
from tests.helpers import flip_bit, run_forked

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
    with Run(Options(device="cpu", against="cpu:nearest", **options)) as opened:
        candidate, baseline = opened.sides()
        # The two would otherwise count as one side.
        monkeypatch.setattr(type(candidate), "is_same", lambda *_: False)

        def double(device, launch, **limits):
            return run(device is candidate.backend, launch, real_run(device, launch, **limits))

        monkeypatch.setattr(CpuDevice, "run", double)
        return opened.examine(opened.cases[0], candidate, baseline).verdict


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
            raise OutOfMemoryError("cuMemAlloc_v2 failed with error 2: CUDA_ERROR_OUT_OF_MEMORY")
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


def test_a_baseline_that_cannot_run_a_launch_does_not_excuse_wrong_outputs(capture):
    flip_bit(samples.dump(capture, 998, 16), 0)
    samples.edited_module("[small+4], 7", "[small+64], 7", "old.ptx")
    done = run_forked("--d4r-capture=capture", "--d4r-device=cpu", "--d4r-against=old.ptx")
    done.expect(1, "1 failed", "blend_kernel", "not compared", "the baseline failed: ")
