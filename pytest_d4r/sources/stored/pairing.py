"""Finds, for each stored launch and each of its outputs, the other side's."""

from collections import Counter, defaultdict
from dataclasses import replace

from pytest_d4r.errors import InputError, UnprovenError
from pytest_d4r.model import Allocation, Array, Blob, Launch, Outputs, Surface
from pytest_d4r.sources.stored.reading import Held, Stored
from pytest_d4r.support.text import counted


def with_frames_of(launches: list[Stored], others: list[Stored]) -> list[Stored]:
    """A side with only some of a kernel's launches, under the other's numbers, takes its frames.

    Counted by itself, the second frame alone would be held against the other side's first.
    """
    frames: dict[str, dict[int, int]] = defaultdict(dict)  # by kernel, and then by number
    for other in others:
        frames[other.short_kernel][other.sequence] = other.frame
    renumbered = {
        each.short_kernel for each in launches if each.sequence not in frames[each.short_kernel]
    }
    counts = Counter(each.short_kernel for each in launches)
    partial = {kernel for kernel, count in counts.items() if count < len(frames[kernel])}
    partial -= renumbered
    return [
        replace(each, frame=frames[each.short_kernel][each.sequence])
        if each.short_kernel in partial
        else each
        for each in launches
    ]


def paired(first: Launch, second: Held) -> tuple[Launch, Outputs]:
    """The launch to compare, and `second`'s data as its outputs.

    Textures that both sides hold are compared too, as surfaces: equal inputs show that the two
    runs are in step.
    """
    theirs = second.launch
    allocations = {}
    unmatched = {each.index for each in theirs.allocations}
    for allocation in first.allocations:
        twin = _twin(first, allocation, theirs)
        what = f"allocation {allocation.index}"
        allocations[allocation.index] = _sized(
            twin.expected if twin else None, allocation.size, what
        )
        unmatched.discard(twin.index if twin else -1)

    images = {offset: each for each in _images(theirs) for offset in each.offsets}
    compared = [*first.surfaces]
    if theirs.textures or theirs.surfaces or theirs.pointers:  # a runner's files hold no textures
        compared += _textures(first)
    surfaces = {}
    for surface in compared:
        image = next((images[each] for each in surface.offsets if each in images), None)
        what = f"the image at offset {surface.offset}"
        if image and image.shape != surface.shape:
            raise InputError(f"{what} is {surface.shape} in A, and {image.shape} in B")
        blob = image.expected if image else second.bare_surfaces.get(surface.offset)
        surfaces[surface.offset] = _sized(blob, surface.shape.size, what)

    known = {offset for surface in compared for offset in surface.offsets}
    extra = [f"allocation {index}" for index in sorted(unmatched)]
    written = [*second.bare_surfaces, *(each.offset for each in theirs.surfaces)]
    extra += [f"the image at offset {offset}" for offset in written if offset not in known]
    if extra:
        raise UnprovenError(f"only B holds {', '.join(extra)}")
    return replace(first, surfaces=tuple(compared)), Outputs(allocations, surfaces)


def _twin(first: Launch, allocation: Allocation, second: Launch) -> Allocation | None:
    """By an argument that points into it, as dumps are named, or else by its number."""
    offsets = {each.offset for each in first.pointers if each.allocation == allocation.index}
    index: int | None = allocation.index
    if offsets and second.pointers:
        index = next((p.allocation for p in second.pointers if p.offset in offsets), None)
    return next((each for each in second.allocations if each.index == index), None)


def _textures(launch: Launch) -> list[Surface]:
    """One in an allocation is compared with that."""
    return [
        Surface(each.offsets, each.shape, expected=each.data, before=each.data, name="a texture")
        for each in launch.textures
        if not each.window
    ]


def _images(launch: Launch) -> list[Surface]:
    return [*launch.surfaces, *_textures(launch)]


def _sized(blob: Blob | None, size: int, what: str) -> Array:
    if blob is None:
        raise UnprovenError(f"only A holds {what}")
    if blob.size != size:
        raise InputError(f"{what} has {counted(size, 'byte')} in A, and {blob.size:,} in B")
    return blob.array
