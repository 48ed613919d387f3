"""What a pack's digests or a device have already settled is not read, and changes no answer."""

from dataclasses import replace

import numpy as np
import pytest

from pytest_d4r.judge.movement import movements
from pytest_d4r.judge.outputs import compare
from pytest_d4r.judge.parts import Produced, parts, shows_a_change
from pytest_d4r.model import FORMATS, Allocation, Blob, ImageShape, Outputs, Region, Surface
from pytest_d4r.model.blobs import BLOCK_BYTES, LazyArrays, block_digest
from tests.judge.oracle import UNWRITTEN
from tests.judge.scenes import Image, Scene, Span, launch_of

SIZE = 2 * BLOCK_BYTES + 8


class Packed(Blob):
    """A test double of a blob in a pack: it knows its blocks' digests, and notes being read."""

    def __init__(self, size=SIZE, changed=None):
        self.size = size
        self.was_read = False
        self._data = np.zeros(size, np.uint8)
        if changed is not None:
            self._data[changed] = 1

    @property
    def array(self):
        self.was_read = True
        return self._data

    @property
    def digests(self):
        starts = range(0, self.size, BLOCK_BYTES)
        return tuple(block_digest(self._data[at : at + BLOCK_BYTES]) for at in starts)


@pytest.mark.parametrize(
    ("ignored", "changed", "shows", "is_read"),
    [
        ((0, 0), None, False, True),
        ((0, 0), 0, True, False),
        ((0, 0), SIZE - 1, True, False),
        ((0, 1), 0, False, True),
        ((0, 1), 1, True, True),
        ((0, 1), BLOCK_BYTES, True, False),
        ((SIZE - 1, SIZE), SIZE - 1, False, True),
        ((SIZE - 1, SIZE), BLOCK_BYTES, True, False),
        ((BLOCK_BYTES, BLOCK_BYTES + 1), 0, True, False),
    ],
)
def test_digests_show_a_change_only_in_blocks_that_are_compared_whole(
    ignored, changed, shows, is_read
):
    expected = Packed(changed=changed)
    allocation = Allocation(0, 0, Packed(), expected, (Region(*ignored, ignored=True),))
    assert shows_a_change(parts(launch_of(allocations=(allocation,)))) == shows
    assert expected.was_read == is_read


@pytest.mark.parametrize("size", [BLOCK_BYTES, SIZE])
@pytest.mark.parametrize(
    ("before", "changed", "ignored", "shows", "is_read"),
    [
        (None, None, [], False, True),
        (None, 1, [], True, False),
        (None, 1, [1], False, True),
        (Packed, 1, [], True, False),
        (lambda size: Packed(size, changed=1), 1, [], False, True),
        (lambda size: Blob.of(bytes(size)), None, [], False, True),
    ],
)
def test_a_surface_s_digests_are_held_against_those_of_zeros_or_of_what_it_held(
    size, before, changed, ignored, shows, is_read
):
    surface = Surface(
        offsets=(0,),
        shape=ImageShape(size // 2, 1, 2, FORMATS[1]),
        expected=Packed(size, changed),
        before=before and before(size),
        ignored_channels=frozenset(ignored),
    )
    assert shows_a_change(parts(launch_of(surfaces=(surface,)))) == shows
    assert surface.expected.was_read == is_read


def found_right(scene, side, allocations=(), surfaces=()):
    """`side`, from a device that has found some outputs right, and gives their expected blobs."""
    produced = scene.produced(side)
    arrays = dict(produced.outputs.allocations)
    arrays |= {index: scene.launch.allocations[index].expected for index in allocations}
    images = dict(produced.outputs.surfaces)
    images |= {8 * number: scene.launch.surfaces[number].expected for number in surfaces}
    return Produced(Outputs(LazyArrays(arrays), LazyArrays(images)), produced.refilled)


def test_an_output_that_the_device_found_right_hides_no_other():
    image = Image(1, [1, 2], width=1, channels=2, ignored_channels=frozenset([1]))
    ignored = Span(None, [1], is_ignored=True)
    scene = Scene([image, ignored, Span("u8", [1]), ignored, Span("u8", [1], allocation=1)])
    wrong = [*scene.right[:-1], [2]]
    candidate = found_right(scene, wrong, allocations=[0], surfaces=[0])
    comparison = compare(scene.launch, candidate)
    assert [each.part.key for each in comparison.differences] == ["alloc-1"]
    assert comparison.ignored == scene.compare(wrong).ignored
    baseline = found_right(scene, scene.right, allocations=[0, 1], surfaces=[0])
    assert movements(scene.launch, baseline, candidate) == scene.movements(scene.right, wrong)


def test_two_sides_with_the_right_bytes_still_have_their_write_masks_compared():
    scene = Scene([Image(1, [1, 0], width=2)])
    baseline = found_right(scene, [[1, 0]], surfaces=[0])
    candidate = found_right(scene, [[1, UNWRITTEN]], surfaces=[0])
    (movement,) = movements(scene.launch, baseline, candidate)
    assert movement.dropped == 1


def test_what_both_sides_found_right_is_never_unpacked():
    expected = Packed(changed=BLOCK_BYTES)
    allocation = Allocation(0, 0, Packed(), expected, (Region(0, 1, ignored=True),))
    launch = launch_of(allocations=(allocation,))
    produced = replace(Scene([]).produced([]), outputs=Outputs(LazyArrays({0: expected}), {}))
    assert not compare(launch, produced).is_empty
    assert not movements(launch, produced, produced)
    assert not expected.was_read
