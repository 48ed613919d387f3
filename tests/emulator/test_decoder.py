"""The decoder against LLVM's assembler.

Each opcode is put in an instruction whose fields all differ. LLVM assembles the text that we give
for it, and those bytes must decode to the same text. So the name, the count, order and width of the
operands, the place of each field and the instruction's size are all LLVM's.
"""

import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from pytest_d4r.devices.emulator.decoder import EXEC, FIRST_VGPR, decode
from pytest_d4r.devices.emulator.dispatch import step_of
from pytest_d4r.devices.emulator.faults import EmulatorError, IllegalInstruction, Unjudged
from pytest_d4r.devices.emulator.memory import Memory
from pytest_d4r.devices.emulator.opcodes import opcodes
from pytest_d4r.devices.emulator.waves import Waves, codes
from tests.helpers import tool

TARGETS = {"gfx1100": 11, "gfx1201": 12}
# An instruction of each encoding, and the lowest bit and width of its opcode on each generation.
TEMPLATES = {
    "sop1": ("s_mov_b32 s16, s32", (8, 8)),
    "sop2": ("s_and_b32 s16, s32, s48", (23, 7)),
    "sopc": ("s_cmp_eq_i32 s32, s48", (16, 7)),
    "sopk": ("s_movk_i32 s16, 0x101", (23, 5)),
    "sopp": ("s_nop 3", (16, 7)),
    "smem": ("s_load_b32 s16, s[6:7], s9 offset:0x24", (18, 8), (13, 6)),
    "vop1": ("v_mov_b32 v16, v32", (9, 8)),
    "vop2": ("v_and_b32 v16, v32, v48", (25, 6)),
    "vopc": ("v_cmp_eq_u32 vcc_lo, v32, v48", (17, 8)),
    "vop3": ("v_add3_u32 v16, v32, v48, s64", (16, 10)),
    "vop3p": ("v_pk_fma_f16 v16, v32, v48, v64", (16, 7)),
    "vopd": ("v_dual_add_f32 v16, v32, v48 :: v_dual_add_f32 v17, v33, v49", (17, 5)),
    "ds": ("ds_cmpstore_rtn_b32 v16, v32, v48, v64 offset:772", (18, 8)),
    "flat": ("flat_atomic_add_u32 v16, v[32:33], v48 offset:20 RETURNS", (18, 7), (14, 8)),
    "global": ("global_atomic_add_u32 v16, v32, v48, s[6:7] offset:-20 RETURNS", (18, 7), (14, 8)),
    "scratch": ("scratch_store_b32 v32, v48, s6 offset:-20", (18, 7), (14, 8)),
    "buffer": (
        "buffer_load_b32 v16, v[32:33], s[8:11], s3 idxen offen offset:20",
        (18, 8),
        (14, 8),
    ),
    "image": ("image_load v[16:18], [v32, v33], s[8:15] dmask:0xb dim:2D", (18, 8), (14, 8)),
    "sample": (
        "image_sample_l v16, [v32, v40, v48], s[8:15], s[20:23] dmask:2 dim:2D",
        (18, 8),
        (14, 8),
    ),
}
# Those whose operands must be of another kind than the template's.
OWN_TEMPLATES = {
    r"v_(readlane|permlanex?16)_b32": "v_add3_u32 v16, v32, s48, s64",
    r"v_(writelane_b32|s_.*)": "v_add3_u32 v16, s32, s48, v64",
    r"v_(.*_co_.*|div_scale_.*|mad_.64_.32)": "v_add_co_ci_u32 v16, s10, v32, v48, s64",
    r"s_waitcnt_.*cnt": "s_movk_i32 null, 0x101",
    r"s_barrier_signal": "s_mov_b32 s16, -1",
    r"s_barrier_wait": "s_nop 0xffff",
    r"s_sendmsg_rtn_.*": "s_mov_b32 s16, 3",
}
NAMING_HALVES = "v_mov_b16", "v_swap_b16"  # which have a test of their own


def assemble(target, lines, *flags):
    returns = "glc" if TARGETS[target] == 11 else "th:TH_ATOMIC_RETURN"
    command = [tool("llvm-mc-19"), "-triple=amdgcn", f"-mcpu={target}", "-show-encoding", *flags]
    text = "\n".join(lines).replace("RETURNS", returns)
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert not done.stderr, done.stderr
    encodings = re.findall(r"encoding: \[(.*)\]", done.stdout)
    assert len(encodings) == len(lines)
    return [bytes(int(byte, 16) for byte in each.split(",")) for each in encodings]


@cache
def every_opcode(target):
    listed = []
    generation = TARGETS[target]
    texts = [text for text, *_ in TEMPLATES.values()] + list(OWN_TEMPLATES.values())
    templates = dict(zip([*TEMPLATES, *OWN_TEMPLATES], assemble(target, texts), strict=True))
    for encoding, names in opcodes(generation).items():
        lowest, width = TEMPLATES[encoding][1 if generation == 11 else -1]
        for opcode, name in names.items():
            own = (each for each in OWN_TEMPLATES if re.fullmatch(each, name))
            template = templates[encoding if encoding == "vop2" else next(own, encoding)]
            bits = int.from_bytes(template + b"\x01\x3c\0\0", "little")
            bits = bits & ~((1 << width) - 1 << lowest) | opcode << lowest
            listed.append((encoding, opcode, decode(bits.to_bytes(16, "little"), generation)))
    return listed


@pytest.mark.parametrize("target", TARGETS)
def test_every_opcode_is_llvms(target):
    listed = [each for each in every_opcode(target) if each[2].name not in NAMING_HALVES]
    # Or LLVM would choose the shortest encoding.
    texts = [
        re.sub(
            r"^(v_(?!readlane|writelane)\w+)", r"\1_e64" if encoding == "vop3" else r"\1", str(each)
        )
        for encoding, _, each in listed
    ]
    for (encoding, opcode, ours), code in zip(listed, assemble(target, texts), strict=True):
        theirs = decode(code, TARGETS[target])
        assert (str(theirs), theirs.encoding) == (str(ours), encoding)
        assert ((theirs.second or theirs)["op"], theirs.size) == (opcode, len(code)), str(ours)
    assert len(listed) > 1000


@pytest.mark.parametrize("target", TARGETS)
def test_halves_of_registers_are_llvms(target):
    texts = [
        "v_mov_b16_e32 v1.h, v2.l",
        "v_mov_b16_e64 v200.l, v201.h",
        "v_add_f16 v1.l, v2.h, v3.h",
    ]
    encoded = assemble(target, texts, "-mattr=+real-true16")
    encoded.append(bytes.fromhex("82cd027e"))  # from LLVM 21, as 19 does not have it
    assert [str(decode(code, TARGETS[target])) for code in encoded] == [
        "v_mov_b16 v1.h, v2",
        "v_mov_b16 v200, v201.h",
        "v_add_f16 v1, v2.h, v3.h",
        "v_swap_b16 v1, v2.h",
    ]


def registers_after(instruction, words, *, scalars):
    """Its destinations, when every word of its nth source is the nth of `words`."""
    waves = Waves(Memory(), 2, 1, 32, 0, 0)
    waves.set_scalar(EXEC, np.array([0xFFFFFFFF], np.uint32))
    sources = list(instruction.sources)
    for at, (source, word) in enumerate(zip(sources, words, strict=False)):
        if source.is_vector and source.shown:
            sources[at] = replace(source, code=source.code - FIRST_VGPR * (scalars >> at & 1))
            put = waves.set_vector if sources[at].is_vector else waves.set_scalar
            for code in codes(sources[at]):
                put(code, np.array([word], np.uint32))
    step_of(replace(instruction, sources=tuple(sources)), 0x05)(waves)
    written = [waves.get(code) for each in instruction.destinations for code in codes(each)]
    assert all(each.dtype == np.uint32 for each in written)
    return [waves.per_lane(each).tolist() for each in written]


@pytest.mark.parametrize("target", TARGETS)
def test_every_opcode_has_a_meaning_that_is_the_same_for_a_scalar_source(target):
    random = np.random.default_rng(1)
    for encoding, _, instruction in every_opcode(target):
        words, scalars = random.integers(0, 1 << 32, 3), int(random.integers(1, 8))
        with np.errstate(all="ignore"):
            if encoding not in ("sop1", "sop2", "sopc", "vop1", "vop2", "vop3", "vop3p"):
                assert instruction.name == "s_code_end" or step_of(instruction, 0)
            elif not re.search("movrel|wmma|swap", instruction.name):
                found = registers_after(instruction, words, scalars=scalars)
                assert found == registers_after(instruction, words, scalars=0), str(instruction)


@pytest.mark.parametrize("target", TARGETS)
def test_operands_and_modifiers_are_llvms(target):
    texts = [
        "v_fma_f32 v1, -|v2|, neg(0x12345678), |s3| clamp mul:4",
        "v_add_f64 v[254:255], -4.0, ttmp[2:3] div:2",
        "v_cndmask_b32 v1, -16, 64, exec_lo",
        "v_sub_co_ci_u32 v200, null, m0, v7, vcc_hi",
        "v_dual_fmaak_f32 v3, v1, v2, 0x40490fdb :: v_dual_cndmask_b32 v6, v4, v5",
        "s_mov_b64 vcc, src_shared_base",
        "s_and_b64 exec, src_private_base, 0xffff1234",
        "s_cmpk_eq_i32 s1, -0x2" if target == "gfx1100" else "s_movk_i32 s1, -0x2",
        "s_load_b256 s[8:15], s[2:3], null offset:-8",
        "global_store_b96 v[2:3], v[4:6], off offset:4095",
        "global_atomic_cmpswap_b64 v1, v[4:7], s[0:1]",
        "scratch_load_b64 v[1:2], off, off offset:16",
        "buffer_store_b16 v1, off, s[4:7], null",
        "image_store v[0:1], [v9, v7, v5], s[8:15] dmask:0xf dim:SQ_RSRC_IMG_2D_ARRAY d16",
        "image_load v1, v9, s[8:15] dmask:0x4 dim:SQ_RSRC_IMG_1D",
    ]
    for text, code in zip(texts, assemble(target, texts), strict=True):
        instruction = decode(code, TARGETS[target])
        assert (str(instruction), instruction.size) == (text, len(code))


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("ffffffff", IllegalInstruction, "0xffffffff is no instruction"),
        ("ff0080be", IllegalInstruction, "ends in the middle"),  # s_mov_b32, without its literal
        ("00000cd6 00000000", Unjudged, "unjudged: .* VOP3 instruction with opcode 524"),
    ],
)
def test_bytes_that_it_cannot_decode_are_refused(code, error, words):
    with pytest.raises(error, match=words):
        decode(bytes.fromhex(code), 11)


@pytest.mark.parametrize("target", TARGETS)
def test_random_fields_run_or_are_refused(target):
    random, ran = np.random.default_rng(2), 0
    for template in assemble(target, [text for text, *_ in TEMPLATES.values()]) * 30:
        code = random.bytes(2) + template[2:4] + random.bytes(12)
        with suppress(EmulatorError), np.errstate(all="ignore"):
            step_of(decode(code, TARGETS[target]), 0)(Waves(Memory(), 2, 1, 64, 64, 64))
            ran += 1
    assert ran > 100
