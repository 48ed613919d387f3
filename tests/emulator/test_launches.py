"""Loading code objects, scheduling waves, and the ways in which a launch fails."""

import re
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_d4r.devices.emulator import dispatch, floats
from pytest_d4r.devices.emulator.code_object import CodeObject, file_size
from pytest_d4r.devices.emulator.faults import (
    CodeObjectError,
    EmulatorError,
    Hang,
    IllegalInstruction,
    MemoryFault,
    TimeLimit,
    Trap,
    Unjudged,
)
from pytest_d4r.devices.emulator.memory import HOST_SERVICES, Memory
from tests.emulator.programs import TARGETS, Gpu, assemble, compile_hip

START = "s_load_b128 s[4:7], s[0:1], 0; v_lshlrev_b32 v1, 2, v0"
BODIES = {
    "store": "global_store_b32 v1, v0, s[4:5]",
    "load": "global_load_b64 v[2:3], v1, s[4:5]",
    "scalar_load": "s_load_b512 s[16:31], s[4:5], s6",
    "lds": "ds_store_b32 v1, v0",
    "scratch": "scratch_load_b32 v2, v1, off",
    "constant": "global_store_b8 v0, v0, s[0:1]",
    "misaligned": "global_atomic_add_u32 v0, v0, s[4:5]",
    "trap": "s_trap 2",
    "forever": "s_branch -1",
    "astray": "s_setpc_b64 s[4:5]",
    "garbage": ".long 0xffffffff",
    "padding": "s_code_end",
    "unsignalled": "s_barrier_wait -1",
    # Even lanes store to the first array, and odd ones to the second.
    "two_arrays": """v_and_b32 v2, 1, v0; v_cmp_eq_u32 vcc_lo, 0, v2; v_mov_b32 v2, s4
        v_mov_b32 v3, s5; v_cndmask_b32 v2, s6, v2, vcc_lo; v_cndmask_b32 v3, s7, v3, vcc_lo
        v_add_nc_u32 v2, v2, v1; flat_store_b32 v[2:3], v0""",
    # The first wave waits in a loop for a store that comes later in the code.
    "spin": """v_readfirstlane_b32 s8, v0; s_cmp_lg_u32 s8, 0; s_cbranch_scc1 .Lset
        .Lwait: s_load_b32 s9, s[4:5], 128; s_cmp_eq_u32 s9, 0; s_cbranch_scc1 .Lwait
        .Lset: global_store_b32 v1, v0, s[4:5]""",
    "unset": """ds_load_b32 v2, v1; scratch_load_b32 v3, off, off; v_and_b32 v2, v2, v3
        v_and_b32 v2, v2, v40; global_store_b32 v1, v2, s[4:5]""",
    "raw_buffer": """s_mov_b32 s7, 0x30000000; v_mov_b32 v2, 1
        buffer_load_b32 v3, v1, s[4:7], null offen
        v_add_nc_u32 v3, v3, v0; buffer_store_b32 v3, v1, s[4:7], null offen
        buffer_atomic_add_u32 v2, off, s[4:7], null""",
}
COUNTING = """
__attribute__((device)) unsigned launches = 40;
extern "C" __attribute__((global)) void k(unsigned* out) {
    extern __attribute__((shared)) unsigned dynamic[];
    unsigned thread = __builtin_amdgcn_workitem_id_x(), block = __builtin_amdgcn_workgroup_id_x();
    dynamic[thread] = block + thread;
    if (thread >= 64) return;  // a wave that has ended does not hold up a barrier
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
    __builtin_amdgcn_s_barrier();
    if (thread == 0) out[block] = dynamic[69];
    if (thread + block == 0) ++launches;
}
"""


@cache
def code():
    bodies = {name: f"{START}; {text}".replace(";", "\n") for name, text in BODIES.items()}
    return assemble("gfx1201", bodies)


@cache
def counting(target):
    return compile_hip(COUNTING, target, "-O2")


@cache
def gpu():
    return Gpu(code(), "gfx1201")


def words(count):
    return np.zeros(count, np.uint32)


def test_a_store_past_an_allocation_names_the_instruction_and_the_thread():
    address, _ = gpu().put(words(33), "the output")
    with pytest.raises(MemoryFault) as raised:
        gpu().run("store", address, block=(40, 1, 1))
    assert str(raised.value) == (
        "a store of 4 bytes at offset 132 of the output of 132 bytes, in `global_store_b32 v1, v0, "
        "s[4:5]` at store+0xc, thread (33, 0, 0) of block (0, 0, 0)"
    )


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("load", [words(32)], MemoryFault, "a load of 8 bytes at offset 124 of an allocation"),
        ("load", [0], MemoryFault, "at 0x0, which is in no allocation"),
        ("load", [HOST_SERVICES], Unjudged, "printf, assert, malloc"),
        ("scalar_load", [words(3), 12], MemoryFault, "at offset 12 of an allocation of 12 bytes"),
        ("scalar_load", [words(16), 4], MemoryFault, "a load of 64 bytes at offset 4"),
        ("lds", [], MemoryFault, "offset 124 of LDS, which has 64 bytes, in `ds_store_b32"),
        ("scratch", [], MemoryFault, "offset 124 of scratch, which has 64 bytes"),
        ("constant", [], MemoryFault, "the read-only part of the kernel's arguments"),
        ("misaligned", [words(32)], MemoryFault, "an atomic that is not aligned"),
        ("trap", [], Trap, "the kernel trapped, in `s_trap 0x2` at trap+0xc"),
        ("astray", [words(1)], IllegalInstruction, "a wave jumped out of the code, at 0x"),
        ("garbage", [], IllegalInstruction, "0xffffffff is no instruction, at garbage+0xc"),
        ("padding", [], IllegalInstruction, "the padding after the code"),
        ("unsignalled", [], Hang, "a barrier that not all of them will signal"),
    ],
)
def test_a_fault_costs_one_launch(name, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        gpu().run(name, *arguments)
    assert gpu().run("store", words(32))[0].tolist() == list(range(32))


def test_a_kernel_that_does_not_end_is_stopped():
    with pytest.raises(TimeLimit, match=r"after 0.01 seconds, in `s_branch 0xffff` at forever"):
        gpu().run("forever", seconds=0.01)


def test_a_widened_scalar_load_may_pass_the_end():
    assert gpu().run("scalar_load", words(3), 0)[0].tolist() == [0, 0, 0]


def test_a_narrow_atomic_may_use_the_whole_word_at_the_end_and_a_store_may_not():
    source = """extern "C" __attribute__((global)) void k(unsigned short* cells) {
        __atomic_fetch_add(cells + 2, 1, __ATOMIC_RELAXED);
    }"""
    halves = np.array([1, 2, 3], np.uint16)
    adding = Gpu(compile_hip(source, "gfx1201", "-O2"), "gfx1201")
    assert adding.run("k", halves)[0].tolist() == [1, 2, 35]
    with pytest.raises(MemoryFault, match="at offset 4 of an allocation of 6 bytes"):
        gpu().run("store", halves, block=(2, 1, 1))


def test_lanes_may_reach_different_allocations():
    even, odd = gpu().run("two_arrays", words(32), words(32))
    assert even.tolist() == [n * (n % 2 == 0) for n in range(32)]
    assert odd.tolist() == [n * (n % 2) for n in range(32)]


def test_a_wave_that_waits_in_a_loop_lets_the_others_run():
    assert gpu().run("spin", words(64), block=(64, 1, 1))[0].tolist() == list(range(64))


def test_registers_lds_and_scratch_do_not_start_as_zeros():
    assert gpu().run("unset", words(16), block=(16, 1, 1))[0].all()


def test_a_buffer_drops_what_is_out_of_its_range():
    (found,) = gpu().run("raw_buffer", words(32) + 100, 16)
    assert found.tolist() == [132, 101, 102, 103] + [100] * 28


@pytest.mark.parametrize("target", TARGETS)
def test_batches_dynamic_lds_and_module_variables(target, monkeypatch):
    monkeypatch.setattr(dispatch, "_BATCH_LANES", 200)
    gpu = Gpu(counting(target), target)
    for _ in range(2):
        (found,) = gpu.run("k", words(5), grid=(5, 1, 1), block=(70, 1, 1), shared_bytes=280)
        assert found.tolist() == [69, 70, 71, 72, 73]
    variable = gpu.code_object.variables["launches"]
    assert gpu.memory.view(variable.address, variable.size).view(np.uint32).tolist() == [42]


def test_a_variable_may_hold_the_address_of_another():
    data = ".data\n.globl at\n.type at,@object\n.size at,8\nat: .quad {}+4\n.text"
    gpu = Gpu(assemble("gfx1100", {"k": data.format("at")}), "gfx1100")
    address = gpu.code_object.variables["at"].address
    assert gpu.memory.view(address, 8).view(np.uint64).tolist() == [address + 4]
    with pytest.raises(CodeObjectError, match="does not define elsewhere"):
        Gpu(assemble("gfx1100", {"k": data.format("elsewhere")}), "gfx1100")


def test_more_lds_than_the_gpu_has_is_refused():
    with pytest.raises(CodeObjectError, match="asks for 65,600 bytes of LDS"):
        gpu().run("store", words(32), shared_bytes=1 << 16)


def test_code_for_another_gpu_is_refused():
    with pytest.raises(CodeObjectError, match="is for gfx1201, not for gfx1100"):
        CodeObject(code(), Memory(), "gfx1100")


def test_an_older_generation_loads_but_is_unjudged():
    gpu = Gpu(counting("gfx1030"), "gfx1030")
    with pytest.raises(Unjudged, match="does not run code for gfx1030"):
        gpu.run("k", words(1))


def test_a_host_that_flushes_denormals_is_unjudged(monkeypatch):
    # Half of this rounds to zero, as half of the smallest normal does on such a host.
    info = SimpleNamespace(min=5e-324, epsilon=sys.float_info.epsilon)
    monkeypatch.setattr(floats, "sys", SimpleNamespace(float_info=info))
    with pytest.raises(Unjudged, match="flushes denormals"):
        gpu().run("store", words(32))


def test_a_code_object_that_is_cut_short_is_refused():
    whole = counting("gfx1100")
    assert file_size(whole[:64]) == len(whole)
    for size in 3, 40, 64, 700, len(whole) // 2, len(whole) - 70:
        with pytest.raises(CodeObjectError):
            CodeObject(whole[:size], Memory(), "gfx1100")


def test_a_damaged_code_object_never_gives_a_traceback():
    whole, random, refused = counting("gfx1100"), np.random.default_rng(5), 0
    for _ in range(80):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(0, len(whole), 6)] = random.integers(0, 256, 6)
        try:
            gpu = Gpu(damaged.tobytes(), "gfx1100")
            for name in gpu.code_object.kernels:
                gpu.run(name, words(1), block=(70, 1, 1), shared_bytes=280, seconds=0.05)
        except EmulatorError:
            refused += 1
    assert refused > 20
