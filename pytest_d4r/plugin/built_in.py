"""The test of each launch that no test of the user's checks. Its file is known as pytest-d4r.py."""


def test_replay(d4r_replay: object, d4r_tolerance: object) -> None:
    # Not an `assert`, which `python -O` would drop from an installed package.
    if d4r_replay != d4r_tolerance:
        raise AssertionError("the replay is outside its envelope")
