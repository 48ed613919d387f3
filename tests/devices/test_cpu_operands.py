"""Nothing that is written on an instruction or an operand is passed over."""

import re

import numpy as np
import pytest

from pytest_d4r.devices.cpu.instructions import DECODERS
from pytest_d4r.devices.cpu.rules import Rule
from pytest_d4r.errors import DeviceError
from pytest_d4r.ptx.grammar import Tokens, operand
from pytest_d4r.ptx.syntax import spell
from tests.devices.kernels import FIRST_LINE, run_words

DECLARED = ".reg .v2 .b32 v; .reg .b128 q; .shared .b32 s[4];"
REFUSED = {
    "add.u32 r8, r0.b0, r1;": "the selector .b0 does not fit operand 2",
    "add.u32 r8.h1, r0, r1;": "the selector .h1 does not fit operand 1",
    "add.u32 r8, r0.x, r1;": "the register r0 has no part .x",
    "add.u32 r8, v.z, r1;": "the register v has no part .z",
    "mov.b64 w0, q.x;": "the register q has no part .x",
    "mov.b64 w0, {r0.h0, r1};": "the register r0 has no part .h0",
    "ld.global.u32 r8, [base.h1];": "the register base has no part .h1",
    "bar.sync r3.b1;": "the register r3 has no part .b1",
    "vadd2.u32.u32.u32 r8, r0.b10, r1, r2;": "the selector .b10 does not fit operand 2",
    "vadd4.u32.u32.u32 r8.b01, r0, r1, r2;": "the selector .b01 does not fit operand 1",
    "vadd4.u32.u32.u32 r8, r0, r1, r2.b0;": "the selector .b0 does not fit operand 4",
    "vadd.u32.u32.u32.add r8.b0, r0, r1, r2;": "the selector .b0 does not fit operand 1",
    "add.s32 r8, -r0, r1;": "-r0 is not a .s32",
    "add.s32 r8, !r0, r1;": "!r0 is not a .s32",
    "add.f32 r8, r0+4, r1;": "r0+4 is not a .f32",
    "and.pred p0, !p1+1, p2;": "!p1+1 is not a .pred",
    "mov.u64 w0, generic(s);": "generic(s) is not a .u64",
    "mov.u64 w0, 0xFF00(s);": "0xff00(s) is not a .u64",
    "setp.eq.u32 p0|!p1, r0, r1;": "!p1 cannot take a result",
    "add.s32 r8+4, r0, r1;": "r8+4 cannot take a result",
    "mov.v2.b32 v, !v;": "expected 2 values in place of !v",
    "mov.v4.u32 {r4, r5, r6, r7}, !%tid;": "expected 4 values in place of !%tid",
    "suld.b.1d.b32.trap {r8}, [w0+8, {r0}];": "a handle takes no offset",
    "bra out+4; out:": "out+4 is not a plain name",
    "ld.global.u32 r8, [!base];": "an address starts with",
    "mov.u64 w0, !s[1];": "`!` cannot stand before an element",
    "ld.global.L2::new.u32 r8, [base];": "the modifier .L2::new is not known",
    "atom.global.add.noftz.f32 r8, [base], r0;": "the modifier .noftz is not known",
    "cvt.pack.u8.s32.b32 r8, r0, r1, r2;": "it needs one of .sat",
    "slct.ftz.u32.s32 r8, r0, r1, r2;": "the modifier .ftz is not known",
    "bar.sync.uni 0;": "the modifier .uni is not known",
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_would_be_passed_over_is_refused(body):
    with pytest.raises(DeviceError, match=f"^k.ptx:{FIRST_LINE}: .*{re.escape(REFUSED[body])}"):
        run_words(f"{DECLARED} {body}")


def test_a_new_decoder_gets_only_the_selectors_that_it_takes(monkeypatch):
    def careful(op):
        shift = 16 if op.take_selector(1, "h[01]") == "h1" else 0
        return Rule("u32", "u32", lambda a: (a >> shift) & 0xFFFF)

    monkeypatch.setitem(DECODERS, "careful", careful)
    monkeypatch.setitem(DECODERS, "careless", lambda op: Rule("u32", "u32", np.asarray))
    assert set(run_words("mov.b32 r1, 0x50003; careful r8, r1.h1;")) == {5}
    for rest in (" r8, r1.h1", " r8.b0, r1", " r8, r1.y", " r8, -r1", " !r8, r1", ".sat r8, r1"):
        with pytest.raises(DeviceError, match="cannot run `careless"):
            run_words(f"careless{rest};")


def test_a_negated_register_fails_only_the_threads_that_reach_it():
    assert set(run_words("mov.b32 r8, 7; @p0 vmad.u32.u32.u32 r8, -r0.b1, r1, -r2;")) == {7}


@pytest.mark.parametrize("text", ["-a.b0", "!p", "generic(a)+4", "0xff00(generic(a))"])
def test_an_operand_is_spelled_as_it_was_read(text):
    assert spell(operand(Tokens(text))) == text
