"""The name of each kernel in benchmarks/races.cu says whether the PTX memory model defines it."""

import re

import numpy as np
import pytest

from benchmarks.races import (
    SOURCE,
    compiled,
    depends_on_the_schedule,
    finding,
    kernels_of,
    launch_of,
)
from pytest_d4r.devices.cpu import device
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.devices.cpu.layout import MemoryRegion
from pytest_d4r.devices.cpu.races import history
from pytest_d4r.devices.cpu.races.shadows import AccessKind, Shadow
from pytest_d4r.errors import DeviceError
from tests.devices import kernels
from tests.helpers import tool

KERNELS = kernels_of(SOURCE)
SHARED = ".shared .align 16 .b32 s[256];"
OWN_CELL = "mov.u32 r3, s; mad.lo.u32 r3, r0, 4, r3;"


@pytest.fixture(scope="module")
def module():
    tool("nvcc")
    return compiled(SOURCE)


@pytest.mark.parametrize("batch_lanes", [256, 512])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_fails_only_if_it_is_not_defined(module, monkeypatch, kernel, batch_lanes):
    monkeypatch.setattr(device, "BATCH_LANES", batch_lanes)
    found = finding(launch_of(module, kernel))
    assert bool(found) == kernel.startswith(("racy_", "faulty_")), found
    if kernel.startswith("racy_"):
        assert re.search("a race on byte .* of shared memory", found)


@pytest.mark.parametrize("name", ["early_total", "late_reset", "halves", "producer", "neighbour"])
def test_the_kinds_of_race_that_racecheck_misses_do_change_the_result(module, name):
    assert depends_on_the_schedule(module, f"racy_{name}")


def test_holding_threads_back_changes_no_defined_result(module):
    assert not depends_on_the_schedule(module, "clean_producer")


def test_barriers_still_order_once_their_count_no_longer_fits_a_stamp(module, monkeypatch):
    monkeypatch.setattr(history, "_STAMP_BITS", history._EPOCH_SHIFT + 3)
    assert not finding(launch_of(module, "clean_scan"))
    assert finding(launch_of(module, "racy_tiles"))


def test_the_check_changes_no_result_and_is_off_by_default(module):
    launch = launch_of(module, "clean_scan")
    assert not list(CpuDevice().run(launch).differences(CpuDevice(races=True).run(launch)))
    assert CpuDevice().run(launch_of(module, "racy_flip")).allocations[0].view(np.int32)[0] == 256


def finding_in(body, block=32, blocks=1):
    words = np.zeros(256, np.uint32)
    return finding(kernels.launch_of(body, words, block=block, blocks=blocks, preamble=SHARED))


def test_a_race_names_both_lines_and_both_threads():
    body = (
        f"{OWN_CELL} st.shared.u32 [r3], r0;\nsetp.eq.u32 p0, r0, 3; @p0 ld.shared.u32 r8, [s+28];"
    )
    assert finding_in(body) == (
        f"k.ptx:{kernels.FIRST_LINE + 1}: block (0, 0, 0), thread (3, 0, 0): a race on byte 28 of "
        "shared memory: nothing orders this load and the store of block (0, 0, 0), thread "
        f"(7, 0, 0) at line {kernels.FIRST_LINE} (st.shared.u32 [r3], r0;), "
        "in `@p0 ld.shared.u32 r8, [s+28];`"
    )


@pytest.mark.parametrize("most_loads", [1, 256])
@pytest.mark.parametrize(("byte", "is_race"), [(15, False), (16, True), (23, True), (24, False)])
def test_a_load_is_remembered_for_a_much_later_store(monkeypatch, most_loads, byte, is_race):
    monkeypatch.setattr(history, "_MOST_LOADS", most_loads)
    monkeypatch.setattr(device, "BATCH_LANES", 32)
    body = f"""setp.eq.u32 p0, r0, 0; @p0 ld.global.u64 w0, [base+16];
        ld.global.u32 r8, [at+256]; st.global.u32 [at+512], r8; bar.sync 0;
        setp.eq.u32 p0, r0, 32; @p0 st.global.u8 [base+{byte}], 1;"""
    assert ("this store and the load" in finding_in(body, blocks=2)) == is_race


@pytest.mark.parametrize("byte", [16, 23, 512])
def test_a_store_is_remembered_to_its_last_byte(byte):
    body = f"""setp.eq.u32 p0, r0, 0; @p0 st.global.u64 [base+16], 1;
        @p0 st.global.u8 [base+512], 1; @p0 st.global.u8 [base+256], 1; bar.sync 0;
        setp.eq.u32 p0, r0, 32; @p0 ld.global.u8 r8, [base+{byte}];"""
    assert "this load and the store" in finding_in(body, blocks=2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ld.shared.u32 r8, [s]", "st.shared.u32 [s], 2"),
        ("st.shared.u32 [s], 2", "ld.shared.u32 r8, [s]"),
    ],
)
def test_the_barrier_of_one_block_orders_nothing_in_another(first, second):
    """Block 1 spins until block 0 has passed its barrier."""
    body = f"""st.shared.u32 [s], 1; bar.sync 0; setp.eq.u32 p0, r0, 32; @p0 {first};
        setp.lt.u32 p1, r0, 32; @p1 bar.sync 0; @p1 st.volatile.global.u32 [base], 1;
        again: ld.volatile.global.u32 r7, [base]; setp.eq.u32 p0, r7, 0; @p0 bra again;
        setp.eq.u32 p0, r0, 33; @p0 {second};"""
    assert "a race on byte 0 of shared memory" in finding_in(body, blocks=2)


def test_a_load_of_memory_that_was_freed_is_forgotten(monkeypatch):
    monkeypatch.setattr(device, "BATCH_LANES", 32)
    heap = ".extern .func (.param .b64 p) malloc(.param .b64 n); .extern .func free(.param .b64 p);"
    body = """call (w0), malloc, (4); add.u32 r8, r0, 1; st.u32 [w0], r8; ld.u32 r8, [w0];
        call free, (w0);"""
    assert not finding(kernels.launch_of(body, b"", block=1, blocks=2, preamble=heap))


def test_a_read_of_what_nothing_wrote_names_the_byte():
    body = f"{OWN_CELL} st.shared.u16 [r3], r0; bar.sync 0; ld.shared.u32 r8, [s+8];"
    assert "it reads byte 10 of shared memory, which nothing has written" in finding_in(body)


@pytest.mark.parametrize(("second_mask", "is_ordered"), [(0b110, True), (0b1100, False)])
def test_order_passes_along_a_chain_of_warp_barriers(second_mask, is_ordered):
    body = f"""setp.eq.u32 p0, r0, 0; @p0 st.shared.u32 [s], 1;
        setp.lt.u32 p0, r0, 2; @p0 bar.warp.sync 3;
        mov.u32 r3, %lanemask_eq; and.b32 r3, r3, {second_mask};
        setp.ne.u32 p0, r3, 0; @p0 bar.warp.sync {second_mask};
        setp.eq.u32 p0, r0, 2; @p0 ld.shared.u32 r8, [s];"""
    assert bool(finding_in(body)) != is_ordered


@pytest.mark.parametrize(("barrier", "is_ordered"), [("bar.warp.sync -1;", True), ("", False)])
@pytest.mark.parametrize(
    "reader",
    [
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r8}, [r4];",
        """mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {r6, r7}, {r0, r0}, {r0}, {r0, r0};
        ld.shared.u32 r8, [r4];""",
    ],
    ids=["ldmatrix", "mma"],
)
def test_a_matrix_instruction_orders_no_memory(reader, barrier, is_ordered):
    body = f"""{OWN_CELL} st.shared.u32 [r3], r0; {barrier}
        and.b32 r4, r0, 7; mov.u32 r5, s; mad.lo.u32 r4, r4, 16, r5; {reader}"""
    assert bool(finding_in(body)) != is_ordered


def test_a_shadow_that_does_not_fit_the_memory_is_an_error():
    region = MemoryRegion("the arena", 32)
    region.data = np.broadcast_to(np.uint8(0), 1 << 55)
    with pytest.raises(DeviceError, match="the arena is too large to be checked for races"):
        Shadow(region, 1).of(AccessKind.STORE)


_POLL = "mbarrier.test_wait.shared.b64 p1, [s+512], w0;"


@pytest.mark.parametrize(
    ("expected", "wait", "is_ordered"),
    [(64, f"again: {_POLL} @!p1 bra again;", True), (64, "", False), (65, _POLL, False)],
    ids=["waits", "only arrives", "the wait fails"],
)
def test_only_a_wait_that_succeeds_orders_after_an_mbarrier(expected, wait, is_ordered):
    body = f"""setp.eq.u32 p0, r0, 0; @p0 mbarrier.init.shared.b64 [s+512], {expected}; bar.sync 0;
        {OWN_CELL} st.shared.u32 [r3], r0; mbarrier.arrive.shared.b64 w0, [s+512]; {wait}
        xor.b32 r4, r0, 63; mov.u32 r5, s; mad.lo.u32 r4, r4, 4, r5; ld.shared.u32 r8, [r4];"""
    assert bool(finding_in(body, block=64)) != is_ordered


_LOAD = "ld.volatile.global.u32 r8, [base];"
_STORE = "st.volatile.global.u32 [base],"


@pytest.mark.parametrize(
    "body",
    [
        f"{_LOAD} add.u32 r8, r8, 1; {_STORE} r8;",
        f"{_STORE} r0;",
        f"setp.eq.u32 p0, r0, 3; @p0 {_STORE} 1; setp.eq.u32 p0, r0, 40; @p0 {_STORE} 2;",
    ],
    ids=["a lost update", "different values at once", "different values in turn"],
)
def test_volatile_stores_to_global_memory_can_race(body):
    assert "nothing orders this volatile store and the volatile store" in finding_in(body, block=64)


@pytest.mark.parametrize(
    "body",
    [
        f"{_STORE} 1;",
        f"again: {_LOAD} setp.ne.u32 p0, r8, r0; add.u32 r8, r8, 1;"
        f"@!p0 {_STORE} r8; @p0 bra again;",
        f"{_LOAD} bar.sync 0; {_STORE} 1;",
        f"{_LOAD} setp.eq.u32 p0, r8, 0; @p0 {_STORE} 1;",
    ],
    ids=["all raise it", "each waits for its turn", "all reset it", "all raise it if it is down"],
)
def test_volatile_flags_are_no_race(body):
    assert not finding_in(body, block=64)


def test_a_volatile_load_is_called_one():
    body = f"setp.eq.u32 p0, r0, 0; @p0 st.global.u32 [base], 1; {_LOAD}"
    assert "nothing orders this volatile load and the store" in finding_in(body)


_COPY = "cp.async.ca.shared.global [r3], [at], 4;"
_COMMIT = "cp.async.commit_group;"
_READ_OWN = "ld.shared.u32 r8, [r3];"
_READ_FIRST = "ld.shared.u32 r8, [s];"
_NOT_AWAITED = "nothing has waited for the asynchronous copy of block (0, 0, 0), thread (0, 0, 0)"


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (f"cp.async.wait_all; {_READ_OWN}", ""),
        (f"{_COMMIT} cp.async.wait_group 0; bar.sync 0; {_READ_FIRST}", ""),
        (f"{_COMMIT} {_COMMIT} cp.async.wait_group 1; {_READ_OWN}", ""),
        (f"setp.eq.u32 p0, r0, 0; @p0 cp.async.wait_all; bar.sync 0; {_READ_FIRST}", ""),
        (f"{_COMMIT} bar.sync 0; {_READ_FIRST}", _NOT_AWAITED),
        (f"{_COMMIT} cp.async.wait_group 1; {_READ_OWN}", _NOT_AWAITED),
        (f"cp.async.wait_group 0; {_READ_OWN}", _NOT_AWAITED),
        ("st.shared.u8 [r3], 1;", _NOT_AWAITED),
        (f"setp.ne.u32 p0, r0, 0; @p0 cp.async.wait_all; bar.sync 0; {_READ_FIRST}", _NOT_AWAITED),
        (f"bar.sync 0; cp.async.wait_all; {_READ_FIRST}", "nothing orders this load and the store"),
    ],
)
def test_an_asynchronous_copy_lands_when_its_thread_waits_for_it(rest, expected):
    found = finding_in(f"{OWN_CELL} {_COPY} {rest}")
    assert expected in found
    assert bool(found) == bool(expected)


_OVERWRITE_NEXT = "st.global.u8 [at+7], 1;"


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("cp.async.wait_all; st.global.u32 [at], 1;", ""),
        (f"cp.async.wait_all; bar.sync 0; {_OVERWRITE_NEXT}", ""),
        ("st.global.u32 [at], 0;", ""),
        ("st.global.u32 [at+128], 1;", ""),
        ("st.global.u32 [at], 1;", _NOT_AWAITED),
        ("red.global.add.u32 [at], 1;", _NOT_AWAITED),
        (f"bar.sync 0; {_OVERWRITE_NEXT}", "asynchronous copy of block (0, 0, 0), thread (1,"),
        (f"bar.sync 0; cp.async.wait_all; {_OVERWRITE_NEXT}", "this store and the load"),
    ],
)
def test_an_asynchronous_copy_may_read_until_its_thread_waits_for_it(rest, expected):
    found = finding_in(f"{OWN_CELL} {_COPY} {rest}")
    assert expected in found
    assert bool(found) == bool(expected)


_LOW_HALF = "setp.ge.u32 p0, r0, 16; @p0 exit;"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{_LOW_HALF} shfl.sync.bfly.b32 r8, r0, 8, 31, 0xFFFF;", ""),
        (f"{_LOW_HALF} shfl.sync.down.b32 r8, r0, 4, 15, -1;", ""),
        (f"{_LOW_HALF} shfl.sync.down.b32 r8, r0, 4, 31, -1;", "lane 16, takes no part"),
        (
            "setp.lt.u32 p0, r0, 16; selp.b32 r1, 0xFFFF, 0xFFFF0000, p0;"
            "shfl.sync.idx.b32 r8, r0, 3, 31, r1;",
            "lane 3, takes no part",
        ),
        ("vote.sync.ballot.b32 r8, p0, 0xFFFF;", "not in its own mask, 0x0000ffff"),
    ],
)
def test_a_warp_instruction_is_defined_only_among_the_lanes_that_take_part(body, expected):
    found = finding_in(f"{body} st.global.u32 [at], r8;")
    assert expected in found
    assert bool(found) == bool(expected)


def test_a_barrier_with_more_arrivals_than_it_counts_is_a_race():
    assert "128 threads can be at this barrier at once" in finding_in("bar.sync 1, 64;", block=128)
    assert not finding_in("shr.u32 r1, r0, 6; bar.sync r1, 64; bar.sync r1, 64;", block=128)


@pytest.mark.parametrize(
    ("fence", "is_ordered"),
    [("fence.acq_rel.cta", True), ("fence.acquire.cta", False), ("fence.proxy.alias", False)],
)
def test_only_a_fence_that_releases_orders_a_store_before_its_flag(fence, is_ordered):
    body = f"""setp.eq.u32 p0, r0, 0; @p0 st.shared.u32 [s], 1; {fence}; @p0 {_STORE} 1;
        again: {_LOAD} setp.eq.u32 p0, r8, 0; @p0 bra again; fence.sc.cta; {_READ_FIRST}"""
    assert bool(finding_in(body)) != is_ordered


@pytest.mark.parametrize(("guard", "is_defined"), [("", True), ("@p0", False)])
def test_a_value_that_threads_agree_on_is_defined_only_for_those_that_stored_it(guard, is_defined):
    body = f"setp.lt.u32 p0, r0, 16; {guard} st.shared.u32 [s], 5; {_READ_FIRST}"
    assert bool(finding_in(body)) != is_defined


def test_a_store_of_what_a_pending_copy_brings_is_no_race():
    assert not finding_in(f"{OWN_CELL} {_COPY} {_COPY} cp.async.wait_all; {_READ_OWN}")
