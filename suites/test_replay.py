"""Every shipped capture and recipe. `pytest suites --d4r-capture=DIR` runs these on yours."""

import numpy as np
import pytest


def test_matches_what_was_expected(d4r_replay, d4r_tolerance):
    assert d4r_replay == d4r_tolerance


@pytest.mark.d4r(kernel="*output*")
def test_output_is_finite_wherever_the_expected_one_is(d4r_replay):
    assert d4r_replay.expected_surfaces
    for offset, expected in d4r_replay.expected_surfaces.items():
        assert np.isfinite(d4r_replay.surfaces[offset][np.isfinite(expected)]).all()
