"""Windows has no `pread` and no `flock`, and cannot move a folder that holds an open file."""

from pathlib import Path

from tests.helpers import contents, d4r, run_pytest


def test_a_capture_is_packed_replayed_and_unpacked(capture, right):
    d4r("pack", capture, "packed").expect(0)
    run_pytest("--d4r-capture=packed", f"--d4r-zluda={right}").expect(0, "4 identical")
    d4r("unpack", "packed", "back").expect(0)
    log = {Path("run/run.log"): b""}  # of which a pack keeps only the samplers
    assert contents(Path("back")) | log == contents(capture) | log


def test_a_recorded_pack_is_replaced(capture):
    for _ in range(2):
        d4r("record", capture, "out", "--device=cpu", "--pack", "--replace").expect(0)
    assert not list(Path().glob(".*"))
