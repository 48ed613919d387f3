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
    """Paths under /proc/self/cwd lead each process to its own folder, as on its own machine."""
    machines = [tmp_path / name for name in ("first", "second")]
    for folder in (tmp_path, *machines):
        samples.write_bridge(folder / "capture")
        samples.edited_module("mul.rn.f32", "mul.rz.f32", folder / "edited.ptx")
    own = {
        "capture": "capture",
        "ptx": "edited.ptx",
        "snapshots": "envelopes",
        "cache-dir": "cache",
        "html": "out.html",
    }
    words = [f"--d4r-{option}=/proc/self/cwd/{name}" for option, name in own.items()]
    words += [
        "--d4r-device=cpu",
        "--dist=load",
        *(f"--tx=popen//chdir={each}" for each in machines),
    ]
    run_pytest(*words, "--snapshot-update").expect(0, "2 workers")
    assert len(list(Path("envelopes").glob("cpu/*"))) == 2
    assert not [
        file
        for each in machines
        for file in each.rglob("*")
        if file.suffix in (".envelope", ".html")
    ]
    assert 'id="pictures-0"' in Path("out.html").read_text()
    run_pytest(*words).expect(0, "2 within, 2 identical")
