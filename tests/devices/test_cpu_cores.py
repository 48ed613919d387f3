"""A launch on several cores gives the bits, the notes and the errors of one."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from pytest_d4r.devices.cpu import compiled, cores, device
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.devices.cpu.footprint import Footprint
from pytest_d4r.devices.cpu.grid import Grid
from pytest_d4r.devices.cpu.mailbox import Mailbox
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import FORMATS, Blob, ImageShape, Sampler, Surface, Texture
from pytest_d4r.model.launch import Window
from tests.devices import kernels

BLOCKS = 7  # two on each of the first two cores, and three on the third
THREADS = 32 * BLOCKS
SURFACE = "ld.param.u64 w0, [surface]; shl.b32 r4, r0, 2;"
EARLIER = "sub.s32 r5, r0, 64; max.s32 r5, r5, 0;"
STORE = "add.u32 r8, r8, r0; st.global.u32 [at], r8;"
PREAMBLE = """.extern .func vprintf(.param .b64 a, .param .b64 b);
    .global .b8 text[] = {37, 100, 10, 0}; .global .u32 last;"""
# A body, and how many of the two other cores' shares can be adopted.
CASES = {
    "in place": (f"ld.global.u32 r8, [at]; {STORE}", 2),
    "one byte of each word": ("st.global.u8 [at+1], r0;", 2),
    "the last store wins": (
        "setp.lt.u32 p0, r0, 160; selp.u32 r8, 9, 0, p0; st.u32 [base], r8;",
        2,
    ),
    "a variable": ("st.global.u32 [last], r0; ld.global.u32 r8, [last];" + STORE, 0),
    "reads an earlier block": (
        f"{EARLIER} mad.wide.u32 w1, r5, 4, base; ld.global.u32 r8, [w1]; {STORE}",
        0,
    ),
    "reads the second core's": (
        f"setp.ge.u32 p0, r0, 192; @p0 ld.global.u32 r8, [base+400]; {STORE}",
        1,
    ),
    "reads a later block": (
        f"setp.lt.u32 p0, r0, 128; @p0 ld.global.u32 r8, [base+800]; {STORE}",
        2,
    ),
    "an atomic": ("atom.global.add.u32 r8, [base], 1;", 0),
    "a surface": (f"{SURFACE} sust.b.2d.b32.trap [w0, {{r4, 0}}], {{r0}};", 2),
    "loads an earlier texel": (
        f"""{SURFACE} {EARLIER} shl.b32 r5, r5, 2; suld.b.2d.b32.trap {{r8}}, [w0, {{r5, 0}}];
        add.u32 r8, r8, 1; sust.b.2d.b32.trap [w0, {{r4, 0}}], {{r8}};""",
        0,
    ),
    "samples an earlier texel": (
        f"""{SURFACE} {EARLIER} tex.2d.v4.u32.s32 {{r8, r1, r2, r3}}, [w0, {{r5, 0}}];
        add.u32 r8, r8, 1; sust.b.2d.b32.trap [w0, {{r4, 0}}], {{r8}};""",
        0,
    ),
    "fetches through a window": (
        f"""ld.param.u64 w0, [window]; {EARLIER}
        tex.1d.v4.u32.s32 {{r8, r1, r2, r3}}, [w0, {{r5}}]; {STORE}""",
        0,
    ),
    "prints": ("cvta.global.u64 w1, text; call vprintf, (w1, at);", 2),
    "the clock": (f"mov.u32 r8, %clock; {STORE}", 2),
}


def launch_of(body):
    launch = kernels.launch_of(body, np.arange(THREADS, dtype=np.uint32), 32, BLOCKS, PREAMBLE)
    parameters = ".u64 data, .param .u64 surface, .param .u64 window)"
    row = ImageShape(THREADS, 1, 1, FORMATS[3])
    window = Texture((16,), replace(row, geometry="1d"), Blob.of(b""), Sampler(), Window(0))
    return replace(
        launch,
        module=replace(launch.module, ptx=launch.module.ptx.replace(".u64 data)", parameters)),
        args=bytes(24),
        surfaces=(Surface((8,), row),),
        textures=(window,) if "[window]" in body else (),
    )


class WorkerInProcess:
    """A test double of a worker's process, around the code that the process runs."""

    is_busy = False

    def __init__(self, jobs):
        self._jobs = jobs
        self._shares = Mailbox.create()

    def begin(self, job, batches):
        self._ticket = self._shares.put(cores.run_share(self._jobs, job, batches))

    def share(self, *, deadline, tick, blocks_done):
        return self._shares.get(self._ticket)


@pytest.fixture(autouse=True)
def every_launch_is_long(monkeypatch):
    monkeypatch.setattr(device, "BATCH_LANES", 32)
    monkeypatch.setattr(cores, "_WORTH_SHARING_SECONDS", 0)
    monkeypatch.setattr(cores, "_WORTH_STARTING_SECONDS", 0)


def assert_as_on_one_core(several, launch):
    one = CpuDevice(cores=1)
    expected = one.run(launch, surface_fill=3)
    outputs = several.run(launch, surface_fill=3, timeout=60)
    assert not list(outputs.differences(expected))
    assert outputs.notes == expected.notes
    assert several.thread_instructions == one.thread_instructions


@pytest.mark.parametrize("name", CASES)
def test_shares_are_adopted_only_where_they_saw_what_one_core_sees(monkeypatch, name):
    monkeypatch.setattr(cores, "_Worker", WorkerInProcess)
    body, adopted = CASES[name]
    several = CpuDevice(cores=3)
    assert_as_on_one_core(several, launch_of(body))
    assert several.cores.adopted == adopted


def test_a_program_that_was_long_is_handed_out_before_its_memory_is_set_up(monkeypatch):
    events = []

    class Watched(WorkerInProcess):
        def begin(self, job, batches):
            events.append("hand out")
            with monkeypatch.context() as in_the_worker:
                in_the_worker.setattr(cores, "Grid", Grid)
                super().begin(job, batches)

    def watched_grid(*arguments):
        events.append("set up")
        return Grid(*arguments)

    several = CpuDevice(cores=2)
    launch = launch_of(CASES["in place"][0])
    with monkeypatch.context() as patch:
        patch.setattr(cores, "_Worker", Watched)
        patch.setattr(cores, "Grid", watched_grid)
        several.run(launch)
        several.run(launch)
    assert events == ["set up", "hand out", "hand out", "set up"]
    assert_as_on_one_core(several, launch)


def test_a_smaller_launch_sees_nothing_of_the_last_one(monkeypatch):
    monkeypatch.setattr(cores, "_Worker", WorkerInProcess)
    several = CpuDevice(cores=2)
    body = f"ld.global.u32 r8, [base+{4 * THREADS + 32}]; {STORE}"
    several.run(kernels.launch_of(body, np.full(2 * THREADS, -1), blocks=BLOCKS))
    unpadded = kernels.launch_of(body, np.ones(4 * THREADS + 33, np.uint8), blocks=BLOCKS)
    assert_as_on_one_core(several, replace(unpadded, pad=3))
    assert several.cores.adopted == 1


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32])
def test_just_the_written_bytes_are_adopted(monkeypatch, size, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(compiled, "loops", lambda: None)
    length = (1 << 20) + 96
    ours = np.zeros(length, np.uint8)
    theirs = np.full(length, 7, np.uint8)
    expected = np.zeros((length // size, size), np.uint8)
    # A long run, single items, and the last one.
    indices = np.r_[4096 // size : 600_000 // size, 700_000 // size : 800_000 // size : 97, -1]
    indices %= len(expected)
    expected[indices] = 7
    sender = Footprint([theirs], is_for_sending=True)
    sender.wrote(theirs, indices, size)
    sender.read(theirs, np.array([95 // size]), size)
    for written, is_adopted in ((64, False), (96, True)):
        receiver = Footprint([ours], is_for_sending=False)
        receiver.wrote(ours, np.array([written]), 1)
        assert receiver.adopt(sender.changes()) == is_adopted
    assert np.array_equal(ours, expected.reshape(-1))


def test_real_workers_run_shares_fail_hang_and_end(monkeypatch):
    others = set(psutil.Process().children())
    several = CpuDevice(cores=2)
    assert_as_on_one_core(several, launch_of(CASES["in place"][0]))
    assert several.cores.adopted == 1

    waits_for_the_first = "st.global.u32 [at], 7; again: ld.global.u32 r8, [base];"
    with monkeypatch.context() as patch:
        patch.setattr(cores, "_PATIENCE_SECONDS", 0)
        body = f"{waits_for_the_first} setp.eq.u32 p0, r8, 0; @p0 bra again;"
        assert_as_on_one_core(several, launch_of(body))
    assert set(psutil.Process().children()) <= others

    with pytest.raises(
        DeviceError, match=r"block \(5, 0, 0\), thread \(3, 0, 0\): the kernel trap"
    ):
        several.run(launch_of("setp.ge.u32 p0, r0, 163; @p0 trap;"))

    assert_as_on_one_core(several, launch_of(CASES["a surface"][0]))
    assert several.cores.adopted == 1
    several.close()
    assert set(psutil.Process().children()) <= others


def test_without_memory_files_the_mailboxes_are_on_disk_until_the_end(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    several = CpuDevice(cores=2)
    assert_as_on_one_core(several, launch_of(CASES["in place"][0]))
    assert several.cores.adopted == 1
    assert len(list(tmp_path.iterdir())) == 2
    several.close()
    assert not list(tmp_path.iterdir())


def test_with_no_room_for_the_job_it_runs_on_one_core(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(Path("absent").resolve()))
    several = CpuDevice(cores=2)
    assert_as_on_one_core(several, launch_of(CASES["in place"][0]))
    assert several.cores.adopted == 0


def test_short_launches_start_no_process(monkeypatch):
    monkeypatch.setattr(cores, "_WORTH_STARTING_SECONDS", 1000)
    monkeypatch.delattr(cores, "_Worker")
    assert_as_on_one_core(CpuDevice(cores=2), launch_of(CASES["in place"][0]))


@pytest.mark.parametrize(("workers", "part"), [("", 16), ("3", 5), ("32", 1)])
def test_parallel_tests_part_the_cores(monkeypatch, workers, part):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", workers)
    assert cores.own_cores() == part


@pytest.mark.parametrize(
    ("batches", "count", "head_start", "lengths"),
    [
        (7, 3, 0, [2, 2, 3]),
        (3, 3, 0, [1, 1, 1]),
        (18, 4, 2, [3, 5, 5, 5]),
        (4, 4, 50, [1, 1, 1, 1]),
    ],
)
def test_the_process_that_copies_the_memory_takes_fewer_batches(
    batches, count, head_start, lengths
):
    firsts = range(0, 10 * batches, 10)
    stretches = cores.stretches_of(firsts, count, head_start=head_start)
    assert [len(each) for each in stretches] == lengths
    assert [first for each in stretches for first in each] == list(firsts)
