"""The captures that ship, which hold NVIDIA's answers."""

import re
import tomllib

import numpy as np
import pytest

from pytest_d4r.sources.capture.folder import Capture
from suites.conformance import forms
from suites.denoiser import scene
from tests import doubles, samples
from tests.helpers import DENOISER, ROOT, d4r, run_pytest

CAPTURES = ROOT / "captures"
CONFORMANCE = CAPTURES / "conformance"
RECIPES = {
    "conformance": ROOT / "suites" / "conformance" / "conformance.toml",
    "denoiser": ROOT / "suites" / "denoiser" / "denoiser.toml",
    "denoiser-plain": ROOT / "suites" / "denoiser" / "denoiser-plain.toml",
}
DENOISER_LAUNCHES = 18


def stored(capture, folder, pattern=""):
    store = Capture(capture).store
    names = [name for name in sorted(store.names(folder)) if re.match(pattern, name)]
    return [store.blob(f"{folder}/{name}").array for name in names]


def modules(capture):
    return [data.tobytes().decode() for data in stored(capture, "modules")]


@pytest.mark.parametrize("name", RECIPES)
def test_a_shipped_capture_was_recorded_on_an_nvidia_gpu(name):
    """Against its own recording, the CPU device would be right whatever it did."""
    description = Capture(CAPTURES / name).store.blob("d4r.toml").array
    provenance = tomllib.loads(description.tobytes().decode())["provenance"]
    assert (provenance["device"], provenance["architecture"]) == ("cuda", "sm_90")


def test_the_cpu_gives_nvidias_bits_for_every_launch():
    count = len(list(forms.launches())) + 2 * DENOISER_LAUNCHES
    run_pytest(f"--d4r-capture={CAPTURES}", "--d4r-device=cpu").expect(0, f"{count} identical")


@pytest.mark.parametrize(
    ("name", "compiler"), [("denoiser", "nvcc"), ("denoiser", "nvrtc"), ("denoiser-plain", "nvcc")]
)
def test_a_denoisers_recipe_gives_the_captures_outputs(name, compiler):
    words = f"--d4r-recipe={RECIPES[name]}", f"--d4r-compiler={compiler}", "--d4r-frame=3"
    run_pytest(*words, "--d4r-device=cpu").expect(0, "6 identical")


def test_the_suite_takes_any_capture(capture):
    words = f"--d4r-capture={capture}", "--d4r-device=cpu"
    run_pytest(ROOT / "suites", *words).expect(0, "4 identical")


def test_the_conformance_recipe_matches_its_capture():
    assert set(modules(CONFORMANCE)) == {launch["ptx"] for launch in forms.launches()}
    words = f"--d4r-recipe={RECIPES['conformance']}", "--d4r-kernel=max"
    assert len(run_pytest(*words, "--d4r-device=cpu").expect(0).states) > 30


def test_a_wrong_form_prints_its_operands(host_driver, tmp_path):
    faulty = doubles.build_zluda_like(tmp_path, host_driver, "add.rz.f32=>add.rn.f32")
    words = f"--d4r-capture={CONFORMANCE}", f"--d4r-zluda={faulty}", "--d4r-kernel=add.rz.f32"
    run_pytest(*words).expect(1, "add.rz.f32]", "operands of thread", "a = ", "b = ")


@pytest.mark.parametrize("name", ["denoiser", "denoiser-plain"])
def test_each_kernel_of_a_denoiser_has_a_module_of_its_own(name):
    assert [text.count(".entry ") for text in modules(CAPTURES / name)] == [1] * 6


def test_the_denoisers_images_and_matrices_use_only_forms_of_d4rs_build():
    # Upstream's parser has the first five. d4r's patch 0002 adds the rest.
    translated = {
        "tex.2d.v4.f32.f32",
        "ldmatrix.sync.aligned.m8n8.x2.shared.b16",
        "ldmatrix.sync.aligned.m8n8.x4.shared.b16",
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16",
        "mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16",
        "tex.base.2d.v4.f32.s32",
        "sust.b.2d.b32.zero",
        "sust.b.2d.v2.b16.zero",
        "sust.p.2d.v4.b32.zero",
    }
    used = re.findall(r"\b(?:tex|tld4|su..|w?mma|\w+matrix)\.[\w.]+", samples.denoiser_module())
    assert set(used) == translated


def test_upstreams_known_failures_name_shipped_launches():
    listed = tomllib.loads((ROOT / "suites" / "upstream-zluda.toml").read_text())
    names = [launch["name"] for launch in forms.launches()]
    shipped = {f"conformance-{number:06}-{name}" for number, name in enumerate(names, 1)}
    shipped |= {f"denoiser-{each.sequence:06}-{each.kernel}" for each in Capture(DENOISER).entries}
    assert set(listed["profiles"]["zluda-*"]) < shipped


def test_the_denoisers_reduce_noise():
    shape = (48, 64, 4)
    clean = scene.clean(shape, 3)

    def psnr(image):
        return -10 * np.log10(((image.reshape(shape) - clean)[..., :3] ** 2).mean())

    (display,) = stored(DENOISER, "dump", "launch-018-denoise_output-arg056")
    (plain,) = stored(CAPTURES / "denoiser-plain", "dump", "launch-018-denoise_output-arg080")
    before = psnr(scene.noisy(shape, 3))
    after = psnr(display / 255)
    assert after > before + 6
    assert psnr(plain.view(np.float16)) == pytest.approx(after, abs=0.1)
    page = " ".join((ROOT / "docs" / "suites.md").read_text().split())
    assert f"from {before:.1f} dB to {after:.1f} dB" in page


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_answers_to_the_findings_about_zluda_are_nvidias(device):
    recipe = f"--d4r-recipe={ROOT / 'suites' / 'zluda-findings'}"
    run_pytest(recipe, f"--d4r-device={device}").expect(0, "17 identical")


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_replays_it_bit_for_bit_and_records_it_again(name, tmp_path):
    shipped = Capture(CAPTURES / name)
    replayed = run_pytest(f"--d4r-capture={shipped.root}", "--d4r-device=cuda")
    replayed.expect(0, f"{len(shipped.entries)} identical")
    d4r("record", RECIPES[name], "again", "--device=cuda", "--pack").expect(0)
    # The CPU gives the shipped bits, whichever layout holds them.
    again = run_pytest(f"--d4r-capture={tmp_path / 'again'}", "--d4r-device=cpu")
    again.expect(0, f"{len(shipped.entries)} identical")
