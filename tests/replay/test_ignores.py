"""Ignoring a pointer leaves out its own data and no other's, and says so."""

import numpy as np
import pytest

from pytest_d4r.judge.outputs import compare
from pytest_d4r.judge.parts import Produced
from pytest_d4r.model import Allocation, Blob, Launch, Module, Outputs, Pointer
from pytest_d4r.sources.capture.facts import annotate, facts_for, parse_facts

# One arena of 100 bytes, and where the pointer at each offset of the arguments leads.
DELTAS = {0: 10, 8: 40, 16: 70, 24: 70}


def annotated(facts):
    arena = Allocation(0, 0x1000, Blob.of(bytes(100)), Blob.of(bytes([1] * 100)))
    pointers = tuple(Pointer(offset, 0, delta) for offset, delta in DELTAS.items())
    launch = Launch(
        Module("", ""), "k", (1, 1, 1), (1, 1, 1), allocations=(arena,), pointers=pointers
    )
    return annotate(launch, facts_for("k", 1, [parse_facts(f"[kernels.k]\n{facts}", "")]))


def with_one_wrong_byte(launch, byte):
    arena = np.ones(100, np.uint8)
    arena[byte] = 2
    outputs = Outputs({0: arena}, {})
    return compare(launch, Produced(outputs, lambda: outputs))


@pytest.mark.parametrize(
    ("facts", "hidden"),
    [
        ('ignore = ["0"]', range(10, 40)),
        ('ignore = ["0", "8"]', range(10, 70)),
        ('ignore = ["16"]', []),
        ('ignore = ["16", "24"]', range(70, 100)),
        ('ignore = ["0", "8", "16", "24"]', range(100)),
        ("regions = [{ pointer = 8, ignore = true }]", range(40, 70)),
        ('ignore = ["8"]\nregions = [{ pointer = 0, bytes = 45, type = "u8" }]', range(55, 70)),
    ],
)
def test_the_bytes_that_go_uncompared(facts, hidden):
    launch = annotated(facts)
    unseen = [byte for byte in range(100) if not with_one_wrong_byte(launch, byte).differences]
    assert unseen == list(hidden)


def test_a_note_says_what_was_ignored_and_whether_it_differed():
    launch = annotated('ignore = ["0", "16"]')
    assert launch.notes == ("pointer 16 is not ignored, as pointer 24 has the same address",)
    assert with_one_wrong_byte(launch, 50).ignored == ("ignored: bytes 10..39 of allocation 0",)
    (note,) = with_one_wrong_byte(launch, 20).ignored
    assert note.startswith("ignored, and differs from the capture")
