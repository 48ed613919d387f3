"""The test that runs when the command line names launches and no test path."""


def test_replay(d4r_replay: object, d4r_tolerance: object) -> None:
    # Not an `assert`, which `python -O` would drop from an installed package.
    if d4r_replay != d4r_tolerance:
        raise AssertionError("the replay is outside its envelope")
