"""The captures that ship, which hold NVIDIA's answers."""

import numpy as np
import pytest

from pytest_d4r.capture.folder import Capture
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.replay.rig import Rig
from pytest_d4r.settings import Settings
from suites.denoiser import scene
from tests import doubles
from tests.helpers import DENOISER, ROOT, d4r, run_pytest

CONFORMANCE = ROOT / "captures" / "conformance"
ENVELOPES = f"--d4r-snapshots={ROOT / 'suites' / 'envelopes'}"


def test_the_cpu_gives_nvidias_bits_for_every_form_that_is_not_approximate():
    results = (
        run_pytest(f"--d4r-capture={CONFORMANCE}", "--d4r-device=cpu").expect(0).report["results"]
    )
    inexact = [each["id"] for each in results if each["state"] != "identical"]
    assert len(results) > 1200
    assert all("approx" in name or "div.full" in name for name in inexact)
    stated = f"{len(results) - len(inexact):,} are identical and {len(inexact)} are within"
    assert stated in " ".join((ROOT / "docs" / "cpu-device.md").read_text().split())


def test_the_denoiser_passes_on_the_cpu_with_the_blessed_bits():
    run_pytest(f"--d4r-capture={DENOISER}", "--d4r-device=cpu", ENVELOPES, "--d4r-strict").expect(
        0, "2 within, 16 identical"
    )


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_the_denoisers_recipe_gives_the_captures_outputs(compiler):
    words = f"--d4r-recipe={ROOT / 'suites' / 'denoiser'}", f"--d4r-compiler={compiler}"
    run_pytest(*words, "--d4r-device=cpu", ENVELOPES).expect(0, "18 passed")


def test_the_suite_takes_any_capture(capture):
    run_pytest(ROOT / "suites", f"--d4r-capture={capture}", "--d4r-device=cpu").expect(
        0, "4 identical"
    )


def test_the_conformance_recipe_matches_its_capture():
    words = f"--d4r-recipe={ROOT / 'suites' / 'conformance'}", "--d4r-kernel=max"
    assert len(run_pytest(*words, "--d4r-device=cpu").expect(0).states) > 30


def test_a_wrong_form_prints_its_operands(host_driver, tmp_path):
    faulty = doubles.build_zluda_like(tmp_path, host_driver, "add.rz.f32=>add.rn.f32")
    words = f"--d4r-capture={CONFORMANCE}", f"--d4r-zluda={faulty}", "--d4r-kernel=add.rz.f32"
    run_pytest(*words).expect(1, "add.rz.f32]", "operands of thread", "a = ", "b = ")


def test_the_denoiser_reduces_noise():
    launch = Rig(Settings(capture=(DENOISER,))).selection.cases[-1].load(CpuDevice())
    display = launch.surfaces[-1]
    clean, images = (
        scene.clean((48, 64, 4), 3),
        (scene.noisy((48, 64, 4), 3), display.shape.texels(display.expected.array) / 255),
    )
    before, after = (-10 * np.log10(((image - clean)[..., :3] ** 2).mean()) for image in images)
    assert f"from {before:.1f} dB to {after:.1f} dB" in " ".join(
        (ROOT / "docs" / "suites.md").read_text().split()
    )
    assert after > before + 6


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["denoiser", "conformance"])
def test_a_gpu_replays_it_bit_for_bit_and_records_it_again(name, tmp_path):
    shipped = Capture(ROOT / "captures" / name)
    run_pytest(f"--d4r-capture={shipped.root}", "--d4r-device=cuda").expect(
        0, f"{len(shipped.entries)} identical"
    )
    d4r(
        "record", ROOT / "suites" / name / f"{name}.toml", "again", "--device=cuda", "--pack"
    ).expect(0)
    again = Capture(tmp_path / "again").store
    for file in (f"dump/{each}" for each in shipped.store.names("dump")):
        assert again.blob(file) == shipped.store.blob(file)
