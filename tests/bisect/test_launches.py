from pathlib import Path

from tests import samples
from tests.helpers import DENOISER, d4r

WORDS = "bisect", "launches", "--device=cpu"


def test_an_error_is_carried_through_arenas_and_through_history():
    module = samples.denoiser_module()
    Path("edited.ptx").write_text(module.replace("cvt.rn.f16x2.f32", "cvt.rz.f16x2.f32", 2))
    answer = (
        d4r(*WORDS, f"--capture={DENOISER}", "--ptx=edited.ptx", "--frame=2-3", "--json")
        .expect(0)
        .report
    )
    rows = {(each["kernel"], each["frame"]): each for each in answer["launches"]}
    assert answer["first"] == "denoiser-000007-denoise_accumulate"
    assert (
        rows["denoise_output", 2]["alone"]["differing"]
        == 0
        < rows["denoise_output", 2]["carried"]["differing"]
    )
    last = rows["denoise_accumulate", 3]
    assert last["carried"]["psnr"] < last["alone"]["psnr"]


def test_a_clean_capture_has_nothing_to_follow(capture):
    d4r(*WORDS, "--capture=capture").expect(1, "all 4 launches match")


def test_the_windows_layout_has_no_order():
    samples.write_windows("windows")
    d4r(*WORDS, "--capture=windows").expect(2, "no order")
