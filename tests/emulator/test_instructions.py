"""Instructions that the kernels for both vendors do not reach, against the ISA's definitions.

A case's sources are in v1, v2 and v3, and also in s11, s12 and s13. Its result is v10, which starts
as OLD, or s10 if it names that. v0 is the lane's number.
"""

import math
import struct
from functools import cache

import numpy as np
import pytest

from pytest_d4r.devices.emulator.faults import Unjudged
from tests.emulator.programs import TARGETS, Gpu, assemble

OLD = 0x11112222
INFINITY, QUIET, SIGNALING, INVALID = 0x7F800000, 0x7FC00001, 0x7F800002, 0xFFC00000
SCC = "; s_cselect_b32 s10, 1, 0"
LDS = "v_lshlrev_b32 v5, 2, v0; s_mov_b32 exec_lo, 0xffff; ds_store_b32 v5, v1"
ALL = "s_mov_b32 exec_lo, -1; v_readfirstlane_b32 s10, v10"


def on_lds(instruction):
    """What it leaves in a word that held the first source."""
    return f"{LDS}; {instruction}; ds_load_b32 v10, v5; {ALL}"


BOTH = [
    ("s_absdiff_i32 s10, s11, s12", (-2, 5), 7),
    ("s_cls_i32 s10, s11", (0xFFFF3333,), 16),
    ("s_cls_i32 s10, s11", (-1,), -1),
    ("s_bcnt0_i32_b32 s10, s11", (0xF0F,), 24),
    ("s_mov_b32 s10, 5; s_bitset1_b32 s10, s11; s_bitset0_b32 s10, 2", (33,), 3),
    ("s_bfe_i32 s10, s11, s12", (0x0F80, 0x080004), -8),
    ("s_bfe_u32 s10, s11, s12", (0xF0000000, 0x200004), 0x0F000000),
    ("s_bfm_b64 s[20:21], s11, s12; s_mov_b32 s10, s21", (8, 28), 15),
    ("s_ashr_i64 s[20:21], 0x80000000, 4; s_mov_b32 s10, s21", (), -1),
    ("s_mov_b64 s[20:21], 0x80000000; s_mov_b32 s10, s21", (), 0),
    ("s_pack_hl_b32_b16 s10, s11, s12", (0x12345678, 0x9ABCDEF0), 0xDEF01234),
    (f"s_lshl3_add_u32 s20, s11, s12{SCC}", (0x1FFFFFFF, 8), 1),
    (f"s_add_i32 s20, s11, s12{SCC}", (0x7FFFFFFF, 1), 1),
    (f"s_add_i32 s20, s11, s12{SCC}", (-1, 1), 0),
    (f"s_min_i32 s20, s11, s12{SCC}", (-1, 1), 1),
    ("s_mov_b32 s10, 7; s_mulk_i32 s10, 0xfffe", (), -14),
    ("s_mov_b32 m0, 2; s_movrels_b32 s10, s11", (1, 2, 3), 3),
    ("s_mov_b32 m0, 9; v_movreld_b32 v1, v2", (1, 2), 2),
    ("s_call_b64 s[20:21], 1; s_branch 2; s_mov_b32 s10, 9; s_setpc_b64 s[20:21]", (), 9),
    ("s_setreg_b32 hwreg(1, 2, 4), s11; s_getreg_b32 s10, hwreg(1, 0, 8)", (0x19,), 0xE4),
    (
        "s_getreg_b32 s20, hwreg(29); s_getreg_b32 s21, hwreg(29); s_cmp_gt_u32 s21, s20" + SCC,
        (),
        1,
    ),
    ("s_trap 3; s_mov_b32 s10, 1", (), 1),
    ("v_swap_b32 v1, v2; v_sub_nc_u32 v10, v1, v2", (1, 5), 4),
    ("v_dual_mov_b32 v10, v1 :: v_dual_mov_b32 v1, v10; v_xor_b32 v10, v10, v1", (2,), OLD - 2),
    ("v_perm_b32 v10, v1, v2, v3", (0x80000011, 0x22, 0x0B0C0D04), 0xFF00FF11),
    ("v_alignbyte_b32 v10, v1, v2, v3", (0x11223344, 0x55667788, 5), 0x44556677),
    ("v_bfe_i32 v10, v1, v2, v3", (0xF0, 4, 32), 0),
    ("v_mul_hi_i32_i24 v10, v1, v2", (0x01800000, 0x7FFFFF), -0x4000),
    ("v_mad_u32_u24 v10, v1, v2, v3 clamp", (0xFFFFFF, 0xFFFFFF, 0), -1),
    ("v_mad_i32_i16 v10, v1, v2, v3 op_sel:[1,0,0,0]", (0xFFFE0000, 3, 1), -5),
    ("v_mad_i64_i32 v[20:21], s10, v1, v2, 1", (-2, 3), -1),
    ("v_sub_co_u32 v10, s20, v1, v2 clamp", (1, 2), 0),
    ("v_add_nc_i16 v10, v1, v2 op_sel:[0,1,1] clamp", (0x7000, 0x70000000), 0x7FFF2222),
    ("v_lerp_u8 v10, v1, v2, v3", (0x00FF0101, 0x00FF0202, 0x0100), 0x00FF0201),
    ("v_sad_u8 v10, v1, v2, v3", (0x01FF0300, 0x05000100, 10), 271),
    ("v_sad_hi_u8 v10, v1, v2, v3", (3, 1, 10), 0x2000A),
    ("v_msad_u8 v10, v1, v2, v3", (0x01FF0300, 0x05000100, 10), 16),
    ("v_sat_pk_u8_i16 v10, v1", (0x0100FFFF,), 0x1111FF00),
    ("v_cvt_pk_i16_i32 v10, v1, v2", (-40000, 5), 0x00058000),
    ("v_dot4_i32_iu8 v10, v1, v2, v3 neg_lo:[1,0,0]", (0x02FF, 0x03FF, 1), -248),
    ("v_dot8_u32_u4 v10, v1, v2, v3 clamp", (0xF2, 0xF3, -16), -1),
    ("v_add_f32 v10, v1, v2", (1.0, SIGNALING), SIGNALING | 0x400000),
    ("v_fma_f32 v10, v1, v2, v3", (QUIET, 1.0, SIGNALING), QUIET),
    ("v_mul_f32 v10, v1, v2", (INFINITY, 0), INVALID),
    ("v_mul_dx9_zero_f32 v10, v1, v2", (INFINITY, 0), 0),
    ("v_min_f32 v10, v1, v2", (0.0, -0.0), -0.0),
    ("v_max_f32 v10, v1, v2", (QUIET, -1.0), -1.0),
    ("v_med3_f32 v10, v1, v2, v3", (3.0, -1.0, 2.0), 2.0),
    ("v_med3_f32 v10, v1, v2, v3", (3.0, QUIET, 2.0), 2.0),
    ("v_add_f32 v10, v1, v2 clamp", (QUIET, 1.0), 0),
    ("v_mul_f32 v10, v1, v2 clamp", (-0.0, 1.0), 0),
    ("v_pk_add_f16 v10, v1, v2 neg_lo:[0,1] clamp", (0x3C003400, 0x3C003C00), 0x3C000000),
    ("v_pk_mul_f16 v10, v1, 2.0 op_sel_hi:[1,0]", (0x3C004000,), 0x40004400),
    (
        "v_fma_mixhi_f16 v10, v1, |v2|, 1.0 op_sel:[1,0,0] op_sel_hi:[1,0,1]",
        (0x40000000, -3.0),
        0x47002222,
    ),
    ("v_dot2_f32_f16 v10, v1, v2, v3 neg_hi:[1,0,0]", (0x40003C00, 0x42004400, 0.5), -1.5),
    ("v_dot2_f32_f16 v10, v1, v2, v3 clamp", (0x40003C00, 0x42004400, 0.5), 10.5),
    ("v_pack_b32_f16 v10, v1, -v2", (0x7C01, 0x3C00), 0xBC007E01),
    ("v_cvt_f16_f32 v10, v1", (0xFFA02000,), 0x1111FF01),
    ("v_cvt_pk_rtz_f16_f32 v10, v1, v2", (1e9, 0x3F803FFF), 0x3C017BFF),
    ("v_cvt_i32_f32 v10, v1", (QUIET,), 0),
    ("v_cvt_u32_f32 v10, v1", (1e30,), -1),
    ("v_cvt_nearest_i32_f32 v10, v1", (-2.5,), -2),
    ("v_cvt_floor_i32_f32 v10, v1", (-2.5,), -3),
    ("v_cvt_pk_u16_f32 v10, v1, v2", (-3.0, 7e4), 0xFFFF0000),
    ("v_cvt_pk_u8_f32 v10, v1, 1, v2", (300.0, 0x12345678), 0x1234FF78),
    ("v_fract_f32 v10, v1", (-1e-20,), 0x3F7FFFFF),
    ("v_frexp_mant_f32 v10, v1", (3,), 0.75),
    ("v_frexp_exp_i32_f32 v10, v1", (3,), -147),
    ("v_ldexp_f32 v10, v1, v2", (1.5, -149), 2),
    ("v_cmp_class_f32 s10, v1, 1", (SIGNALING,), -1),
    ("v_cmp_class_f32 s10, v1, 0x3ef", (0x80000001,), 0),
    ("v_rcp_f32 v10, v1", (1,), INFINITY),
    ("v_sqrt_f32 v10, v1", (-1.0,), INVALID),
    ("v_exp_f32 v10, v1", (-127.0,), 0),
    ("v_log_f32 v10, v1", (8.0,), 3.0),
    ("v_sin_f32 v10, v1", (1000.75,), -1.0),
    ("v_cos_f32 v10, v1", (0.25,), 0),
    # Bit 0 of a mode keeps denormal operands, and bit 1 results. The upper pair is f16's and f64's.
    ("s_denorm_mode 14; v_mul_f32 v10, v1, v2", (0x400000, 4.0), 0),
    ("s_denorm_mode 13; v_mul_f32 v10, v1, v2", (0x400000, 4.0), 0x1000000),
    ("s_denorm_mode 13; v_mul_f32 v10, v1, v2", (0x80800000, 0.5), -0.0),
    ("s_denorm_mode 14; v_mul_f32 v10, v1, v2", (0x800000, 0.5), 0x400000),
    ("s_denorm_mode 12; v_mul_f32 v10, v1, v2", (0x800000, 0x3F7FFFFF), 0),
    ("s_denorm_mode 3; v_mul_f64 v[9:10], v[1:2], 0x00100000", (-1, 0x3FEFFFFF), 0),
    ("s_denorm_mode 3; v_mul_f64 v[9:10], v[1:2], 0x00100000", (0, 0x3FF00000), 0x00100000),
    ("s_denorm_mode 3; v_ldexp_f64 v[9:10], v[1:2], v3", (-1, 0x3FEFFFFF, -1022), 0),
    ("s_denorm_mode 3; v_ldexp_f64 v[9:10], v[1:2], v3", (0, 0x3FF00000, -1022), 0x00100000),
    ("s_denorm_mode 3; v_add_f16 v10, v1, v2", (1, 1), 0x11110000),
    ("s_denorm_mode 12; v_add_f16 v10, v1, v2", (1, 1), 0x11110002),
    ("s_denorm_mode 3; v_add_f64 v[10:11], v[1:2], v[1:2]", (1, 0), 0),
    ("s_round_mode 4; v_add_f16 v10, v1, v2", (0x3C00, 1), 0x11113C01),
    ("s_round_mode 4; v_add_f32 v10, v1, v2", (1.0, 1), 1.0),
    ("s_round_mode 3; v_ldexp_f32 v10, v1, v2", (1.0, 9999), 0x7F7FFFFF),
    (on_lds("ds_inc_u32 v5, v2"), (7, 7), 0),
    (on_lds("ds_dec_u32 v5, v2"), (0, 7), 7),
    (on_lds("ds_mskor_b32 v5, v2, v3"), (0xFF, 0x0F, 0x105), 0x1F5),
    (on_lds("ds_cmpstore_b32 v5, v2, v3"), (7, 9, 7), 9),
    (on_lds("ds_max_f32 v5, v2"), (-2.0, -1.0), -1.0),
    (f"{LDS}; ds_load_i8_d16_hi v10, v5; {ALL}", (0x80,), 0xFF802222),
]
OWN = {
    "gfx1100": [
        ("v_max_f32 v10, v1, v2", (SIGNALING, 1.0), SIGNALING | 0x400000),
        ("s_setreg_imm32_b32 hwreg(1, 9, 1), 0; v_max_f32 v10, v1, v2", (SIGNALING, 1.0), 1.0),
        ("s_setreg_imm32_b32 hwreg(1, 8, 1), 0; v_add_f32 v10, v1, v1 clamp", (QUIET,), QUIET),
        ("v_add_f32 v10, v1, v2 mul:4", (1.0, 2.0), 3.0),  # which IEEE mode turns off
        ("v_mov_b32 v10, 1.0; v_dot2acc_f32_f16 v10, v1, v2", (0x40003C00, 0x42004400), 11.0),
        (f"s_cmpk_lt_u32 s11, 0x8000{SCC}", (0x9000,), 0),
    ],
    "gfx1201": [
        ("v_max_num_f32 v10, v1, v2", (SIGNALING, 1.0), 1.0),
        ("v_maximum_f32 v10, v1, v2", (1.0, QUIET), QUIET),
        ("v_minimummaximum_f32 v10, v1, v2, v3", (1.0, 3.0, 2.0), 2.0),
        ("v_add_f32 v10, v1, v2 mul:4", (1.0, 2.0), 12.0),
        ("s_mov_b32 s10, -1; v_s_rcp_f16 s10, s11", (0x4000,), 0x3800),
        ("s_cvt_hi_f32_f16 s10, s11", (0x40003C00,), 2.0),
        ("v_cvt_f32_fp8_e64 v10, v1 byte_sel:1", (0x7E00,), 448.0),
        ("v_cvt_pk_f32_bf8 v[9:10], v1", (0xFC00,), INFINITY | 1 << 31),
        ("v_cvt_pk_fp8_f32 v10, v1, v2 op_sel:[0,0,1]", (1.0625, 500.0), 0x7F382222),
        (on_lds("ds_pk_add_bf16 v5, v2"), (0x3F804000, 0x3F803F80), 0x40004040),
    ],
}
EVEN = "s_mov_b32 exec_lo, 0x55555555"
# v1 is 100 more than the lane's number.
ACROSS_LANES = {
    "v_mov_b32 v10, v1 quad_perm:[1,1,3,0]": lambda n: 100 + n // 4 * 4 + [1, 1, 3, 0][n % 4],
    "v_mov_b32 v10, v1 row_shl:3": lambda n: 103 + n if n % 16 < 13 else OLD,
    "v_add_nc_u32 v10, v1, v0 row_shr:1 bound_ctrl:1": lambda n: n + (99 + n) * (n % 16 > 0),
    "v_mov_b32 v10, v1 row_ror:2": lambda n: 100 + n // 16 * 16 + (n - 2) % 16,
    "v_mov_b32 v10, v1 row_mirror row_mask:2": lambda n: 147 - n if n > 15 else OLD,
    "v_mov_b32 v10, v1 row_half_mirror bank_mask:1": lambda n: 100 + (n ^ 7) if n % 16 < 4 else OLD,
    "v_add3_u32_e64_dpp v10, v1, v0, v0 row_share:5": lambda n: 105 + n // 16 * 16 + 2 * n,
    f"{EVEN}; v_mov_b32 v10, v1 row_xmask:1": lambda n: OLD,
    f"{EVEN}; v_mov_b32 v10, v1 row_xmask:1 fi:1": lambda n: OLD if n % 2 else 101 + n,
    "v_mov_b32 v10, v1 dpp8:[7,0,0,0,0,0,0,2]": lambda n: (
        100 + n // 8 * 8 + {0: 7, 7: 2}.get(n % 8, 0)
    ),
    "v_permlanex16_b32 v10, v1, 0x76543210, 0": lambda n: 100 + (n ^ 16) - n % 16 * (n % 16 > 7),
    f"{EVEN}; v_permlane16_b32 v10, v1, 0x21, 0": lambda n: (
        OLD if n % 2 or n % 16 == 0 else 100 + n // 16 * 16
    ),
    "v_mul_u32_u24 v2, 12, v0; ds_permute_b32 v10, v2, v1": lambda n: 100 + n * 11 % 32,
    f"v_lshlrev_b32 v2, 1, v0; {EVEN}; ds_bpermute_b32 v10, v2, v1": lambda n: [
        100 + n // 2,
        OLD,
        0,
        OLD,
    ][n % 4],
    "ds_swizzle_b32 v10, v1 offset:swizzle(SWAP, 8)": lambda n: 100 + (n ^ 8),
    "ds_swizzle_b32 v10, v1 offset:swizzle(QUAD_PERM, 3, 2, 1, 0)": lambda n: 100 + (n ^ 3),
    "s_mov_b32 exec_lo, 0x30; v_readfirstlane_b32 s10, v1": lambda n: 104,
    f"{EVEN}; v_readlane_b32 s20, v1, 35; v_writelane_b32 v10, s20, 5": lambda n: (
        103 if n == 5 else OLD
    ),
    "v_mbcnt_lo_u32_b32 v10, 0x55555555, 7": lambda n: 7 + (n + 1) // 2,
    f"{EVEN}; v_cmp_gt_u32 s10, 8, v0": lambda n: 0x55,
    "v_cmpx_gt_u32 3, v0; v_mov_b32 v10, 1": lambda n: 1 if n < 3 else OLD,
}
APPROXIMATE = {
    "rcp": lambda x: 1 / x,
    "sqrt": math.sqrt,
    "rsq": lambda x: x**-0.5,
    "exp": lambda x: 2**x,
    "log": math.log2,
    "sin": lambda x: math.sin(2 * math.pi * x),
    "cos": lambda x: math.cos(2 * math.pi * x),
}
UNJUDGED = {
    "v_cubeid_f32 v10, v1, v2, v3": "VOP3 instruction with opcode 524",
    "s_getreg_b32 s10, hwreg(23)": "hardware register 23, in `s_getreg_b32 s10, 0xf817`",
    "s_round_mode 1; v_cvt_f32_f64 v10, v[1:2]": "either might apply",
    "v_dot2_f32_f16 v10, v1, 1.0, v2": "this constant's upper half",
    "s_sendmsg 1": "message 1",
    "v_mov_b32 v10, src_shared_limit": "the operand 236",
    "s_setreg_imm32_b32 hwreg(1, 23, 1), 1; v_add_f16 v10, v1, v2": "FP16_OVFL",
    "s_mov_b32 m0, 999; v_movrels_b32 v10, v1": "M0 is 999",
}
TRIG = "v_trig_preop_f64 v[9:10], v[1:2], v3"


def body(text):
    start = f"""s_load_b64 s[2:3], s[0:1], 0; v_lshlrev_b32 v63, 4, v0; v_mov_b32 v10, {OLD}
        global_load_b96 v[1:3], v63, s[2:3]; s_load_b64 s[20:21], s[2:3], 0
        s_mov_b32 s11, s20; s_mov_b32 s12, s21; s_load_b32 s13, s[2:3], 8"""
    result = "v_mov_b32 v10, s10" * ("s10" in text)
    end = f"s_mov_b32 exec_lo, -1; {result}; global_store_b32 v63, v10, s[2:3]"
    return "\n".join([start, text, end]).replace(";", "\n")


@cache
def kernels(target):
    texts = [text for text, _, _ in BOTH + OWN[target]] + [*ACROSS_LANES, *UNJUDGED, TRIG]
    texts += [f"v_{name}_f32 v10, v1" for name in APPROXIMATE]
    names = {text: f"k{at}" for at, text in enumerate(texts)}
    return Gpu(assemble(target, {name: body(text) for text, name in names.items()}), target), names


def word(value):
    is_float = isinstance(value, float)
    return struct.unpack("<I", struct.pack("<f", value))[0] if is_float else value % (1 << 32)


def results(target, text, *sources, threads=32):
    gpu, names = kernels(target)
    words = np.zeros((threads, 4), np.uint32)
    for at, source in enumerate(sources):
        words[:, at] = source
    return gpu.run(names[text], words, block=(threads, 1, 1))[0][:, 0]


@pytest.mark.parametrize("target", TARGETS)
def test_each_gives_what_the_isa_defines(target):
    wrong = [
        (text, sources, hex(found[0]))
        for text, sources, expected in BOTH + OWN[target]
        if set(found := results(target, text, *map(word, sources))) != {word(expected)}
    ]
    assert wrong == []


@pytest.mark.parametrize("text", ACROSS_LANES)
def test_lanes_exchange_as_the_isa_defines(text):
    for target in TARGETS:
        found = results(target, text, 100 + np.arange(32))
        assert found.tolist() == list(map(ACROSS_LANES[text], range(32)))


@pytest.mark.parametrize("name", APPROXIMATE)
def test_an_approximation_is_within_an_ulp_but_not_always_the_nearest(name):
    x = np.random.default_rng(3).uniform(0.01, 9, 1024).astype(np.float32)
    found = results("gfx1100", f"v_{name}_f32 v10, v1", x.view(np.uint32), threads=len(x))
    true = np.array([APPROXIMATE[name](each) for each in x.tolist()])
    errors = np.abs(found.view(np.float32) - true) / np.spacing(np.abs(true).astype(np.float32))
    assert 0.55 < errors.max() < 0.75


def test_the_digits_of_two_over_pi():
    # 2/π is 0.a2f9836e4e441529fc2757d1f534ddc0db629599 in hexadecimal.
    digits = 0xA2F9836E4E441529FC2757D1F534DDC0DB629599
    for segment in range(3):
        expected = math.ldexp(digits >> (107 - 53 * segment) & (2**53 - 1), -53 * (segment + 1))
        found = results("gfx1100", TRIG, 0, 0x3FF00000, segment)
        assert found[0] == struct.unpack("<2I", struct.pack("<d", expected))[1]


@pytest.mark.parametrize("text", UNJUDGED)
def test_what_it_does_not_know_is_unjudged(text):
    with pytest.raises(Unjudged, match=rf"^unjudged: .*{UNJUDGED[text]}.* at k\d+\+0x"):
        results("gfx1100", text)
