"""The opcodes that the emulator runs, and the types of their operands.

A table lists names in the order of their opcodes, and a number among them is the opcode of the
name that follows. RDNA4 renamed many instructions and moved a few, so each generation adds its own
table to the common one. The tests hold every row to LLVM's assembler.

A signature is `destinations < sources`, with a word for each operand:

| word | operand |
|---|---|
| `u32`, `f16`, `b128` | the encoding's next field, read as that type. Floats travel as bits. |
| `mask` | a bit for each lane: the next field, or VCC if the encoding has no more |
| `s:u32` | a scalar register, in a field that usually names a vector register |
| `=f32` | the first destination, read as a source |
| `k:f32`, `imm:i32` | the literal that follows the instruction, and its 16-bit immediate |
| `scc`, `vcc`, `exec:u32` | a register that the instruction implies |
"""

import re
from functools import cache

_FLOAT_TESTS = "lt eq le gt lg ge o u nge nlg ngt nle neq nlt"
_INTEGER_TESTS = "lt eq le gt ne ge"
_SCALAR_TESTS = "eq lg gt ge lt le"


def _each(pattern: str, words: str) -> str:
    return " ".join(pattern.replace("*", word) for word in words.split())


def _both_widths(stems: str) -> str:
    return _each("*_b32 *_b64", stems)


def _compares(first: int, stem: str) -> str:
    rows = []
    for at, kind in (1, "f16"), (17, "f32"), (33, "f64"):
        rows.append(f"{first + at} {_each(f'{stem}_*_{kind}', _FLOAT_TESTS)}")
    for at, kind in enumerate(("i16", "u16", "i32", "u32", "i64", "u64")):
        rows.append(f"{first + 49 + 8 * at} {_each(f'{stem}_*_{kind}', _INTEGER_TESTS)}")
    rows.append(f"{first + 125} {_each(f'{stem}_class_*', 'f16 f32 f64')}")
    return " ".join(rows)


def _lds_atomics(first: int, bits: int, returns: str = "") -> str:
    stems = "add_u sub_u rsub_u inc_u dec_u min_i max_i min_u max_u and_b or_b xor_b mskor_b"
    return f"{first} " + _each(f"*{bits}", stems.replace("_", f"{returns}_"))


_MEMORY = f"""
    16 {_each("load_*", "u8 i8 u16 i16 b32 b64 b96 b128")}
    {_each("store_*", "b8 b16 b32 b64 b96 b128")}
    {_each("load_d16_*", "u8 i8 b16 hi_u8 hi_i8 hi_b16")} store_d16_hi_b8 store_d16_hi_b16"""
_ATOMICS = f"""
    51 {_each("atomic_*32", "swap_b cmpswap_b add_u sub_u")}
    56 {_each("atomic_*32", "min_i min_u max_i max_u and_b or_b xor_b inc_u dec_u")}
    {_each("atomic_*64", "swap_b cmpswap_b add_u sub_u min_i min_u max_i max_u")}
    {_each("atomic_*64", "and_b or_b xor_b inc_u dec_u")} 86 atomic_add_f32"""
_ATOMICS_11 = "81 atomic_min_f32 atomic_max_f32"
_ATOMICS_12 = """55 atomic_sub_clamp_u32 80 atomic_cond_sub_u32 atomic_min_num_f32
    atomic_max_num_f32 89 atomic_pk_add_f16 atomic_pk_add_bf16"""

_COMMON = {
    "sop1": f"""0 {_both_widths("mov cmov brev")} 8 ctz_i32_b32 ctz_i32_b64 clz_i32_u32 clz_i32_u64
        cls_i32 cls_i32_i64 sext_i32_i8 sext_i32_i16 {_both_widths("bitset0 bitset1")} 21 abs_i32
        {_both_widths("bcnt0_i32 bcnt1_i32")} 30 not_b32 not_b64
        {_both_widths(_each("*_saveexec", "and or xor nand nor xnor and_not0 or_not0"))}
        {_both_widths("and_not1_saveexec or_not1_saveexec")}
        64 {_both_widths("movrels movreld")} 71 getpc_b64 setpc_b64 swappc_b64
        76 sendmsg_rtn_b32 sendmsg_rtn_b64""",
    "sop2": f"""6 absdiff_i32 8 {_both_widths("lshl lshr")} ashr_i32 ashr_i64
        {_each("lshl*_add_u32", "1 2 3 4")} min_i32 min_u32 max_i32 max_u32
        {_both_widths("and or xor nand nor xnor and_not1 or_not1")}
        bfe_u32 bfe_i32 bfe_u64 bfe_i64 bfm_b32 bfm_b64 mul_i32 mul_hi_u32 mul_hi_i32
        48 cselect_b32 cselect_b64 {_each("pack_*_b32_b16", "ll lh hh hl")}""",
    "sopc": f"""0 {_each("cmp_*_i32", _SCALAR_TESTS)} {_each("cmp_*_u32", _SCALAR_TESTS)}
        bitcmp0_b32 bitcmp1_b32 bitcmp0_b64 bitcmp1_b64 cmp_eq_u64 cmp_lg_u64""",
    "sopk": """0 movk_i32 version cmovk_i32 16 mulk_i32 getreg_b32 setreg_b32 setreg_imm32_b32
        call_b64""",
    "sopp": f"""0 nop 3 sleep 5 clause 7 delay_alu 9 waitcnt wait_idle 16 trap round_mode
        denorm_mode 31 code_end branch {_each("cbranch_*", "scc0 scc1 vccz vccnz execz execnz")}
        48 endpgm 52 wakeup setprio sendmsg 60 icache_inv""",
    "smem": "0 load_b32 load_b64 load_b128 load_b256 load_b512 33 dcache_inv",
    "vop1": f"""0 nop mov_b32 readfirstlane_b32 cvt_i32_f64 cvt_f64_i32 cvt_f32_i32 cvt_f32_u32
        cvt_u32_f32 cvt_i32_f32 10 cvt_f16_f32 cvt_f32_f16 cvt_nearest_i32_f32 cvt_floor_i32_f32
        15 cvt_f32_f64 cvt_f64_f32 {_each("cvt_f32_ubyte*", "0 1 2 3")} cvt_u32_f64 cvt_f64_u32
        trunc_f64 ceil_f64 rndne_f64 floor_f64 28 mov_b16
        32 fract_f32 trunc_f32 ceil_f32 rndne_f32 floor_f32 exp_f32 39 log_f32 42 rcp_f32
        rcp_iflag_f32 46 rsq_f32 rcp_f64 49 rsq_f64 51 sqrt_f32 sqrt_f64 sin_f32 cos_f32 not_b32
        bfrev_b32 clz_i32_u32 ctz_i32_b32 cls_i32 frexp_exp_i32_f64 frexp_mant_f64 fract_f64
        frexp_exp_i32_f32 frexp_mant_f32 66 movreld_b32 movrels_b32 movrelsd_b32
        80 cvt_f16_u16 cvt_f16_i16 cvt_u16_f16 cvt_i16_f16
        {_each("*_f16", "rcp sqrt rsq log exp frexp_mant frexp_exp_i16 floor ceil trunc rndne")}
        fract_f16 sin_f16 cos_f16 sat_pk_u8_i16 101 swap_b32 swap_b16 permlane64_b32
        105 not_b16 cvt_i32_i16 cvt_u32_u16""",
    "vop2": """1 cndmask_b32 3 add_f32 sub_f32 subrev_f32 7 mul_dx9_zero_f32 mul_f32 mul_i32_i24
        mul_hi_i32_i24 mul_u32_u24 mul_hi_u32_u24 17 min_i32 max_i32 min_u32 max_u32
        24 lshlrev_b32 lshrrev_b32 ashrrev_i32 and_b32 or_b32 xor_b32 xnor_b32
        32 add_co_ci_u32 sub_co_ci_u32 subrev_co_ci_u32 37 add_nc_u32 sub_nc_u32 subrev_nc_u32
        43 fmac_f32 fmamk_f32 fmaak_f32 47 cvt_pk_rtz_f16_f32
        50 add_f16 sub_f16 subrev_f16 mul_f16 fmac_f16 fmamk_f16 fmaak_f16 59 ldexp_f16""",
    "vopc": f"{_compares(0, 'cmp')} {_compares(128, 'cmpx')}",
    "vop3": f"""522 mad_i32_i24 mad_u32_u24 528 bfe_u32 bfe_i32 bfi_b32 fma_f32 fma_f64 lerp_u8
        alignbit_b32 alignbyte_b32 538 min3_i32 min3_u32 541 max3_i32 max3_u32
        544 med3_i32 med3_u32 sad_u8 sad_hi_u8 sad_u16 sad_u32 cvt_pk_u8_f32 div_fixup_f32
        div_fixup_f64 567 div_fmas_f32 div_fmas_f64 msad_u8 576 xor3_b32 mad_u16
        580 perm_b32 xad_u32 lshl_add_u32 add_lshl_u32 fma_f16 586 min3_i16 min3_u16
        589 max3_i16 max3_u16 592 med3_i16 med3_u16 595 mad_i16 div_fixup_f16 add3_u32 lshl_or_b32
        and_or_b32 or3_b32 mad_u32_u16 mad_i32_i16 permlane16_b32 permlanex16_b32 cndmask_b16
        610 maxmin_u32 minmax_u32 maxmin_i32 minmax_i32 764 div_scale_f32 div_scale_f64
        768 add_co_u32 sub_co_u32 subrev_co_u32 add_nc_u16 sub_nc_u16 mul_lo_u16 cvt_pk_i16_f32
        cvt_pk_u16_f32 777 max_u16 max_i16 min_u16 min_i16 add_nc_i16 sub_nc_i16 785 pack_b32_f16
        796 ldexp_f32 bfm_b32 bcnt_u32_b32 mbcnt_lo_u32_b32 mbcnt_hi_u32_b32
        803 cvt_pk_u16_u32 cvt_pk_i16_i32 sub_nc_i32 add_nc_i32
        811 ldexp_f64 mul_lo_u32 mul_hi_u32 mul_hi_i32 trig_preop_f64
        824 lshlrev_b16 lshrrev_b16 ashrrev_i16 829 lshrrev_b64 ashrrev_i64
        864 readlane_b32 writelane_b32 {_each("*_b16", "and or xor")}""",
    "vop3p": f"""0 {_each("pk_*16", "mad_i mul_lo_u add_i sub_i lshlrev_b lshrrev_b ashrrev_i")}
        {_each("pk_*16", "max_i min_i mad_u add_u sub_u max_u min_u fma_f add_f mul_f")}
        19 dot2_f32_f16 22 dot4_i32_iu8 dot4_u32_u8 dot8_i32_iu4 dot8_u32_u4 dot2_f32_bf16
        32 fma_mix_f32 fma_mixlo_f16 fma_mixhi_f16
        64 wmma_f32_16x16x16_f16 wmma_f32_16x16x16_bf16 wmma_f16_16x16x16_f16
        wmma_bf16_16x16x16_bf16 wmma_i32_16x16x16_iu8 wmma_i32_16x16x16_iu4""",
    "vopd": f"""0 {_each("*_f32", "fmac fmaak fmamk mul add sub subrev mul_dx9_zero")} mov_b32
        cndmask_b32 16 add_nc_u32 lshlrev_b32 and_b32""",
    "ds": f"""{_lds_atomics(0, 32)} store_b32 store_2addr_b32 store_2addr_stride64_b32 cmpstore_b32
        20 nop add_f32 30 store_b8 store_b16 {_lds_atomics(32, 32, "_rtn")} storexchg_rtn_b32
        48 cmpstore_rtn_b32 53 swizzle_b32
        {_each("load_*", "b32 2addr_b32 2addr_stride64_b32 i8 u8 i16 u16")}
        {_lds_atomics(64, 64)} store_b64 store_2addr_b64 store_2addr_stride64_b64 cmpstore_b64
        {_lds_atomics(96, 64, "_rtn")} storexchg_rtn_b64 112 cmpstore_rtn_b64
        118 load_b64 load_2addr_b64 load_2addr_stride64_b64 add_rtn_f32
        160 store_b8_d16_hi store_b16_d16_hi {_each("load_*_d16 load_*_d16_hi", "u8 i8 u16")}
        178 permute_b32 bpermute_b32 222 store_b96 store_b128 254 load_b96 load_b128""",
    "flat": _MEMORY + _ATOMICS,
    "global": _MEMORY + _ATOMICS,
    "scratch": _MEMORY,
    "buffer": f"""0 {_each("load_format_*", "x xy xyz xyzw")}
        {_each("store_format_*", "x xy xyz xyzw")} {_MEMORY} {_ATOMICS}""",
    "image": "0 load load_mip 6 store store_mip 23 get_resinfo",
    "sample": "27 sample 29 sample_l 31 sample_lz 50 gather4_lz",
}
_RDNA3 = {
    "sop2": "0 add_u32 sub_u32 add_i32 sub_i32 addc_u32 subb_u32",
    "sopk": f"""3 {_each("cmpk_*_i32", _SCALAR_TESTS)} {_each("cmpk_*_u32", _SCALAR_TESTS)} addk_i32
        24 {_each("waitcnt_*cnt", "vs vm exp lgkm")}""",
    "sopp": "4 set_inst_prefetch_distance 8 waitcnt_depctr 61 barrier",
    "smem": "32 gl1_inv",
    "vop2": "2 dot2acc_f32_f16 15 min_f32 max_f32 57 max_f16 min_f16",
    "vop3": """537 min3_f32 540 max3_f32 543 med3_f32 585 min3_f16 588 max3_f16 591 med3_f16
        606 maxmin_f32 minmax_f32 maxmin_f16 minmax_f16 766 mad_u64_u32 mad_i64_i32
        807 add_f64 mul_f64 min_f64 max_f64 828 lshlrev_b64""",
    "vop3p": "17 pk_min_f16 pk_max_f16",
    "vopd": "10 max_f32 min_f32 dot2acc_f32_f16",
    "ds": """18 min_f32 max_f32 50 min_rtn_f32 max_rtn_f32 82 min_f64 max_f64
        114 min_rtn_f64 max_rtn_f64""",
    "flat": _ATOMICS_11,
    "global": f"55 atomic_csub_u32 {_ATOMICS_11}",
    "buffer": f"43 gl0_inv gl1_inv {_ATOMICS_11}",
}
_RDNA4 = {
    "sop1": f"""78 barrier_signal 96 {_each("*_f32", "ceil floor trunc rndne")} cvt_f32_i32
        cvt_f32_u32 cvt_i32_f32 cvt_u32_f32 cvt_f16_f32 cvt_f32_f16 cvt_hi_f32_f16
        {_each("*_f16", "ceil floor trunc rndne")}""",
    "sop2": f"""0 add_co_u32 sub_co_u32 add_co_i32 sub_co_i32 add_co_ci_u32 sub_co_ci_u32
        64 {_each("*_f32", "add sub min_num max_num mul fmaak fmamk fmac cvt_pk_rtz_f16")}
        {_each("*_f16", "add sub min_num max_num mul fmac")}
        {_each("minimum_* maximum_*", "f32 f16")} add_nc_u64 sub_nc_u64 mul_u64""",
    "sopc": f"65 {_each('cmp_*_f32', _FLOAT_TESTS)} 81 {_each('cmp_*_f16', _FLOAT_TESTS)}",
    "sopk": "15 addk_co_i32",
    "sopp": f"""8 wait_alu 20 barrier_wait 64 {_each("wait_*cnt", "load store sample bvh exp")}
        70 wait_dscnt wait_kmcnt wait_loadcnt_dscnt wait_storecnt_dscnt""",
    "smem": "5 load_b96 8 load_i8 load_u8 load_i16 load_u16",
    "vop1": "108 cvt_f32_fp8 cvt_f32_bf8 cvt_pk_f32_fp8 cvt_pk_f32_bf8",
    "vop2": """2 add_f64 6 mul_f64 13 min_num_f64 max_num_f64 21 min_num_f32 max_num_f32
        31 lshlrev_b64 48 min_num_f16 max_num_f16""",
    "vop3": f"""553 {_each("min3_num_* max3_num_*", "f32 f16")}
        {_each("minimum3_* maximum3_*", "f32 f16")} med3_num_f32 med3_num_f16
        616 {_each("minmax_num_* maxmin_num_*", "f32 f16")}
        {_each("minimummaximum_* maximumminimum_*", "f32 f16")}
        640 {_each("s_*_f32 s_*_f16", "exp log rcp rsq sqrt")} 766 mad_co_u64_u32 mad_co_i64_i32
        783 permlane16_var_b32 permlanex16_var_b32 833 minimum_f64 maximum_f64
        869 {_each("minimum_* maximum_*", "f32 f16")} cvt_pk_fp8_f32 cvt_pk_bf8_f32""",
    "vop3p": f"""27 {_each("pk_*_f16", "min_num max_num minimum maximum")}
        70 {_each("wmma_f32_16x16x16_*", "fp8_fp8 fp8_bf8 bf8_fp8 bf8_bf8")}""",
    "vopd": "10 max_num_f32 min_num_f32",
    "ds": """18 min_num_f32 max_num_f32 50 min_num_rtn_f32 max_num_rtn_f32
        82 min_num_f64 max_num_f64 114 min_num_rtn_f64 max_num_rtn_f64
        154 pk_add_f16 pk_add_bf16 170 pk_add_rtn_f16 pk_add_rtn_bf16""",
    "flat": _ATOMICS_12,
    "global": f"43 inv wb 79 wbinv {_ATOMICS_12}",
    "buffer": _ATOMICS_12,
}
_PREFIXES = {"sop": "s", "sme": "s", "vop": "v", "sam": "image"}
# VOP3 is also a longer form of these encodings, whose opcodes start here.
_PROMOTED = {"vopc": 0, "vop2": 256, "vop1": 384}
_NEVER_PROMOTED = re.compile(r"v_(fma[am]k|swap|readfirstlane|permlane64|dot2acc)_")


@cache
def opcodes(generation: int) -> dict[str, dict[int, str]]:
    """The names of each encoding's opcodes."""
    own = _RDNA3 if generation == 11 else _RDNA4
    tables: dict[str, dict[int, str]] = {}
    for encoding, common in _COMMON.items():
        table = tables[encoding] = {}
        prefix = _PREFIXES.get(encoding[:3], encoding)
        opcode = 0
        for word in f"{common} {own.get(encoding, '')}".split():
            if word.isdigit():
                opcode = int(word)
            else:
                table[opcode] = f"{prefix}_{word}"
                opcode += 1
    for encoding, first in _PROMOTED.items():
        for opcode, name in tables[encoding].items():
            if not _NEVER_PROMOTED.match(name):
                tables["vop3"][first + opcode] = name
    return tables


# The first pattern that matches a whole name gives its signature. In a signature, `D` is the first
# type in the name, and `S` the last.
_SIGNATURES = {
    r"v_nop": "<",
    r"s_(version|setreg_imm32_b32)": "<",
    r"s_(waitcnt_.*cnt|setreg_b32)": "< u32",
    r"s_(getreg_b32|getpc_b64|call_b64|sendmsg_rtn_.*)": "D <",
    r"s_(setpc_b64|barrier_signal)": "< S",
    r"s_movk_i32": "i32 < imm:i32",
    r"s_cmovk_i32": "i32 < imm:i32 =i32 scc",
    r"s_mulk_i32": "i32 < =i32 imm:i32",
    r"s_addk_.*": "i32 scc < =i32 imm:i32",
    r"s_cmpk_.*": "scc < S imm:S",
    r"s_cmp_.*": "scc < S S",
    r"s_bitcmp.*": "scc < S u32",
    r"s_cmov_.*": "D < S =D scc",
    r"s_cselect_.*": "D < S S scc",
    r"s_bitset.*": "D < u32 =D",
    r"s_.*_saveexec_.*": "D exec:D scc < S exec:S",
    r"s_(not|abs|bcnt.)_.*": "D scc < S",
    r"s_(addc|subb|add_co_ci|sub_co_ci)_u32": "u32 scc < u32 u32 scc",
    r"s_(lshl|lshr|ashr|bfe)_.*": "D scc < D u32",
    r"s_bfm_.*": "D < u32 u32",
    r"s_pack_.*": "u32 < u32 u32",
    r"s_sext_.*": "i32 < i32",
    r"s_cvt_hi_f32_f16": "f32 < u32",
    r"s_(?!mul).*(?<!_nc)_[biu](32|64) sop2": "D scc < S S",
    r"v_s_.*": "s:D < S",
    r"v_cmpx_class_.*": "exec:mask < S u32",
    r"v_cmpx_.*": "exec:mask < S S",
    r"v_cmp_class_.*": "mask < S u32",
    r"v_cmp_.*": "mask < S S",
    r"v_cndmask_.*": "D < D D mask",
    r"v_.*_co_ci_u32": "u32 mask < u32 u32 mask",
    r"v_.*_co_u32": "u32 mask < u32 u32",
    r"v_mad_(co_)?[iu]64_.*": "D mask < S S D",
    r"v_mad_[iu]32_[iu]16": "D < S S D",
    r"v_div_scale_.*": "D mask < D D D",
    r"v_div_fmas_.*": "D < D D D vcc",
    r"._fmac_.*": "D < D D =D",
    r"._fmaak_.*": "D < D D k:D",
    r"._fmamk_.*": "D < D k:D D",
    r"v_dot2acc_.*": "f32 < pk_f16 pk_f16 =f32",
    r"v_dot2_f32_.*": "f32 < pk_S pk_S f32",
    r"v_dot.*": "D < u32 u32 D",
    r"v_fma_mix.*": "D < f32 f32 f32",
    r"v_pk_(mad|fma)_.*": "pk_D < pk_D pk_D pk_D",
    r"v_pk_.*": "pk_D < pk_D pk_D",
    r"v_(lshl|lshr|ashr)rev_.16": "D < u16 D",
    r"v_(lshl|lshr|ashr)rev_.*": "D < u32 D",
    r"v_ldexp_f16": "f16 < f16 i16",
    r"v_(ldexp|trig_preop)_.*": "D < D i32",
    r"v_(.?sad|lerp)_.*": "u32 < u32 u32 u32",
    r"v_sat_pk_u8_i16": "u16 < u32",
    r"v_cvt_f32_(ubyte.|fp8|bf8)": "f32 < u32",
    r"v_cvt_pk_f32_.*": "u64 < u16",
    r"v_cvt_pk_(fp8|bf8)_f32": "u16 < f32 f32",
    r"v_cvt_pk_u8_f32": "u32 < f32 u32 u32",
    r"._cvt_pk_.*": "u32 < S S",
    r"v_readfirstlane_b32": "s:u32 < u32",
    r"v_readlane_b32": "s:u32 < u32 u32",
}
_TYPE = re.compile(r"(?<=_)(?:bf16|[biuf](?:16|32|64))(?=_|$)")
_FIRST_WITH_TWO_SOURCES = 768  # in VOP3


@cache
def signature(name: str, generation: int) -> tuple[list[str], list[str]]:
    """The destinations and the sources of an ALU instruction."""
    if name.startswith("v_wmma"):
        return _matrix_signature(name, generation)
    encoding, opcode = _homes(generation)[name]
    types = _TYPE.findall(name) or ["u32"]
    found = (
        words
        for pattern, words in _SIGNATURES.items()
        if re.fullmatch(f"(?:{pattern})(?: .*)?", f"{name} {encoding}")
    )
    count = 1 if encoding in ("sop1", "vop1") else 2
    count += encoding == "vop3" and opcode < _FIRST_WITH_TWO_SOURCES
    words = next(found, "D <" + " S" * count).replace("D", types[0]).replace("S", types[-1])
    destinations, _, sources = words.partition("<")
    return destinations.split(), sources.split()


@cache
def _homes(generation: int) -> dict[str, tuple[str, int]]:
    """The shortest encoding of each name, which comes first in the tables."""
    tables = reversed(opcodes(generation).items())
    return {
        name: (encoding, opcode) for encoding, names in tables for opcode, name in names.items()
    }


def _matrix_signature(name: str, generation: int) -> tuple[list[str], list[str]]:
    """For a wave of 32. On RDNA3 both halves of the wave hold the whole of each factor."""
    _, _, sum_type, _, factor_type, *_ = name.split("_")
    factor_bits = int(re.sub(r"\D", "", factor_type)) * (16 if generation == 11 else 8)
    sum_bits = 128 if generation == 12 and sum_type.endswith("16") else 256
    return [f"b{sum_bits}"], [f"b{factor_bits}", f"b{factor_bits}", f"b{sum_bits}"]
