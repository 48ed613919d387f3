"""Every shipped capture and recipe. `pytest suites --d4r-capture=DIR` runs this on yours."""


def test_matches_what_was_expected(d4r_replay, d4r_tolerance):
    assert d4r_replay == d4r_tolerance
