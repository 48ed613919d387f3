"""What the CPU device tells of a launch beside its outputs: accesses, races and stray loads."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError, RaceError, StrayLoadError
from pytest_d4r.model import Allocation, Blob
from tests.devices.kernels import launch_of, run_words

TWO_ARRAYS = ".shared .align 4 .b32 first[33]; .shared .align 4 .b32 second[32];"
WORDS = np.arange(1, 65, dtype=np.uint32)


def test_a_store_of_the_value_that_was_there_counts_as_stored():
    body = """ld.global.u16 h0, [base+2]; st.global.u16 [base+2], h0; ld.global.u8 h0, [base+9];
        atom.global.add.u32 r8, [base+12], 0; st.global.u8 [base+21], 0;"""
    found = CpuDevice().accesses(launch_of(body, WORDS))
    assert np.flatnonzero(found.stored[0]).tolist() == [2, 3, 12, 13, 14, 15, 21]
    assert np.flatnonzero(found.loaded[0]).tolist() == [2, 3, 9, 12, 13, 14, 15]
    assert found.outputs.allocations[0].tobytes() == WORDS.tobytes()


def test_a_constant_variable_that_the_launch_sets_counts_as_loaded():
    launch = launch_of("ld.const.u32 r8, [c+4];", WORDS, preamble=".const .align 4 .b8 c[12];")
    variable = Allocation(1, 0, Blob.of(bytes(12)), symbol="c")
    found = CpuDevice().accesses(replace(launch, allocations=(*launch.allocations, variable)))
    assert np.flatnonzero(found.loaded[1]).tolist() == [4, 5, 6, 7]


def race_in(name):
    return f"""mov.u32 r3, {name}; mad.lo.u32 r4, r0, 4, r3; st.shared.u32 [r4], r0;
        ld.shared.u32 r8, [r3+4];"""


def findings_of(body):
    return CpuDevice().races(launch_of(body, WORDS, preamble=TWO_ARRAYS))


def test_one_race_hides_neither_another_nor_the_outputs():
    found = findings_of(race_in("first") + race_in("second") + "st.global.u32 [base], r0;")
    assert [each.kind for each in found.findings] == [
        "load+store in the shared variable first",
        "load+store in the shared variable second",
        "store+store in allocation_0",
    ]
    assert found.outputs.allocations[0].view(np.uint32)[0] == 31


def test_the_kind_of_a_race_outlasts_other_lines_registers_layout_and_order():
    (old,) = findings_of(race_in("second")).findings
    edited = """mov.u32 r6, first; mov.u32 r7, second; mad.lo.u32 r5, r0, 4, r7;
        st.shared.u32 [r5], 0; bar.sync 0; ld.shared.u32 r1, [second+8];
        st.volatile.shared.u32 [r5], r0;"""
    (new,) = findings_of(edited).findings
    assert old.kind == new.kind
    with pytest.raises(RaceError) as caught:
        CpuDevice(races=True).run(launch_of(edited, WORDS, preamble=TWO_ARRAYS))
    assert caught.value.kind == old.kind


def test_the_first_line_of_a_fault_names_its_allocation_and_statement():
    with pytest.raises(DeviceError) as caught:
        CpuDevice().run(launch_of("st.global.u32 [at+132], r0;", WORDS))
    assert str(caught.value).endswith(
        "byte 256 of allocation 0, which has 256 (allocation_0), in `st.global.u32 [at+132], r0;`"
    )


@pytest.mark.parametrize(
    ("access", "place"),
    [
        ("st.shared.u32 [r3+8], 0", "byte 132 of the shared variable first, which has 132"),
        ("ld.shared.u32 r8, [r3+8]", "byte 132 of the shared variable first"),
        ("ld.shared.u32 r8, [r4+-4]", "byte -4 of the shared variable second"),
        ("cvt.u64.u32 w0, r3; cvta.shared.u64 w0, w0; st.u32 [w0+8], 0", "byte 132 of the shared"),
        ("ld.shared.u32 r8, [r4+4]", "byte 260 of shared memory, which has 260"),
    ],
)
def test_each_shared_variable_has_bounds_of_its_own(access, place):
    cells = """mov.u32 r3, first; mad.lo.u32 r3, r0, 4, r3;
        mov.u32 r4, second; mad.lo.u32 r4, r0, 4, r4;"""
    with pytest.raises(DeviceError, match=f"out of bounds: that is {place}"):
        run_words(f"{cells} {access};", preamble=TWO_ARRAYS)


def test_the_lanes_of_one_access_can_reach_different_shared_variables():
    body = """st.shared.u32 [first+4], 5; st.shared.u32 [second+4], 6; setp.eq.u32 p0, r0, 1;
        mov.u32 r3, first; @p0 mov.u32 r3, second; ld.shared.u32 r8, [r3+4];"""
    assert run_words(body, block=3, preamble=TWO_ARRAYS).tolist() == [5, 6, 5]


@pytest.mark.parametrize(
    "load",
    [
        "ld.global.u32 r8, [at+-4]",
        "setp.eq.u32 p0, r0, 0; sub.u64 w0, at, 4; selp.b64 w0, 0, w0, p0; ld.u32 r8, [w0]",
        """mov.u32 r3, second; mad.lo.u32 r3, r0, 4, r3; add.u32 r4, r0, 1; st.shared.u32 [r3], r4;
        ld.shared.u32 r8, [r3+-4]""",
    ],
)
def test_with_a_fill_a_stray_load_gives_it_and_the_other_lanes_load(load):
    launch = launch_of(f"{load}; st.global.u32 [at], r8;", WORDS[:3], 3, preamble=TWO_ARRAYS)
    with pytest.raises(StrayLoadError):
        CpuDevice().run(launch)
    outputs = CpuDevice().run(launch, undefined_fill=0x7B)
    assert outputs.allocations[0].view(np.uint32).tolist() == [0x7B7B7B7B, 1, 2]


def test_a_fill_shows_in_unwritten_shared_memory_and_excuses_no_store():
    body = "ld.shared.u32 r8, [first]; st.global.u32 [base], r8;"
    outputs = CpuDevice().run(launch_of(body, WORDS, preamble=TWO_ARRAYS), undefined_fill=0xFF)
    assert outputs.allocations[0].view(np.int32)[0] == -1
    with pytest.raises(DeviceError, match="a store of 4 bytes"):
        CpuDevice().run(launch_of("st.global.u32 [at+-4], 0;", WORDS), undefined_fill=0)
