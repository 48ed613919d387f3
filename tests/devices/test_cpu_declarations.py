"""What a name means where it stands, and the launches that a kernel's head or a GPU rules out."""

import re
from dataclasses import replace

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Module
from tests.devices.kernels import launch_of, run_words


@pytest.mark.parametrize(
    ("outer", "inner"), [("a1", "a1"), ("a<2>", "a1"), ("a1", "a<2>"), ("a<2>", "a<2>")]
)
def test_a_declaration_hides_a_name_only_from_its_place_to_the_end_of_its_block(outer, inner):
    body = f""".reg .b32 {outer}; mov.u32 a1, 700;
        {{ mov.u32 r8, a1; bra on; .reg .b32 {inner}; on: mov.u32 a1, 20; add.u32 r8, r8, a1; }}
        add.u32 r8, r8, a1;"""
    assert run_words(body, block=1).tolist() == [700 + 20 + 700]


@pytest.mark.parametrize(("index", "value"), [(0, 5), (2, 7)])
def test_an_element_of_an_array_moves_as_its_address(index, value):
    body = f"mov.u64 w0, t[{index}]; ld.global.u32 r8, [w0];"
    assert run_words(body, block=1, preamble=".global .u32 t[3] = {5, 6, 7};").tolist() == [value]


def run_with(head, **shape):
    launch = launch_of("", np.zeros(1, np.uint32))
    text = launch.module.ptx.replace("data) {", f"data) {head} {{")
    return CpuDevice().run(replace(launch, module=Module(text, "k.ptx"), **shape))


@pytest.mark.parametrize(
    ("head", "field", "allowed", "refused", "words"),
    [
        (".maxntid 8, 4", "block", (32, 1, 1), (33, 1, 1), "allows 32 threads"),
        (".reqntid 8, 4", "block", (8, 4, 1), (32, 1, 1), ".reqntid asks for (8, 4, 1)"),
        (".reqnctapercluster 2, 2", "grid", (4, 2, 3), (4, 1, 2), "a multiple of (2, 2, 1)"),
        ("", "block", (1, 1, 64), (1, 1, 65), "the z of a block is at most 64"),
        ("", "grid", (1, 65_535, 1), (1, 65_536, 1), "a grid is at most"),
        ("", "shared_bytes", 232_448, 232_449, "a block has at most 232,448"),
    ],
)
def test_a_launch_that_a_gpu_refuses_is_refused(head, field, allowed, refused, words):
    run_with(head, **{field: allowed})
    with pytest.raises(DeviceError, match=f"no GPU launches k with .*{re.escape(words)}"):
        run_with(head, **{field: refused})


def test_a_grid_of_clusters_is_not_taken_for_one_of_blocks():
    with pytest.raises(DeviceError, match=r"does not run k: it has \.blocksareclusters"):
        run_with(".reqntid 32 .reqnctapercluster 2 .blocksareclusters", grid=(2, 1, 1))


def test_a_register_with_a_leading_zero_is_not_taken_for_another():
    """ptxas reads it as r1."""
    with pytest.raises(DeviceError, match="r01 is not a declared register"):
        run_words("mov.b32 r01, 7; mov.b32 r8, r1;")
