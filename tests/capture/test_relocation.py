"""Addresses that are stored in memory go to a device's, and come back."""

import numpy as np
import pytest

from pytest_d4r.model import FORMATS, Allocation, Blob, Handle, ImageShape, Launch, Module, Pointer
from pytest_d4r.model.relocation import Relocation

ADDRESSES = {0: 0x9000, 1: 0x5000}


def words(*values):
    return np.array(values, np.uint64).view(np.uint8)


def relocation_of(table):
    target = Allocation(1, 0x2000, Blob.of(bytes(64)))
    launch = Launch(Module("", ""), "k", (1, 1, 1), (1, 1, 1), allocations=(table, target))
    return Relocation(launch, ADDRESSES, {16: 77})


def test_stored_pointers_and_handles_go_there_and_back():
    before = words(0x2008, 3, 0x2008)
    table = Allocation(
        0, 0x1000, Blob.of(before), pointers=(Pointer(0, 1, 8),), handles=(Handle(8, 16),)
    )
    relocation = relocation_of(table)
    data = before.copy()
    relocation.apply(table, data)
    assert data.view(np.uint64).tolist() == [0x5008, 77, 0x2008]
    assert relocation.restore(table, data) == (Pointer(0, 1, 8),)
    assert data.tolist() == before.tolist()


def test_pointers_that_the_kernel_wrote_come_back():
    table = Allocation(0, 0x1000, Blob.of(bytes(40)), may_gain_pointers=True)
    data = words(0x5000, 0x5040, 0x5041, 0x4FFF, 0x9010)
    found = relocation_of(table).restore(table, data)
    assert data.view(np.uint64).tolist() == [0x2000, 0x2040, 0x5041, 0x4FFF, 0x1010]
    assert found == (Pointer(0, 1, 0), Pointer(8, 1, 64), Pointer(32, 0, 16))


def test_a_stored_pointer_that_was_overwritten_is_not_put_back():
    table = Allocation(0, 0x1000, Blob.of(words(0x2008)), pointers=(Pointer(0, 1, 8),))
    data = words(0)
    assert relocation_of(table).restore(table, data) == ()
    assert not data.any()


def test_data_that_only_looks_like_an_address_stays():
    before = Blob.of(words(0x5001, 0))
    table = Allocation(0, 0x1000, before, Blob.of(words(0, 0x5002)), may_gain_pointers=True)
    data = words(0x5001, 0x5002)
    assert relocation_of(table).restore(table, data) == ()
    assert data.view(np.uint64).tolist() == [0x5001, 0x5002]


@pytest.mark.parametrize(
    ("extent", "flags", "text", "last"),
    [
        ((4, 0, 0), {}, "4x1 f32 1d", "x=3"),
        ((4, 3, 0), {}, "4x3x1 f32", "x=3 y=2"),
        ((4, 3, 2), {}, "4x3x2x1 f32 3d", "x=3 y=2 z=1"),
        ((4, 0, 2), {"is_layered": True}, "4x2x1 f32 a1d", "x=3 layer=1"),
        ((4, 3, 2), {"is_layered": True}, "4x3x2x1 f32 a2d", "x=3 y=2 layer=1"),
        ((4, 4, 6), {"is_cube": True}, "4x4x6x1 f32 cube", "x=3 y=3 face=5"),
        (
            (4, 4, 12),
            {"is_cube": True, "is_layered": True},
            "4x4x12x1 f32 acube",
            "x=3 y=3 face=5 layer=1",
        ),
    ],
)
def test_an_image_of_any_dimension_is_rows(extent, flags, text, last):
    shape = ImageShape.of_array(extent, 1, FORMATS[32], **flags)
    assert shape.extent == extent
    assert str(shape) == text
    assert shape.place(3, shape.height - 1) == last
