"""A checkout of ZLUDA and a zluda_trace folder, here imitations of their layouts."""

from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.errors import UsageError
from pytest_d4r.run.options import Options
from pytest_d4r.run.run import Run
from pytest_d4r.sources.capture.zluda_tests import read_array
from tests import samples
from tests.helpers import contents, run_pytest

KERNEL = """.visible .entry NAME(.param .u64 input, .param .u64 output) {
  .reg .b32 v; .reg .b64 at; ld.param.u64 at, [input]; ld.u32 v, [at]; add.u32 v, v, 1;
  st.u32 [at], 9; ld.param.u64 at, [output]; st.u32 [at], v; ret; }"""
WARP = """.visible .entry lanes(.param .u64 output) {
  .reg .b32 i; .reg .b64 at; mov.u32 i, %tid.x; ld.param.u64 at, [output];
  mad.wide.u32 at, i, 4, at; st.u32 [at], 7; ret; }"""
LISTING = """
test_ptx!(only_llvm);
test_ptx!(right, [1u32], [2u32]);
// test_ptx!(left_out, [1u32], [2u32]);
test_ptx_with_32!(
    wrong,
    [1u32], // a remark
    [3u32]
);
test_ptx_warp!(lanes, [7u32; 64]);
test_ptx!(computed, [one()], [2u32]);
"""


def test_a_checkouts_tests_are_items():
    folder = Path("ZLUDA/ptx/src/test/spirv_run")
    folder.mkdir(parents=True)
    (folder / "mod.rs").write_text(LISTING)
    (folder / "lanes.ptx").write_text(samples.HEAD + WARP)
    for name in ("right", "wrong", "computed"):
        (folder / f"{name}.ptx").write_text(samples.HEAD + KERNEL.replace("NAME", name))
    before = contents(Path("ZLUDA"))
    done = run_pytest("--d4r-capture=ZLUDA", "--d4r-device=cpu")
    done.expect(1, "the expression `one()`", "--d4r-capture=ZLUDA --d4r-kernel=wrong")
    assert {each["kernel"]: each["state"] for each in done.report["results"]} == {
        "right": "identical",
        "wrong": "regressed",
        "lanes": "identical",
        "computed": "unproven",
    }
    assert contents(Path("ZLUDA")) == before


@pytest.mark.parametrize(
    ("text", "dtype", "bits"),
    [
        ("1, -2", "i4", [1, 0xFFFF_FFFE]),
        ("1.5", "f8", [0x3FF8 << 48]),
        ("0x1f32, 0b11_u16,", "u2", [0x1F32, 3]),
        ("2f32, -0.5, 1e0", "f4", [0x4000_0000, 0xBF00_0000, 0x3F80_0000]),
        ("7u8; 3", "u1", [7, 7, 7]),
        ("u64::MAX, u64::min_value()", "u8", [2**64 - 1, 0]),
        ("-std::f32::INFINITY, f32::from_bits(0x7fa00001)", "f4", [0xFF80_0000, 0x7FA0_0001]),
        ("half::f16::from_f32(1.0), f16::MAX", "f2", [0x3C00, 0x7BFF]),
        ("f16::NAN.to_bits()", "u2", [0x7E00]),
        ("std::f32::consts::PI / 2f32", "f4", [0x3FC9_0FDB]),
    ],
)
def test_rust_arrays_are_read_to_the_bit(text, dtype, bits):
    array = read_array(text)
    assert array.dtype == np.dtype(dtype)
    assert array.view(f"u{array.itemsize}").tolist() == bits


@pytest.mark.parametrize("text", ["", "1u8, 2u16", "256u8", "1, 2.5", "1 + 1", "f32::E", "0; N"])
def test_what_is_not_known_is_never_guessed(text):
    with pytest.raises(ValueError):  # noqa: PT011
        read_array(text)


def test_a_trace_gives_modules_and_no_launches():
    folder = Path("trace/program").absolute()
    folder.mkdir(parents=True)
    (folder / "log.txt").write_text("cuInit(Flags: 0) -> CUDA_SUCCESS\n")
    (folder / "module_0001_01.elf").write_bytes(b"\x7fELF")
    (folder / "module_0001_02.ptx").write_text(samples.HEAD + WARP)
    for path in (folder, folder.parent):
        cases = Run(Options(capture=(path,), compile_only="gfx1100")).cases
        assert [each.names for each in cases] == [("lanes",)]
        with pytest.raises(UsageError, match=r"from zluda_trace.*`d4r capture`"):
            _ = Run(Options(capture=(path,))).cases
