from contextlib import closing

import pytest

from pytest_d4r.bisect.judge import CannotTell, Judge
from pytest_d4r.errors import DeviceError
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from pytest_d4r.zluda.switches import Switches


def fail(*_, **__):
    """A test double of a device's `run`."""
    raise DeviceError("the GPU does not answer")


def test_a_candidate_is_not_good_because_the_good_side_has_stopped(capture, monkeypatch):
    with Run(Options(device="cpu", capture=(capture,), kernel=("mix_kernel",))) as run:
        good = run.candidate()
        with closing(run.open(good.choice, Switches((("ANY", "1"),)))) as bad:
            monkeypatch.setattr(bad.backend, "run", fail)
            judge = Judge(run, good, bad)
            assert judge.shown_by(bad)
            monkeypatch.setattr(good.backend, "run", fail)
            with pytest.raises(CannotTell, match="cannot be compared with the good side"):
                judge.shown_by(bad)
