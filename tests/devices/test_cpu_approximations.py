"""The approximate instructions, against what an H100 gave (see `benchmarks/approximations`)."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from benchmarks.approximations.fit import fit_row, sum_bounds
from benchmarks.approximations.forms import BLOCK, FORMS, Form, digests_on
from benchmarks.approximations.verify import cpu_digest, cpu_results
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.devices.cpu.numerics import sfu
from tests.devices.kernels import run_words
from tests.helpers import run_pytest

RECORDED = json.loads((Path(__file__).parent / "recorded" / "approximations.json").read_text())
ONE = 0x3F800000
# The H100's reciprocal of this is not the nearest one.
AWKWARD = 0x3F8005A9


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.opcode)
def test_blocks_of_edge_values_have_the_gpus_digests(form):
    recorded = RECORDED["block_digests"][form.opcode]
    assert {block: cpu_digest(form, int(block, 16)) for block in recorded} == recorded


@pytest.mark.parametrize(("opcode", "crc"), RECORDED["crc32_of_every_16392nd"].items())
def test_a_sweep_through_every_table_row_has_the_gpus_checksum(opcode, crc):
    numbers = np.arange(1 << 18, dtype=np.uint32) * 16392
    assert zlib.crc32(cpu_results(Form(opcode), numbers)) == crc


def test_the_measuring_kernel_gives_the_gpus_digest_on_the_cpu():
    form = Form("div.full.f32", is_sampled=True)
    assert digests_on(CpuDevice(), form, BLOCK)[0] == RECORDED["block_digests"][form.opcode]["0x0"]


def test_fitting_finds_a_shipped_row_again():
    x = np.arange(1 << sfu.X_BITS)
    results = sfu.exp2((ONE + x).astype(np.uint32))
    row = " ".join(map(str, fit_row(x, *sum_bounds("ex2", results))))
    assert f"\nex2 {row}\n" in sfu.TABLES_FILE.read_text()


def reciprocal_by(statements, device=None):
    unknown = f"shr.u32 r3, r0, 9; add.u32 r3, r3, {AWKWARD};"
    return run_words(f"{unknown} {statements}", device=device)[0]


def nearest_reciprocal():
    return np.reciprocal(np.uint32(AWKWARD).view(np.float32)).view(np.uint32)


@pytest.mark.parametrize("statement", ["rcp.approx.f32 r8, r3;", "div.full.f32 r8, 1.0, r3;"])
def test_only_a_nearest_device_gives_the_nearest_value(statement):
    assert reciprocal_by(statement) != nearest_reciprocal()
    assert reciprocal_by(statement, CpuDevice(nearest=True)) == nearest_reciprocal()


def test_the_two_devices_tell_themselves_apart():
    assert CpuDevice().info.driver == "Hopper approximations and fusions"
    assert CpuDevice(unfused=True).info.driver == "Hopper approximations"
    assert CpuDevice(nearest=True).info.driver == ""


@pytest.mark.parametrize(
    ("statements", "is_folded"),
    [
        (f"div.approx.f32 r8, 1.0, 0f{AWKWARD:X};", True),
        (f"mov.b32 r4, {AWKWARD}; mov.b32 r5, r4; div.full.ftz.f32 r8, 1.0, r5;", True),
        (f"mov.b32 r4, {AWKWARD}; rcp.approx.ftz.f32 r8, r4;", True),
        (f"mov.b32 r4, {AWKWARD}; mov.b32 r4, r3; rcp.approx.ftz.f32 r8, r4;", False),
        (f"mov.b32 r4, r3; mov.b32 r4, {AWKWARD}; rcp.approx.ftz.f32 r8, r4;", True),
        (f"mov.b32 r4, r3; bra on; mov.b32 r4, {AWKWARD}; on: rcp.approx.ftz.f32 r8, r4;", False),
    ],
)
def test_a_constant_is_worked_out_to_nearest_as_ptxas_does(statements, is_folded):
    assert (reciprocal_by(statements) == nearest_reciprocal()) == is_folded


SINE = Path(__file__).parent / "recorded" / "sine-by-0.1.0"


def test_a_capture_that_the_first_release_recorded_on_the_cpu_replays_with_its_values():
    run_pytest(f"--d4r-capture={SINE}", "--d4r-device=cpu").expect(
        0, "1 identical", "replayed as on cpu:nearest"
    )


BARE = "rcp.approx.ftz.f32"


# A pair is cancelled if the machine code of ptxas 12.9 and 13.5 has no reciprocal left of it.
@pytest.mark.parametrize(
    ("body", "equal"),
    [
        (f"{BARE} r3, r3; {BARE} r8, r3;", "mov.b32 r8, r3;"),
        (f"{BARE} r3, r3; {BARE} r3, r3; {BARE} r8, r3;", f"{BARE} r8, r3;"),
        (f"{BARE} r4, r3; mov.b32 r3, r4; div.approx.ftz.f32 r8, 3.0, r3;", "mul.f32 r8, 3.0, r3;"),
        (f"{BARE} r4, r3; div.approx.ftz.f32 r8, r4, r3;", None),
        (f"{BARE} r4, r3; div.full.ftz.f32 r8, 3.0, r4;", None),
        (f"{BARE} r4, r3; rcp.approx.f32 r8, r4;", None),
        (f"rcp.approx.f32 r4, r3; {BARE} r8, r4;", None),
        (f"div.approx.ftz.f32 r4, 1.0, r3; {BARE} r8, r4;", None),
    ],
)
def test_reciprocals_cancel_as_in_the_machine_code(body, equal):
    def results(statements, **variant):
        many = f"mad.lo.u32 r3, r0, 32749, 0x3F800000; {statements}"
        return run_words(many, block=256, device=CpuDevice(**variant)).tolist()

    assert results(body) == results(equal or body, unfused=True)
    assert (results(body) == results(body, unfused=True)) == (not equal)
