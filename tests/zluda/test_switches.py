import shutil
from pathlib import Path

import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.zluda.switches import switch_sets
from tests import doubles
from tests.helpers import d4r, run_pytest

CAPTURE = "--d4r-capture=capture"


def test_the_environment_is_the_set_unless_one_is_given(monkeypatch):
    monkeypatch.setenv("D4R_ZLUDA_WAVE64", "1")
    assert switch_sets([], Path())[0].environment()["D4R_ZLUDA_WAVE64"] == "1"
    assert "D4R_ZLUDA_WAVE64" not in switch_sets(["D4R_ZLUDA_WMMA=1"], Path())[0].environment()
    with pytest.raises(UsageError, match="Did you mean 'accuracy'"):
        switch_sets(["acuracy"], Path())


def test_diagnostics_are_no_part_of_a_profile():
    plain, verbose = switch_sets(
        ["D4R_ZLUDA_WMMA=1", "D4R_ZLUDA_WMMA=1,D4R_ZLUDA_VERBOSE=1"], Path()
    )
    assert plain.effective == verbose.effective
    assert plain.cache_key != verbose.cache_key


def test_sets_multiply_the_items_and_each_has_a_profile(capture, host_driver, tmp_path):
    library = doubles.build_zluda_like(
        tmp_path, host_driver, "mul.rn=>mul.rz if D4R_ZLUDA_FAST_MATH"
    )
    Path("pyproject.toml").write_text('[tool.d4r.switches]\nfast = "D4R_ZLUDA_FAST_MATH=1"\n')
    sets = "--d4r-switches=accuracy", "--d4r-switches=fast"
    results = (
        run_pytest(CAPTURE, f"--d4r-zluda={library}", *sets)
        .expect(1, "4 regressed, 4 identical")
        .report["results"]
    )
    assert all(("fast" in each["test"]) == (each["state"] == "regressed") for each in results)
    assert len({each["profile"] for each in results}) == 2


def test_a_rebuilt_library_gets_no_code_from_the_old_ones_cache(
    capture, zluda, host_driver, tmp_path
):
    words = CAPTURE, "--d4r-zluda=libnvcuda.so", "--d4r-frame=2"
    shutil.copy(zluda, tmp_path)
    run_pytest(*words).expect(0)
    doubles.build_zluda_like(tmp_path, host_driver, "mul.rn=>mul.rz")
    run_pytest(*words).expect(1, "1 regressed")


def test_doctor_runs_a_kernel_on_each_gpu_and_gives_fixes(zluda, monkeypatch):
    monkeypatch.setenv("DOUBLE_GPUS", "2")
    checks = {
        each["subject"].split()[0]: each
        for each in d4r("doctor", f"--zluda={zluda}", "--rocm=.", "--json")
        .expect(0)
        .report["checks"]
    }
    assert [checks[name]["state"] for name in ("cpu", "zluda:0", "zluda:1", "ROCm")] == [
        "ok"
    ] * 3 + ["missing"]
    assert "--rocm" in checks["ROCm"]["fix"]
    monkeypatch.setenv("DOUBLE_GPUS", "1")
    monkeypatch.setenv("DOUBLE_FAULT", "add.rn=>mul.rn")
    d4r("doctor", f"--zluda={zluda}", "--cache-dir=fresh").expect(1, "gave wrong values")
