"""Several workers, GPUs and machines."""

from pathlib import Path

from pytest_d4r.support.threads import usable_cores
from tests import samples
from tests.helpers import run_pytest


def test_workers_spread_over_the_gpus_even_with_one_module(zluda, monkeypatch):
    samples.write_bridge("capture", dict.fromkeys(range(1, 17), "blend_kernel"))
    monkeypatch.setenv("DOUBLE_GPUS", "2")
    done = run_pytest("--d4r-capture=capture", f"--d4r-zluda={zluda}", "-n2").expect(
        0, "16 identical"
    )
    assert all(f"test double {gpu}" in str(done.report["devices"]) for gpu in (0, 1))


def test_n_auto_allows_for_gpu_memory(capture, zluda, monkeypatch):
    words = "--d4r-capture=capture", f"--d4r-zluda={zluda}", "-n", "auto", "--d4r-frame=2"
    monkeypatch.setenv("DOUBLE_MEGABYTES", "1500")
    run_pytest(*words).expect(0, "1/1 worker")
    monkeypatch.setenv("DOUBLE_MEGABYTES", "2500")
    run_pytest(*words).expect(0, f"{min(usable_cores(), 2)} worker")


def test_workers_that_share_no_folder_send_snapshots_and_reports_back(tmp_path):
    """The path of the envelopes leads each process into a working folder of its own."""
    samples.write_bridge(tmp_path / "capture")
    machines = [tmp_path / name for name in ("first", "second")]
    places = [f"--tx=popen//chdir={each}//env:D4R_CACHE_DIR={each / 'cache'}" for each in machines]
    words = (
        "--d4r-capture=capture",
        "--d4r-device=cpu",
        "--dist=load",
        "--d4r-snapshots=/proc/self/cwd/envelopes",
    )
    changed = samples.edited_module("mul.rn.f32", "mul.rz.f32")
    run_pytest(*words, *places, changed, "--snapshot-update", "--d4r-html=out.html").expect(
        0, "2 workers"
    )
    assert len(list(Path("envelopes").glob("cpu/*"))) == 2
    assert not [file for each in machines for file in each.rglob("*.envelope")]
    assert 'id="pictures-0"' in Path("out.html").read_text()
    run_pytest(*words, *places, changed).expect(0, "2 within, 2 identical")
