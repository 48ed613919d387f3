"""Divergence, barriers and faults on the CPU device. The first table also runs on a GPU."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.devices.cpu import device as cpu
from pytest_d4r.devices.cpu import grid
from pytest_d4r.errors import DeviceError
from pytest_d4r.run.devices import open_device
from pytest_d4r.run.side import DeviceChoice
from tests.devices.kernels import FIRST_LINE, launch_of, run_words
from tests.helpers import d4r

N = np.arange(160)
ODD = "and.b32 r1, r0, 1; setp.eq.u32 p0, r1, 1;"
DEPTH = """.func (.reg .b32 d) depth(.reg .b32 n) { .local .b32 own[64]; .reg .pred z; .reg .b32 m;
  st.local.b32 [own+252], n; mov.b32 d, 0; setp.eq.u32 z, n, 0; @z ret;
  sub.u32 m, n, 1; call (d), depth, (m);
  ld.local.b32 m, [own+252]; add.u32 d, d, m; ret; }""".replace("\n", " ")
PROGRAMS = {
    "a rare path placed last still rejoins": (
        f"{ODD} mov.b32 r2, 1; @p0 bra rare; join: vote.sync.ballot.b32 r8, p0, -1; add.u32 r8, "
        "r8, r2; bra out; rare: mov.b32 r2, 2; bra join; out:",
        0xAAAAAAAA + 1 + N % 2,
    ),
    "a shuffle pairs lanes in two branches": (
        f"{ODD} @p0 bra odd; add.u32 r2, r0, 1000; shfl.sync.bfly.b32 r8, r2, 1, 31, -1; bra out; "
        "odd: shfl.sync.bfly.b32 r8, r0, 1, 31, -1; out:",
        (N ^ 1) + 1000 * (N % 2),
    ),
    "a barrier does not wait for threads that left": (
        ".shared .b32 s; setp.ge.u32 p0, r0, 64; @p0 exit; setp.eq.u32 p0, r0, 63; @p0 "
        "st.shared.u32 [s], 9; bar.sync 0; ld.shared.u32 r8, [s];",
        9 * (N < 64),
    ),
    "a lock lets each thread through": (
        """.shared .b32 lock, count; setp.eq.u32 p0, r0, 0; @p0 st.shared.u32 [lock], 0;
        @p0 st.shared.u32 [count], 0; bar.sync 0;
        wait: atom.shared.cas.b32 r1, [lock], 0, 1; setp.ne.u32 p0, r1, 0; @p0 bra wait;
        ld.volatile.shared.u32 r2, [count]; add.u32 r2, r2, r0;
        st.volatile.shared.u32 [count], r2; membar.cta;
        atom.shared.exch.b32 r1, [lock], 0; bar.sync 0; ld.shared.u32 r8, [count];""",
        N * 0 + N.sum(),
    ),
    "recursion keeps each frame": ("and.b32 r1, r0, 1; call (r8), depth, (r1);", N % 2),
    "vector registers have components": (
        ".reg .v2 .b32 v; mov.b32 v.x, r0; mov.b32 v.y, 3; mov.b64 w0, {v.x, v.y}; shr.u64 w0, "
        "w0, 31; cvt.u32.u64 r8, w0; add.u32 r8, r8, v.x;",
        N + 6,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_programs(name, device):
    body, expected = PROGRAMS[name]
    with closing(open_device(DeviceChoice.parse(device))) as opened:
        assert run_words(body, 160, preamble=DEPTH, device=opened).tolist() == expected.tolist()


def test_blocks_that_do_not_fill_warps_run_in_several_batches():
    assert (run_words("mov.b32 r8, r0;", block=33, blocks=1500) == np.arange(33 * 1500)).all()


def test_deep_recursion_makes_batches_smaller(monkeypatch):
    monkeypatch.setattr(grid, "_BATCH_BYTES", 1 << 20)
    assert set(run_words("mov.b32 r1, 30; call (r8), depth, (r1);", blocks=4, preamble=DEPTH)) == {
        465
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "ld.global.u32 r8, [at+4];",
            r"block \(1, 0, 0\), thread \(63, 0, 0\): "
            r"a load of 4 bytes at 0x\w+200 is out of bounds",
        ),
        ("st.global.u32 [at+-4], r0;", r"thread \(0, 0, 0\).*byte -4 of allocation 0"),
        ("ld.global.u32 r8, [base+2];", "misaligned"),
        ("mov.b64 w0, 0; ld.u32 r8, [w0];", "at 0x0 is out of bounds"),
        (
            ".shared .b32 s[8]; mov.u32 r1, s; mad.lo.u32 r1, r0, 4, r1; st.shared.u32 [r1], 1;",
            r"thread \(8, 0, 0\).*of shared memory",
        ),
        (".local .b32 l[2]; ld.local.u32 r8, [l+8];", "of local memory"),
        ("setp.lt.u32 p0, r0, 32; @p0 bar.sync 1; @!p0 bar.sync 2;", "barrier can never complete"),
        ("bar.sync 0, 96;", "barrier can never complete"),
        ("shr.u32 r1, r0, 5; bar.sync r1;", "barrier can never complete"),
        (".local .b32 l; cvta.local.u64 w0, l; red.add.u32 [w0], 1;", "memory, not local"),
        ("bar.sync 16;", "there is no barrier 16"),
        ("bar.sync 0, 48;", "counts whole warps, not 48 threads"),
        (
            "setp.eq.u32 p0, r0, 70; @p0 trap;",
            r"block \(1, 0, 0\), thread \(6, 0, 0\): the kernel trapped",
        ),
        ("frobnicate.b32 r8, r0;", "cannot run `frobnicate.b32 r8, r0;`"),
        ("add.rn.wild.f32 r8, r0, r0;", "modifier .wild is not known"),
        ("add.u32 r8, r0, r99;", "r99 is not declared"),
    ],
)
def test_faults_name_the_line_and_the_thread(body, message):
    with pytest.raises(DeviceError, match=f"^k.ptx:{FIRST_LINE}: .*{message}"):
        run_words(body, block=64, blocks=2)


def test_a_time_limit_stops_an_endless_kernel_that_shows_progress(monkeypatch, progress_lines):
    monkeypatch.setattr(cpu, "_PROGRESS_SECONDS", 0)
    with pytest.raises(DeviceError, match=r"did not finish in 0\.05 s"):
        cpu.CpuDevice().run(launch_of("again: bra again;", bytes(4)), timeout=0.05)
    assert "cpu: k: 0 of 1 block done" in progress_lines[0]


def test_inspect_lists_what_is_unsupported():
    Path("k.ptx").write_text(launch_of("wgmma.fence.sync.aligned;", b"").module.ptx)
    (problem,) = d4r("inspect", "k.ptx", "--json").report["modules"][0]["kernels"][0]["unsupported"]
    assert (problem["line"], problem["instruction"]) == (FIRST_LINE, "wgmma.fence.sync.aligned;")
