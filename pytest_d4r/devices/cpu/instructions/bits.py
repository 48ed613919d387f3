"""Logic, shifts and bit fields. NumPy defines shifts by the width or more, as PTX does."""

import numpy as np

from pytest_d4r.devices.cpu.rules import (
    INTEGERS,
    REDUCTIONS,
    WORDS,
    Decoder,
    Opcode,
    Operation,
    Rule,
    repeated,
    select,
)
from pytest_d4r.model import Array

_LONG = ("s32", "u32", "s64", "u64")
_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# For each value of the selector's two low bits, the plain selector that does the same.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _amount(count: Array, like: Array) -> Array:
    """A shift count in the type of `like`. It is limited first, so that the cast cannot wrap it."""
    limited: Array = np.minimum(count, 8 * like.itemsize)
    return limited.astype(like.dtype)


def _ones(count: Array, like: Array) -> Array:
    """A mask of the lowest `count` bits."""
    mask: Array = ~(~np.zeros(1, like.dtype) << _amount(count, like))
    return mask


def _logic(op: Opcode) -> Rule:
    name = op.choose((*WORDS, "pred"))
    if op.name == "not":
        return Rule(name, name, np.invert)
    if op.name == "cnot":
        return Rule(name, name, lambda a: (a == 0).astype(a.dtype))
    return Rule(name, f"{name} {name}", REDUCTIONS[op.name])


def _truth_table(a: Array, b: Array, c: Array, table: Array) -> Array:
    """Bit n of the table is the result where the bits of a, b and c spell n."""
    result = np.zeros(1, np.uint32)
    for row in range(8):
        if (table[0] >> row) & 1:
            from_a = a if row & 4 else ~a
            from_b = b if row & 2 else ~b
            from_c = c if row & 1 else ~c
            result = result | (from_a & from_b & from_c)
    return result


def _shift(op: Opcode) -> Rule:
    name = op.choose(WORDS if op.name == "shl" else WORDS + INTEGERS)
    move: Operation = np.left_shift if op.name == "shl" else np.right_shift
    return Rule(name, f"{name} u32", lambda a, count: move(a, _amount(count, a)))


def _limiter(op: Opcode) -> Operation:
    """What becomes of a count that is past 32 bits."""
    if op.choose(("wrap", "clamp")) == "wrap":
        return lambda count: count & 31
    return lambda count: np.minimum(count, 32)


def _funnel(op: Opcode) -> Rule:
    leftward = op.choose(("l", "r")) == "l"
    limit = _limiter(op)

    def shift(low: Array, high: Array, count: Array) -> Array:
        right = 32 - limit(count) if leftward else limit(count)
        joined: Array = (low >> right) | (high << (32 - right))
        return joined

    return Rule(op.choose(("b32",)), "b32 b32 u32", shift)


def _population(a: Array) -> Array:
    counts: Array = np.bitwise_count(a)
    return counts.astype(np.uint32)


def _bit_length(a: Array) -> Array:
    # Copies the highest set bit into all below it, which leaves only the counting.
    for step in (1, 2, 4, 8, 16, 32):
        a = a | (a >> step)
    return _population(a)


def _reverse(a: Array) -> Array:
    return _REVERSED.take(a.byteswap().view(np.uint8)).view(a.dtype)


def _leading_zeros(a: Array) -> Array:
    return 8 * a.itemsize - _bit_length(a)


def _count(op: Opcode) -> Rule:
    name = op.choose(("b32", "b64"))
    if op.name == "brev":
        return Rule(name, name, _reverse)
    return Rule("u32", name, _population if op.name == "popc" else _leading_zeros)


def _find(op: Opcode) -> Rule:
    as_shift = op.take("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(select(a < 0, ~a, a).view(f"u{a.itemsize}"))
        position = length - 1  # wraps to all ones where no bit is found, as PTX wants
        if as_shift:
            return select(length == 0, position, 8 * a.itemsize - length)
        return position

    return Rule("u32", op.choose(_LONG), find)


def _byte_of(count: Array, like: Array) -> Array:
    """The ISA allows positions up to 255. NVIDIA reads only that byte in the 32-bit forms."""
    return count & 255 if like.itemsize == 4 else count


def _extract(a: Array, start: Array, length: Array) -> Array:
    start = _byte_of(start, a)
    length = _byte_of(length, a)
    shifted = a >> _amount(start, a)
    mask = _ones(length, a)
    if a.dtype.kind == "u":
        return shifted & mask
    sign = ((shifted >> _amount(length - 1, a)) & 1) * (length != 0)
    extended: Array = (shifted & mask) | (-sign & ~mask)  # -1 is all ones
    return extended


def _insert(part: Array, into: Array, start: Array, length: Array) -> Array:
    shift = _amount(_byte_of(start, into), into)
    mask = _ones(_byte_of(length, into), into) << shift
    merged: Array = (into & ~mask) | ((part << shift) & mask)
    return merged


def _field(op: Opcode) -> Rule:
    if op.name == "bfe":
        name = op.choose(_LONG)
        return Rule(name, f"{name} u32 u32", _extract)
    name = op.choose(("b32", "b64"))
    return Rule(name, f"{name} {name} u32 u32", _insert)


def _extend(op: Opcode) -> Rule:
    limit = _limiter(op)
    name = op.choose(("s32", "u32"))
    return Rule(name, f"{name} u32", lambda a, n: _extract(a, np.zeros(1, np.uint32), limit(n)))


def _mask(op: Opcode) -> Rule:
    limit = _limiter(op)
    return Rule(op.choose(("b32",)), "u32 u32", lambda start, n: _ones(limit(n), n) << limit(start))


def _nth_set_bit(mask: Array, base: Array, offset: Array) -> Array:
    """Searches from bit `base`, up or down by the sign of `offset`. All ones if there is none."""
    left = np.maximum(np.abs(offset.astype(np.int64)), 1)
    step = np.sign(offset)
    found = np.full(max(len(mask), len(base), len(offset)), -1, np.int64)
    for distance in range(32):
        at = base.astype(np.int64) + step * distance
        is_set = (at >= 0) & (at < 32) & (((mask >> (at & 31)) & 1) == 1)
        left = left - is_set
        found = np.where(is_set & (left == 0), at, found)
    return found.astype(np.uint32)


def _either(condition: Array, chosen: Array, other: Array) -> Array:
    if len(condition) > 1:
        return select(condition, chosen, other)
    return chosen if condition[0] else other  # nearly every selector is a constant


def _permute(a: Array, b: Array, selector: Array) -> Array:
    """A nibble for each byte of the result: bits 0 and 1 choose a byte, and bit 2 its word.

    Bit 3 asks for that byte's sign in all eight bits.
    """
    result: Array = np.zeros(1, np.uint32)
    for index in range(4):
        choice = selector >> (4 * index)
        source = _either((choice & 4) != 0, b, a)
        byte = (source >> (8 * (choice & 3))) & 0xFF
        if (replicates := (choice & 8) != 0).any():
            byte = select(replicates, (byte >> 7) * 0xFF, byte)
        result = result | (byte << (8 * index))
    return result


def _permutation(op: Opcode) -> Rule:
    name = op.choose(("b32",))
    if mode := op.choose(_PERMUTATIONS, ""):
        selectors = np.array(_PERMUTATIONS[mode], np.uint32)
        return Rule(name, "b32 b32 b32", lambda a, b, c: _permute(a, b, selectors.take(c & 3)))
    return Rule(name, "b32 b32 b32", _permute)


def _logic_of_three(op: Opcode) -> Rule:
    """With `.and` or `.or`, it also joins `d != 0` to a predicate."""
    name = op.choose(("b32",))
    if not (how := op.choose(("and", "or"), "")):
        return Rule(name, repeated(name, 4), _truth_table)

    def with_predicate(*operands: Array) -> tuple[Array, Array]:
        word = _truth_table(*operands[:-1])
        return word, REDUCTIONS[how](word != 0, operands[-1])

    return Rule(f"{name}|pred", f"{repeated(name, 4)} pred", with_predicate)


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("and", "or", "xor", "not", "cnot"), _logic),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("popc", "clz", "brev"), _count),
    **dict.fromkeys(("bfe", "bfi"), _field),
    "lop3": _logic_of_three,
    "fns": lambda op: Rule(op.choose(("b32",)), "b32 u32 s32", _nth_set_bit),
    "shf": _funnel,
    "bfind": _find,
    "szext": _extend,
    "bmsk": _mask,
    "prmt": _permutation,
}
