"""printf, assert, malloc, grid barriers and mbarrier, against what an H100 gave for runtime.cu."""

import json
import zlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.races import compiled, launch_of
from pytest_d4r.devices.cpu import device
from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.ptx.variables import unset_variables
from pytest_d4r.run.devices import open_device
from pytest_d4r.run.side import DeviceChoice
from tests.devices import kernels
from tests.helpers import tool

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "recorded" / "runtime.json").read_text())


@pytest.fixture(scope="module")
def module():
    tool("nvcc")
    return compiled(HERE / "runtime.cu", "sm_90")


def outputs_of(module, kernel, *, races=False):
    return CpuDevice(races=races).run(launch_of(module, kernel), timeout=30)


@pytest.mark.parametrize("races", [False, True])
@pytest.mark.parametrize(("kernel", "crc"), RECORDED["crc32"].items())
def test_the_results_are_the_gpus_and_have_no_race(module, monkeypatch, kernel, crc, races):
    monkeypatch.setattr(device, "BATCH_LANES", 256)  # so that only a grid barrier joins blocks
    assert zlib.crc32(outputs_of(module, kernel, races=races).allocations[0]) == crc


@pytest.mark.gpu
def test_a_driver_launches_a_grid_barrier_cooperatively(module):
    with closing(open_device(DeviceChoice("cuda"))) as gpu:
        outputs = gpu.run(launch_of(module, "cooperates"))
        assert zlib.crc32(outputs.allocations[0]) == RECORDED["crc32"]["cooperates"]
        # Another kernel of that module, on a grid that is too large to cooperate.
        gpu.run(replace(launch_of(module, "reads_variables"), grid=(2, 5000, 1)))


def test_printf_prints_what_the_gpu_does(module):
    expected = tuple(f"printf: {line}" for line in RECORDED["printed"])
    assert outputs_of(module, "prints").notes == expected


def test_a_flood_of_prints_is_cut_short(module):
    notes = outputs_of(module, "chatters").notes
    assert notes[-2:] == ("printf: 100", "printf was called 412 more times")


def test_a_failed_assertion_gives_its_text_its_place_and_what_was_printed(module):
    with pytest.raises(DeviceError) as caught:
        outputs_of(module, "asserts")
    message = str(caught.value)
    assert "block (1, 0, 0), thread (43, 0, 0): the assertion `OWN != 300` failed at" in message
    assert "runtime.cu:31, in void asserts(int *)" in message
    assert message.endswith("\nprintf: about to fail")


def test_a_full_heap_is_a_note(module):
    (note,) = outputs_of(module, "allocates").notes
    assert note == "malloc gave NULL 2 times, from a heap of 8 MiB"


def test_freeing_twice_is_a_fault(module):
    with pytest.raises(DeviceError, match="is not from malloc, or was freed before"):
        outputs_of(module, "frees_twice")


def test_a_grid_that_no_gpu_could_synchronize_is_refused(module):
    launch = replace(launch_of(module, "cooperates"), grid=(5000, 1, 1))
    with pytest.raises(DeviceError, match="all its 1,280,000 threads must run at once"):
        CpuDevice().run(launch)


def test_variables_with_no_value_that_are_only_read_are_noted(module):
    assert unset_variables(module, "reads_variables") == ("gain", "table")
    assert unset_variables(module, "prints") == ()
    assert "reads the variable gain, which" in outputs_of(module, "reads_variables").notes[0]


@pytest.mark.parametrize(
    ("declaration", "body", "message"),
    [
        (".extern .func vprintf(.param .b64 a, .param .b64 b);", "call vprintf, (8, 0);", "at 0x8"),
        (".extern .func free();", "call free;", "has other parameters"),
        (".shared .b64 b;", "mbarrier.init.shared.b64 [b], 0;", "counts 1 to 1,048,575 arrivals"),
    ],
)
def test_misuse_is_a_fault(declaration, body, message):
    launch = kernels.launch_of(body, np.zeros(32, np.uint32), preamble=declaration)
    with pytest.raises(DeviceError, match=message):
        CpuDevice().run(launch)


_INIT = "mbarrier.init.shared.b64 [b+8], 2;"
_USES = [
    "mbarrier.arrive.shared.b64 w0, [b+8];",
    "mbarrier.arrive_drop.shared.b64 w0, [b+8];",
    "mbarrier.test_wait.parity.shared.b64 p0, [b+8], 1;",
    "mbarrier.try_wait.shared.b64 p0, [b+8], w0;",
    "mbarrier.expect_tx.shared.b64 [b+8], 4;",
    "mbarrier.complete_tx.shared.b64 [b+8], 4;",
    "mbarrier.inval.shared.b64 [b+8];",
    "cp.async.mbarrier.arrive.shared.b64 [b+8];",
]


def run_with_an_mbarrier(body, blocks=1):
    return kernels.run_words(body, block=1, blocks=blocks, preamble=".shared .b64 b[2];")


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("", "mbarrier.init has not set one up"),
        (f"{_INIT} mbarrier.inval.shared.b64 [b+8];", "mbarrier.inval has ended it"),
        (f"{_INIT} st.shared.u8 [b+8], 1;", "has overwritten it"),
        (
            "mbarrier.init.shared.b64 [b], 2; ld.shared.b64 w1, [b]; st.shared.b64 [b+8], w1;",
            "mbarrier.init has not set one up",
        ),
    ],
    ids=["never set up", "invalidated", "overwritten", "a copy"],
)
def test_no_instruction_takes_other_bytes_for_an_mbarrier(before, reason):
    for use in _USES:
        run_with_an_mbarrier(f"{_INIT} {use}")
        with pytest.raises(DeviceError, match=f"byte 8 of shared .* no mbarrier: .*{reason}"):
            run_with_an_mbarrier(f"{before} {use}")


@pytest.mark.parametrize("batch_lanes", [32, 64])
def test_an_mbarrier_belongs_to_the_block_that_set_it_up(monkeypatch, batch_lanes):
    monkeypatch.setattr(device, "BATCH_LANES", batch_lanes)
    with pytest.raises(DeviceError, match=r"block \(1, 0, 0\).*has not set one up"):
        run_with_an_mbarrier(f"setp.eq.u32 p1, r0, 0; @p1 {_INIT} {_USES[0]}", blocks=2)


def test_an_invalidated_mbarrier_can_be_set_up_again():
    body = f"""{_INIT} {_USES[0]} mbarrier.inval.shared.b64 [b+8]; {_INIT}
        mbarrier.arrive.noComplete.shared.b64 w0, [b+8], 1; mbarrier.pending_count.b64 r8, w0;"""
    assert run_with_an_mbarrier(body).tolist() == [2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mbarrier.init.b64 [base], 1;", "must lie in shared memory, not in allocation 0"),
        ("mbarrier.arrive.shared.b64 w0, [b+8], 3;", "counts 3 arrivals .* has 2 to come"),
        ("mbarrier.arrive.noComplete.shared.b64 w0, [b+8], 2;", "and completes the phase"),
    ],
)
def test_what_the_isa_leaves_undefined_of_an_mbarrier_is_a_fault(body, message):
    with pytest.raises(DeviceError, match=message):
        run_with_an_mbarrier(f"{_INIT} {body}", blocks=2)


@pytest.mark.parametrize(
    "access", ["call free, (w0); ld.u32 r8, [w0];", "st.u32 [w0+32], r0;"], ids=["freed", "past it"]
)
def test_only_what_malloc_has_given_can_be_reached(access):
    heap = ".extern .func (.param .b64 a) malloc(.param .b64 n); .extern .func free(.param .b64 a);"
    body = f"call (w0), malloc, (32); st.u32 [w0+28], r0;\n{access}"
    with pytest.raises(DeviceError, match=f":{kernels.FIRST_LINE + 1}: .*not from malloc, or was"):
        kernels.run_words(body, block=1, preamble=heap)
