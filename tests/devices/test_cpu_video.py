"""Scalar video instructions whose result does not fit into a word, where Hopper leaves the ISA."""

import itertools

import numpy as np
import pytest

from pytest_d4r.devices.cpu.device import CpuDevice
from tests.devices.kernels import launch_of

TYPES = ("u32", "s32")
EDGES = [0, 1, 30, 33, 0xB00, 0x4332DA7E, 0x7FFFFFFF, 0x80000000, 0xD9C2825E, 0xFFFFFFFF]


def results_of(statements, operands, device):
    """A row for each statement, with a column for each (a, b, c)."""
    data = np.zeros((len(operands), 3 + len(statements)), np.uint32)
    data[:, :3] = operands
    lines = [".reg .b32 a, b, c;"]
    lines += [f"ld.global.u32 {name}, [at+{4 * n}];" for n, name in enumerate("abc")]
    lines += [f"{each}; st.global.u32 [at+{4 * n}], r8;" for n, each in enumerate(statements, 3)]
    launch = launch_of("\n".join(lines), data, block=1, blocks=len(data), stride=data.strides[0])
    return device.run(launch).allocations[0].view(np.uint32).reshape(data.shape)[:, 3:].T


# The first is from an H100, and the others from the machine code of ptxas 12.9 and 13.5.
@pytest.mark.parametrize(
    ("statement", "operands", "result"),
    [
        ("vshl.u32.u32.u32.clamp.max r8, a.b1, b, c", (0xB00, 30, 0x4332DA7E), 0xC0000000),
        ("vshl.s32.u32.u32.wrap.min r8, a, b, c", (0x7FFF, 30, 0), 0),
        ("vshl.u32.u32.u32.sat.clamp r8, a, b", (17, 30, 0), 0x40000000),
        ("vshl.u32.u32.u32.sat.clamp r8, a, b", (5, 30, 0), 0xFFFFFFFF),
        ("vshr.u32.u32.u32.sat.wrap.max r8, a, b, c", (0x80000000, 0, 0xFFFFFFFF), 0x80000000),
        ("vsub.u32.u32.u32.max r8, a, b, c", (0, 1, 5), 0xFFFFFFFF),
        ("vmin.u32.s32.s32.min r8, a, b, c", (0xFFFFFFFF, 0, 5), 5),
        ("vadd.s32.s32.s32.max r8, a, b, c", (0x7FFFFFFF, 1, 5), 5),
        ("vadd.u32.u32.u32.sat r8, a, b", (0xFFFFFFFF, 3, 0), 2),
        ("vabsdiff.u32.u32.s32.sat r8, a, b", (0xFFFFFFFF, 0xFFFFFFFD, 0), 2),
        ("vabsdiff.u32.u32.s32.sat.min r8, a, b, c", (0xFFFFFFFF, 0xFFFFFFFD, 5), 5),
        ("vset.s32.u32.lt.max r8, a, b, c", (0, 1, 0xFFFFFFFF), 1),
    ],
)
def test_a_wide_result_is_limited_as_on_hopper(statement, operands, result, cpu_or_gpu):
    assert results_of([statement], [operands], cpu_or_gpu).item() == result


def opcodes_of(name):
    if name == "vset":
        parts = [TYPES, TYPES, ["lt", "ne"]]
    elif name in ("vshl", "vshr"):
        parts = [TYPES, TYPES, ["u32"], ["", "sat"], ["clamp", "wrap"]]
    else:
        parts = [TYPES, TYPES, TYPES, ["", "sat"]]
    return [".".join(filter(None, each)) for each in itertools.product([name], *parts)]


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_or_gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "name", ["vadd", "vsub", "vabsdiff", "vmin", "vmax", "vshl", "vshr", "vset"]
)
def test_every_form_with_a_whole_result_agrees_with_a_gpu(name, cpu_or_gpu):
    statements = []
    for opcode, sources in itertools.product(opcodes_of(name), ["a, b", "a.b1, b", "a.h1, b.b0"]):
        statements.append(f"{opcode} r8, {sources}")
        statements += [f"{opcode}.{second} r8, {sources}, c" for second in ("add", "min", "max")]
    operands = list(itertools.product(EDGES, repeat=3))
    ours = results_of(statements, operands, CpuDevice())
    theirs = results_of(statements, operands, cpu_or_gpu)
    assert [statements[row] for row in np.flatnonzero((ours != theirs).any(axis=1))] == []
