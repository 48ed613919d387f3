"""A device is spared the blocks that it holds, and no launch's result depends on an earlier one."""

import itertools
import os
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_d4r.errors import DeviceError, InputError
from pytest_d4r.judge.outputs import compare
from pytest_d4r.judge.parts import Produced
from pytest_d4r.model import FORMATS, Allocation, ImageShape, Launch, Module, Pointer, Surface
from pytest_d4r.sources.pack.reader import PackStore
from pytest_d4r.sources.pack.writer import PackWriter
from tests import doubles
from tests.devices.driver_launches import device_on
from tests.helpers import flip_bit, tool
from tests.samples import HEAD

BLOCK = 1 << 20
SIZE = 4 * BLOCK + 100
PACK = Path("capture.d4rpack")
_KERNEL = """.visible .entry count(.param .u64 arena, .param .u64 offset, .param .u64 surface)
{ .reg .b64 start, at, image; .reg .b32 r, zero; .reg .b16 h;
  ld.param.u64 start, [arena]; ld.param.u64 at, [offset]; add.u64 at, start, at;
  ld.global.u32 r, [at]; add.u32 r, r, 1; st.global.u32 [at], r;
  MORE ret; }
"""


def module(more=""):
    return Module(HEAD + _KERNEL.replace("MORE", more), "count.ptx")


def straying(launch, byte):
    """As if a compiler had added a store."""
    at = f"[start+{byte}]"
    flip = f"ld.global.u8 h, {at}; xor.b16 h, h, 1; st.global.u8 {at}, h;"
    return replace(launch, module=module(flip))


def packed(data):
    with PackWriter(PACK) as pack:
        pack.write("file", data)
    return PackStore(PACK).blob("file")


def chain(blocks, size=SIZE):
    """Each launch adds 1 to the first word of one block. Only the first 4 MB are not zeros."""
    arena = np.zeros(size, np.uint8)
    arena[:SIZE] = np.random.default_rng(1).integers(0, 200, SIZE, np.uint8)
    launches = []
    for block in blocks:
        before = packed(arena)
        arena[block * BLOCK] += 1
        launches.append(
            Launch(
                module(),
                "count",
                grid=(1, 1, 1),
                block=(1, 1, 1),
                args=struct.pack("<3Q", 0, block * BLOCK, 0),
                allocations=(Allocation(0, 0x10000, before, packed(arena)),),
                pointers=(Pointer(0, 0, 0),),
            )
        )
    return launches


@pytest.fixture(scope="module", params=["double", pytest.param("cuda", marks=pytest.mark.gpu)])
def metered(request, tmp_path_factory):
    target = request.getfixturevalue("host_driver") if request.param == "double" else doubles.NVIDIA
    library = tmp_path_factory.mktemp("meter") / "libmeter.so"
    source = Path(__file__).with_name("upload_meter.c")
    linked = target if request.param == "double" else f"-l:{target}"
    folders = [f"-L{each}" for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    command = [tool("cc"), "-shared", "-fPIC", f'-DTARGET="{target}"', source, "-o", library]
    subprocess.run([*command, "-Wl,--no-as-needed", *folders, linked, "-ldl"], check=True)
    return library


@pytest.fixture
def device(metered):
    with device_on(metered, kind="cuda") as opened:
        yield opened


def run(device, launch):
    """The places of the bytes that differ, and how many bytes were uploaded."""
    journal = Path("uploads.txt")
    journal.write_text("")
    outputs = device.run(launch)
    arena = launch.allocations[0]
    wrong = np.flatnonzero(outputs.allocations[0][: arena.size] != arena.expected.array).tolist()
    assert bool(compare(launch, Produced(outputs, None)).differences) == bool(wrong)
    return wrong, sum(map(int, journal.read_text().split()))


def test_only_the_blocks_that_the_device_lacks_are_uploaded(device):
    first, second, third, last = chain([0, 1, 3, 4])
    assert run(device, first) == ([], SIZE)
    assert run(device, second) == ([], 0)
    assert run(device, second) == ([], BLOCK)
    assert run(device, last) == ([], BLOCK)
    assert run(device, first) == ([], 3 * BLOCK + 100)
    # The arena stays while other allocations come and go.
    extra = Allocation(1, 0x9000000, packed(bytes(500_000)), packed(bytes(500_000)))
    assert run(device, replace(second, allocations=(*second.allocations, extra))) == ([], 500_000)
    assert run(device, third) == ([], 0)
    device.close()
    assert run(device, last) == ([], SIZE)


def test_a_stray_write_is_caught_in_any_order_and_reaches_no_other_launch(device):
    launches = chain([1, 2, 3])
    # In blocks that no launch changes, and in the word that the next launch reads.
    for byte in (0, SIZE - 1, 3 * BLOCK):
        cases = [(launches[0], []), (straying(launches[1], byte), [byte]), (launches[2], [])]
        for order in itertools.permutations(cases):
            assert [run(device, launch)[0] for launch, _ in order] == [each for _, each in order]
    run(device, straying(launches[1], 9))
    assert run(device, launches[2]) == ([], BLOCK)


def test_a_launch_whose_bytes_were_not_checked_leaves_nothing_known(device):
    first, second = chain([1, 2])
    unchecked = replace(first, allocations=(replace(first.allocations[0], expected=None),))
    for spoiler in (unchecked, replace(first, pad=8)):
        run(device, first)
        device.run(straying(spoiler, 9))
        assert run(device, second) == ([], SIZE)
    with pytest.raises(DeviceError, match="out of bounds"):
        device.run(straying(first, SIZE))
    assert run(device, second) == ([], SIZE)


def test_an_allocation_larger_than_the_staging_buffer(device):
    size = 65 * BLOCK + 4
    first, second = chain([64, 1], size)
    assert run(device, straying(first, size - 1)) == ([size - 1], size)
    assert run(device, second) == ([], 4)


def test_a_surface_does_not_show_what_an_earlier_launch_left_in_it(device):
    (launch,) = chain([1])
    shape = ImageShape(512, 1024, 1, FORMATS[3])
    zeros = packed(bytes(shape.size))
    launch = replace(launch, surfaces=(Surface((16,), shape, expected=zeros),))
    store = (
        "ld.param.u64 image, [surface]; mov.u32 zero, 0; mov.u32 r, 1023;"
        "sust.b.2d.b32.zero [image, {zero, r}], {r};"
    )
    stored = device.run(replace(launch, module=module(store)))
    assert np.flatnonzero(stored.surfaces[16].view("u4")).tolist() == [1023 * 512]
    assert device.run(launch).is_as_expected(launch.surfaces[0])
    assert (device.run(launch, surface_fill=7).surfaces[16] == 7).all()
    assert not device.run(launch).surfaces[16].any()


def test_damage_is_found_even_in_a_block_that_the_device_holds(device):
    first, second = chain([1, 2])
    run(device, first)
    with PackWriter(PACK) as pack:
        pack.write("second", second.allocations[0].before)
    flip_bit(PACK, 1000)  # in the block that both start with
    with pytest.raises(InputError, match="second is damaged"):
        PackStore(PACK).blob("second")
    # Damage that comes during a run is the input's fault too, and not the driver's.
    device.close()
    with pytest.raises(InputError, match="is damaged"):
        device.run(second)
