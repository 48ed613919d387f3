"""Rewritten kernels, linked with helpers in PTX, give the bits of the originals."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.build.texture.recipe import KernelRecipe, link, rewrite
from pytest_d4r.model import Module
from pytest_d4r.run.devices import open_device
from pytest_d4r.run.side import DeviceChoice
from tests import samples
from tests.devices.kernels import launch_of
from tests.helpers import DENOISER, d4r, run, tool

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
STORE = "sust.b.2d.b32.zero [surface, {x, y}], {bits};"


def check(module, entry, *words):
    Path("m.ptx").write_text(module)
    Path("r.toml").write_text(f'version = 1\nkind = "texture"\n[[kernel]]\n{entry}\n')
    return d4r("texture", "m.ptx", "--recipe=r.toml", "--check-rewrite", *words)


def assembles(module):
    Path("linked.ptx").write_text(module.ptx)
    return run(tool("ptxas"), "-arch=sm_89", "linked.ptx", "-o", "linked.cubin").expect(0)


@DEVICES
def test_the_denoisers_output_kernel(device):
    calls = {"cvt.rn.f16x2.e4m3x2": "d4r_dec_e4m3x2"}
    entry = 'name = "denoise_output"\nroundf = true\ncalls."cvt.rn.f16x2.e4m3x2" = "d4r_dec_e4m3x2"'
    done = check(samples.denoiser_module(), entry, f"--capture={DENOISER}", f"--device={device}")
    assert (
        done.expect(0, "b32=1 b16=1 v4b16=0 p=2 rz=2 d4r_dec_e4m3x2=1").text.count(": identical")
        == 3
    )
    edited = rewrite(
        Module(samples.denoiser_module(), "m"), "denoise_output", KernelRecipe("", calls=calls)
    ).edited
    assert "sust" not in edited.ptx.replace("d4r_sust", "")
    assembles(link(edited, None))


@DEVICES
@pytest.mark.parametrize(
    "store",
    [
        "setp.eq.u32 first, y, 1; @!first sust.b.2d.b32.zero\n\t[ surface,{x,y} ] , { bits } ;",
        "sust.b.2d.b32.zero [surface, {x, 2}], {0x7F};  // sust.b.2d.b32.zero in a comment",
        "{ .reg .b16 x1, y; .reg .b32 row; mov.u32 row, %ctaid.x; mov.b32 {x1, y}, bits; "
        "sust.b.2d.v2.b16.zero [surface, {x, row}], {y, x1}; }",
    ],
    ids=["guard-and-spacing", "immediates", "inline-block"],
)
def test_odd_stores_come_out_right(capture, device, store):
    module = samples.MODULE.replace(STORE, store, 1)
    check(module, 'name = "blend_kernel"', "--capture=capture", f"--device={device}").expect(
        0, "identical"
    )
    assembles(link(rewrite(Module(module, "m"), "blend_kernel", KernelRecipe("")).edited, None))


def test_only_the_kernel_and_its_callees_are_touched_and_other_stores_are_reported():
    callee = (
        ".func f(.reg .b64 s) { sust.b.2d.b32.zero [s, {0, 0}], {1};\nsust.b.2d.b8.trap [s, {0, "
        "0}], {1}; ret; }\n"
    )
    module = samples.MODULE.replace(".visible", callee + ".visible", 1).replace(
        STORE, f"call f, (surface); {STORE}", 1
    )
    rewritten = rewrite(Module(module, "m"), "blend_kernel", KernelRecipe(""))
    assert (rewritten.counts["b32"], rewritten.edited.ptx.count(STORE)) == (2, 2)
    assert rewritten.stores_left == ["line 6: sust.b.2d.b8.trap [s, {0, 0}], {1};"]


@DEVICES
def test_roundf_keeps_every_bit(device):
    halves = np.arange(-40, 40, dtype=np.float32) / 2
    edges = np.array(
        [0.0, 1e-45, 1e-38, 2**23 - 0.5, 2**23 + 1, 2**24 + 2, 3.4028235e38, np.inf, np.nan],
        np.float32,
    )
    near = np.concatenate([halves, edges, -edges])
    values = np.resize(
        np.concatenate([near, *(np.nextafter(near, np.float32(to)) for to in (0, 1e38))]), 320
    )
    body = """ld.global.b32 r1, [at]; and.b32 r2, r1, 0x80000000; or.b32 r2, r2, 0x3F000000;
        add.rz.ftz.f32 r3, r1, r2; cvt.rzi.f32.f32 r4, r3; st.global.b32 [at], r4;"""
    launch = launch_of(body, values, 320)
    edited = rewrite(launch.module, "k", KernelRecipe("")).edited
    assert ".rz." not in edited.ptx
    with closing(open_device(DeviceChoice.parse(device))) as opened:
        before, after = (
            opened.run(each).allocations[0].tobytes()
            for each in (launch, replace(launch, module=edited))
        )
    assert before == after
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            np.frombuffer(after, np.float32),
            np.trunc(values + np.copysign(0.5, values.astype(float))),
        )


def splice(place, expect, ptx):
    return (
        f'name = "blend_kernel"\nstores = false\n[[kernel.splice]]\n{place}\nexpect = '
        f'"{expect}"\nptx = "{ptx}"'
    )


def test_splices_are_checked_against_their_text_and_by_replay(capture):
    line, words = samples.line_of("add.rn.f32"), ("--capture=capture", "--device=cpu")
    lines, added = f"lines = [{line}, {line}]", "add.rn.f32 value, value, t0;"
    check(samples.MODULE, splice(lines, added, "add.rn.f32 value, t0, value;"), *words).expect(
        0, "splice=1", "identical"
    )
    check(samples.MODULE, splice(lines, added, "sub.rn.f32 value, t0, value;"), *words).expect(
        1, "differs on cpu"
    )
    check(samples.MODULE, splice(lines, "mul.rn.f32", ""), *words).expect(
        2, "expect: this text is not at the cut"
    )
    check(samples.MODULE, splice(f"after = {line}", added, "ret;"), *words).expect(
        1, "differs on cpu"
    )
    check(
        samples.MODULE,
        splice("body = true", added, "call helper; ret;").replace(
            "stores", 'declarations = ".extern .func helper();"\nstores'
        ),
        *words,
    ).expect(1, "ptx_helpers")


@DEVICES
def test_a_store_of_four_halves_becomes_a_call(device):
    samples.write_bridge("capture", {1: "blend_kernel"})
    store = (
        "{ .reg .b16 low, high; mov.b32 {low, high}, bits; shl.b32 x, x, 1; "
        "sust.b.2d.v4.b16.zero [surface, {x, y}], {low, high, high, low}; }"
    )
    module = samples.MODULE.replace("sust.b.2d.b32.zero [surface, {x, y}], {bits};", store)
    done = check(module, 'name = "blend_kernel"', "--capture=capture", f"--device={device}")
    done.expect(0, "b32=0 b16=0 v4b16=1 p=0", ": identical")
