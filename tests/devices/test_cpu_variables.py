"""Module variables that a launch sets, and pointers that are stored in memory."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Allocation, Blob, Module, Pointer
from pytest_d4r.model.builder import LaunchBuilder, address_of
from tests.devices.kernels import launch_of, run_words
from tests.samples import HEAD

MODULE = Module(
    HEAD
    + """.global .u32 total = 100; .const .u32 padding = 1; .const .u64 source; .global .u32 unused;
    .entry k(.param .u64 out) {
      .reg .b32 a, b; .reg .b64 from, to;
      ld.const.u32 a, [padding]; ld.const.u64 from, [source]; ld.global.u32 a, [from];
      atom.global.add.u32 b, [total], a;
      ld.param.u64 to, [out]; add.u64 from, from, 4; st.global.u64 [to], from;
    }""",
    "k.ptx",
)


def run(*extra_variables):
    builder = LaunchBuilder()
    out = builder.add_buffer(bytes(8), may_gain_pointers=True)
    values = builder.add_buffer(np.array([10, 20, 30], np.uint32))
    builder.add_buffer(np.array([5], np.uint32), symbol="total")
    builder.store_pointer(builder.add_buffer(bytes(8), symbol="source"), 0, values, 4)
    for symbol, data in extra_variables:
        builder.add_buffer(data, symbol=symbol)
    builder.pass_pointer(0, out)
    return CpuDevice().run(builder.build(MODULE, "k", grid=(1, 1, 1), block=(1, 1, 1)))


def test_variables_are_set_and_read_back_and_pointers_move_both_ways():
    outputs = run(("unused", b"kept"))
    assert outputs.allocations[2].view(np.uint32).tolist() == [25]
    assert outputs.allocations[0].view(np.uint64).tolist() == [address_of(1, 8)]
    assert outputs.allocations[3].view(np.uint64).tolist() == [address_of(1, 4)]
    assert outputs.allocations[4].tobytes() == b"kept"
    assert outputs.pointers == {0: (Pointer(0, 1, 8),), 3: (Pointer(0, 1, 4),)}
    assert outputs.notes == ()


@pytest.mark.parametrize(
    ("symbol", "message"),
    [("absent", "has no variable absent"), ("unused", "has 4 bytes, and the launch sets 8")],
)
def test_a_variable_that_does_not_fit_the_module_is_refused(symbol, message):
    with pytest.raises(DeviceError, match=message):
        run((symbol, bytes(8)))


def unset(name):
    return f"the kernel reads the variable {name}, which the launch does not set, so it holds zeros"


def test_a_launch_that_fails_names_the_variables_that_it_lacks():
    body = "ld.global.u64 w0, [p]; ld.u32 r8, [w0];"
    with pytest.raises(DeviceError, match="at 0x0 is out of bounds") as caught:
        CpuDevice().run(launch_of(body, bytes(4), preamble=".global .u64 p;"))
    assert str(caught.value).splitlines()[-1] == unset("p")


POINTERS = """.global .u32 table[4]; .global .u64 p = generic(table); .const .u64 pp = generic(p);
    .global .u64 ring[2] = {generic(ring), generic(table)};"""


@pytest.mark.parametrize(
    ("body", "is_noted"),
    [
        ("ld.global.u64 w0, [p]; ld.u32 r8, [w0+4];", True),
        ("ld.const.u64 w0, [pp]; ld.u64 w1, [w0]; ld.u32 r8, [w1];", True),
        ("ld.global.u64 w0, [ring]; ld.u64 w0, [w0+8]; ld.u32 r8, [w0];", True),
        (
            "ld.global.u64 w0, [p]; ld.u32 r8, [w0]; mad.wide.u32 w1, r8, 4, base; st.u32 [w1], 1;",
            True,
        ),
        ("ld.global.u64 w0, [p]; add.u64 w1, w0, 4; st.u32 [w1], 1;", False),
        (
            "ld.const.u64 w0, [pp]; ld.u64 w1, [w0]; st.u32 [w1], 1; ld.global.u32 r8, [table];",
            False,
        ),
        ("", False),
    ],
)
def test_a_variable_that_is_only_read_through_an_initial_pointer_is_noted(body, is_noted):
    notes = CpuDevice().run(launch_of(body, bytes(4), preamble=POINTERS)).notes
    assert notes == ((unset("table"),) if is_noted else ())


def test_a_pointer_that_the_launch_sets_no_longer_leads_to_its_initial_target():
    launch = launch_of("ld.global.u64 w0, [p];", bytes(4), preamble=POINTERS)
    pointer = Allocation(1, 0, Blob.of(bytes(8)), symbol="p")
    assert CpuDevice().run(replace(launch, allocations=(*launch.allocations, pointer))).notes == ()


@pytest.mark.parametrize(
    ("read", "place"),
    [
        ("ld.const.u32 r8, [a+8];", "byte 8 of the constant variable a, which has 8"),
        ("ld.const.v4.u32 {r5, r6, r7, r8}, [a];", "byte 0 of the constant variable a"),
        ("ld.const.u32 r8, [b+-4];", "byte -4 of the constant variable b, which has 16"),
        ("ld.const.u32 r8, [b+16];", "byte 16 of the constant variable b"),
        ("cvta.const.u64 w0, a; ld.u32 r8, [w0+16];", "byte 16 of the constant variable a"),
    ],
)
def test_a_read_does_not_run_from_one_constant_variable_into_another(read, place):
    preamble = ".const .align 16 .u32 a[2] = {1, 2}; .const .u32 b[4] = {3, 4, 5, 6};"
    both = "ld.const.u32 r3, [a+4]; ld.const.u32 r4, [b+12]; add.u32 r8, r3, r4;"
    assert run_words(both, block=1, preamble=preamble).tolist() == [8]
    with pytest.raises(DeviceError, match=f"is out of bounds: that is {place}"):
        run_words(f"{both} {read}", preamble=preamble)
