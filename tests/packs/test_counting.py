"""Both ways to count pairs of bytes, whichever of them this processor would take."""

import numpy as np
import pytest

from pytest_d4r.judge import metrics
from pytest_d4r.model import ELEMENTS


@pytest.mark.parametrize("sorts_fast", [False, True])
def test_the_pairs_are_counted_alike(monkeypatch, sorts_fast):
    monkeypatch.setattr(metrics, "_sorts_fast", lambda: sorts_fast)
    expected, actual, before = np.random.default_rng(0).integers(0, 4, (3, 600_000), np.uint8) * 85
    errors = metrics.measure(ELEMENTS["u8"], expected, actual, before).errors
    distances = np.abs(expected.astype(int) - actual)
    assert errors.measured == ((expected != actual) | (expected != before)).sum()
    assert errors.differing == np.count_nonzero(distances)
    assert errors.squared == (distances**2).sum()
    assert errors.ulp_histogram[7:9].tolist() == [(distances == 85).sum(), (distances > 85).sum()]
