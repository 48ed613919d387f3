"""A shuffle from a lane that takes no part is a finding only where its value is used."""

import numpy as np
import pytest

from benchmarks.races import finding
from pytest_d4r.devices.cpu.device import CpuDevice
from tests.devices import kernels

CALLEES = """.shared .b32 s; .extern .func free(.param .b64 p);
    .func take(.reg .b32 a) { ret; }
    .func (.reg .b32 r) fetch() { shfl.sync.down.b32 r, 1, 4, 31, -1; }"""
# Twenty lanes go on. In the last four, p1 is false and r1 is not defined.
FETCH = """setp.ge.u32 p0, r0, 20; @p0 exit; setp.lt.u32 p1, r0, 16;
    shfl.sync.down.b32 r1|p2, r0, 4, 31, -1;"""
STORE = "st.global.u32 [at], r8;"


def finding_after_a_fetch(rest):
    words = np.zeros(32, np.uint32)
    return finding(kernels.launch_of(f"{FETCH} {rest} {STORE}", words, preamble=CALLEES))


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "@p1 add.u32 r8, r0, r1;",
        "@!p1 bra skip; mov.u32 r8, r1; skip:",
        "add.f32 r2, r0, r1; selp.b32 r8, r2, r0, p1;",
        "setp.gt.u32 p3, r1, 9; and.pred p3, p3, p1; @p3 mov.u32 r8, 1;",
        "setp.gt.u32 p3, r1, 9; or.pred p3, !p1, p3; @p3 mov.u32 r8, 1;",
        "mov.u32 r8, r1; @!p1 mov.u32 r8, 0;",
        "mov.u32 r8, r1; ld.global.u32 r8, [at];",
        "@p2 mov.u32 r8, 1;",
        "shfl.sync.idx.b32 r8, r1, 15, 31, -1;",
    ],
)
def test_a_value_that_is_discarded_is_no_finding(rest):
    assert not finding_after_a_fetch(rest)


@pytest.mark.parametrize(
    "rest",
    [
        "mov.u32 r8, r1;",
        "@!p1 add.u32 r8, r0, r1;",
        "mov.u32 r8, r1; @p1 mov.u32 r8, 0;",
        "selp.b32 r8, r0, r1, p1;",
        "setp.eq.u32 p3, r1, 424242; selp.b32 r8, 1, 2, p3;",
        "setp.eq.u32 p3, r1, 424242; @p3 mov.u32 r8, 1;",
        "setp.eq.u32 p0|p3, r1, 424242; @!p3 bra skip; skip:",
        "setp.gt.u32 p3, r1, 9; and.pred p3, p3, !p1; @p3 exit;",
        "setp.gt.u32 p3, r1, 9; or.pred p3, p1, p3; @p3 exit;",
        "mov.b64 w0, {r0, r1}; mov.b64 {r2, r8}, w0;",
        "{ .reg .v2 .b32 v; mov.b32 v.y, r1; st.global.v2.b32 [base], v; }",
        "add.u32 r8, r1+1, 0;",
        "add.cc.u32 r2, r1, 1; addc.u32 r8, 0, 0;",
        "cvt.u64.u32 w0, r1; and.b64 w0, w0, 4; add.u64 w0, w0, base; ld.global.u32 r2, [w0];",
        "red.shared.add.u32 [s], r1;",
        "setp.eq.u32 p3, r1, 0; vote.sync.any.pred p3, p3, -1;",
        "shfl.sync.idx.b32 r8, r1, 16, 31, -1;",
        "shfl.sync.idx.b32 r2, r0, r1, 31, -1;",
        "call take, (r1);",
        "cvt.u64.u32 w0, r1; call free, (w0);",
        "call (r8), fetch;",
        "again: mov.u32 r8, r3; mov.u32 r3, r1; not.pred p2, p2; @!p2 bra again;",
        "@p1 bra low; mov.u32 r8, r1; bra done; low: mov.u32 r8, 0; done:",
    ],
)
def test_any_use_of_it_is_one(rest):
    assert "lane 20, takes no part" in finding_after_a_fetch(rest)


def test_the_finding_names_the_shuffle_and_the_use():
    line = kernels.FIRST_LINE + CALLEES.count("\n") + 1
    assert finding_after_a_fetch("\nadd.u32 r8, r1, 1;\n") == (
        f"k.ptx:{line + 2}: block (0, 0, 0), thread (16, 0, 0): the result is not defined: it uses "
        f"a value from the shuffle at line {line}, whose source, lane 20, takes no part, "
        f"in `{STORE}`"
    )


@pytest.mark.parametrize(("source", "is_defined"), [(15, True), (16, False)])
def test_lanes_that_meet_at_two_copies_of_a_shuffle_pass_it_on(source, is_defined):
    shuffle = f"shfl.sync.idx.b32 r8, r1, {source}, 31, 0xFFFFF;"
    rest = f"@!p1 bra high; {shuffle} bra done; high: {shuffle} exit; done:"
    assert bool(finding_after_a_fetch(rest)) != is_defined


def test_a_reduction_over_a_part_of_a_warp_gives_its_sums():
    body = """setp.ge.u32 p0, r0, 20; @p0 exit; mov.u32 r8, r0; mov.u32 r3, 16;
        again: shfl.sync.down.b32 r1, r8, r3, 31, 0xFFFFF; add.u32 r2, r0, r3;
        setp.lt.u32 p1, r2, 20; selp.b32 r1, r1, 0, p1; add.u32 r8, r8, r1;
        shr.u32 r3, r3, 1; setp.ne.u32 p0, r3, 0; @p0 bra again;"""
    sums = kernels.run_words(body, device=CpuDevice(races=True))
    assert sums[:20].tolist() == [sum(range(lane, 20)) for lane in range(20)]
