"""Whether a capture shows that its launch changed anything. If not, a match proves nothing."""

from functools import lru_cache

from pytest_d4r.judge.parts import Part, SurfacePart, expected_raw
from pytest_d4r.model import Array
from pytest_d4r.model.blobs import BLOCK_BYTES, block_count, block_digest
from pytest_d4r.support.equality import same_bytes


def same_bits(first: Array, second: Array) -> bool:
    return same_bytes(first.reshape(-1).view("u1"), second.reshape(-1).view("u1"))


def is_as_before(part: Part, bits: Array) -> bool:
    if part.source.before:
        return same_bits(bits, part.bits(part.source.before.array))
    return not (bits[0].any() or bits.any())  # the first row mostly settles it


def shows_a_change(parts: list[Part]) -> bool:
    if any(map(_digests_show_a_change, parts)):
        return True
    # The smallest first: one change is enough, and an arena takes long to scan.
    by_size = sorted(parts, key=_size)
    return not all(is_as_before(part, part.bits(expected_raw(part.source))) for part in by_size)


def _size(part: Part) -> int:
    return part.source.shape.size if isinstance(part, SurfacePart) else part.source.size


def _digests_show_a_change(part: Part) -> bool:
    """This spares unpacking. Only blocks that lie wholly in the part can tell."""
    source = part.source
    after = source.expected and source.expected.digests
    if not after:
        return False
    before = source.before.digests if source.before else _digests_of_zeros(_size(part))
    if not before:
        return False
    if isinstance(part, SurfacePart):
        return not part.source.ignored_channels and before != after
    first = block_count(part.span.start)
    stop = len(after) if part.span.stop == _size(part) else part.span.stop // BLOCK_BYTES
    return before[first:stop] != after[first:stop]


@lru_cache(maxsize=16)
def _digests_of_zeros(size: int) -> tuple[bytes, ...]:
    whole, rest = divmod(size, BLOCK_BYTES)
    digests = (block_digest(bytes(BLOCK_BYTES)),) * whole
    return (*digests, block_digest(bytes(rest))) if rest else digests
