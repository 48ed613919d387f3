"""Moves, bit operations and integer arithmetic, scalar and vector.

Operands arrive with the signedness and width of the instruction's type, and NumPy wraps as the
hardware does. A result may be wider than its destination, which keeps the low bits.
"""

import operator
import re
from collections.abc import Callable, Iterator

import numpy as np

from pytest_d4r.devices.emulator.decoder import Instruction
from pytest_d4r.devices.emulator.faults import Unjudged
from pytest_d4r.devices.emulator.instructions.rules import Family, Function
from pytest_d4r.devices.emulator.waves import dtype_of, join
from pytest_d4r.model import Array

FAMILY = Family()
_INTEGER = r"[biu](16|32|64)"
_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "and_not0": lambda a, b: ~a & b,
    "or_not0": lambda a, b: ~a | b,
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
}
_TESTS = {"lg": operator.ne} | {
    name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")
}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _wide(a: Array) -> Array:
    return a.astype(np.int64)


def _width(a: Array) -> int:
    return 8 * a.itemsize


def _unsigned(a: Array) -> Array:
    return a.view(f"u{a.itemsize}")


def _amount(a: Array, count: Array) -> Array:
    """A shift of `a` reads only the low bits of its count."""
    return (count & (_width(a) - 1)).astype(a.dtype, copy=False)


def _left(a: Array, count: Array) -> Array:
    return a << _amount(a, count)


def _right(a: Array, count: Array) -> Array:
    return a >> _amount(a, count)


def _bit(like: Array, number: Array) -> Array:
    return _left(np.ones(1, like.dtype), number)


def _low_24(a: Array) -> Array:
    return (a << 8) >> 8


def _select(condition: Array, a: Array, b: Array) -> Array:
    """`a` where the condition is 1. This is several times faster than np.where."""
    chosen: Array = b ^ ((a ^ b) * condition)
    return chosen


def _field(a: Array, start: Array, size: Array) -> Array:
    """Sign-extended if `a` is signed. A field that runs past the top takes what a shift brings."""
    spare = (_width(a) - np.minimum(size, _width(a))).astype(a.dtype)
    field: Array = (_right(a, start) << spare >> spare) * (size != 0)
    return field


def _leading_zeros(a: Array) -> Array:
    """-1 if there is no one."""
    smeared = _unsigned(a)
    for shift in (1, 2, 4, 8, 16, 32)[: _width(a).bit_length() - 1]:
        smeared = smeared | smeared >> shift
    return np.where(a == 0, -1, _wide(np.bitwise_count(~smeared)))


def _trailing_zeros(a: Array) -> Array:
    return np.where(a == 0, -1, _wide(np.bitwise_count(~a & (a - 1))))


def _reverse(a: Array) -> Array:
    return _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype)


def _permute(a: Array, b: Array, selectors: Array) -> Array:
    pool = join(b, a)
    result: Array = np.zeros(1, np.uint64)
    for at in range(0, 32, 8):
        selector = (selectors >> at & 0xFF).astype(np.uint64)
        byte = pool >> 8 * (selector & 7) & 0xFF
        if selector.max() >= 8:
            sign = (pool >> (16 * (selector & 3) + 15) & 1) * 0xFF
            constant = (selector > 12) * np.uint64(0xFF)
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, constant))
        result = result | byte << at
    return result


def parts(a: Array, bits: int, *, signed: bool = False) -> Iterator[Array]:
    """The fields of a word, from the lowest."""
    word = a.view(np.int32 if signed else np.uint32)
    return (_wide(word << (32 - bits - at) >> (32 - bits)) for at in range(0, 32, bits))


def _average_bytes(a: Array, b: Array, rounds_up: Array) -> Array:
    triples = zip(parts(a, 8), parts(b, 8), parts(rounds_up, 8), strict=True)
    averages: Array = np.asarray(
        sum((x + y + (up & 1)) >> 1 << 8 * at for at, (x, y, up) in enumerate(triples))
    )
    return averages


def _saturate_bytes(a: Array) -> Array:
    low, high = (half.clip(0, 255) for half in parts(a, 16, signed=True))
    packed: Array = low | high << 8
    return packed


def _with_scc(function: Function) -> Function:
    """SCC says whether the result is not zero."""

    def run(*sources: Array) -> tuple[Array, Array]:
        result = function(*sources)
        return result, result != 0

    return run


FAMILY.computes_each(
    {
        r"._movk?_.*|v_cvt_[iu]32_[iu]16": lambda a: a,
        r"s_cmovk?_.*|s_cselect_.*": lambda a, b, scc: np.where(scc, a, b),
        r"v_cndmask_.*": lambda a, b, mask: _select(mask, b, a),
        r"v_not_.*": operator.invert,
        r"s_not_.*": _with_scc(operator.invert),
        r"s_brev_.*|v_bfrev_b32": _reverse,
        r"._ctz_.*": _trailing_zeros,
        r"._clz_.*": _leading_zeros,
        r"._cls_.*": lambda a: _leading_zeros(a ^ (a >> (_width(a) - 1))),
        r"s_bcnt0_.*": _with_scc(lambda a: np.bitwise_count(~a)),
        r"s_bcnt1_.*": _with_scc(np.bitwise_count),
        r"v_bcnt_.*": lambda a, b: np.bitwise_count(a) + b,
        r"s_sext_i32_i8": lambda a: a.astype(np.int8),
        r"s_sext_i32_i16": lambda a: a.astype(np.int16),
        r"s_bitset0_.*": lambda number, a: a & ~_bit(a, number),
        r"s_bitset1_.*": lambda number, a: a | _bit(a, number),
        r"s_bitcmp0_.*": lambda a, number: a & _bit(a, number) == 0,
        r"s_bitcmp1_.*": lambda a, number: a & _bit(a, number) != 0,
        r"s_lshl_b.*": _with_scc(_left),
        r"s_[la]shr_.*": _with_scc(_right),
        r"v_lshlrev_.*": lambda count, a: _left(a, count),
        r"v_[la]shrrev_.*": lambda count, a: _right(a, count),
        r"s_bfe_.*": _with_scc(lambda a, where: _field(a, where, where >> 16 & 127)),
        r"v_bfe_.*": lambda a, start, size: _field(a, start, size & 31),
        r"._bfm_b32": lambda size, start: _left(_bit(size, size) - 1, start),
        r"s_bfm_b64": lambda size, start: _left(_bit(_wide(size), size) - 1, start),
        r"v_bfi_b32": lambda mask, a, b: (mask & a) | (~mask & b),
        r"v_alignbit_b32": lambda a, b, count: join(b, a) >> (count & 31),
        r"v_alignbyte_b32": lambda a, b, count: join(b, a) >> 8 * (count & 3),
        r"v_perm_b32": _permute,
        r"s_pack_ll_.*": lambda a, b: (a & 0xFFFF) | (b << 16),
        r"s_pack_lh_.*": lambda a, b: (a & 0xFFFF) | (b & 0xFFFF0000),
        r"s_pack_hl_.*": lambda a, b: (a >> 16) | (b << 16),
        r"s_pack_hh_.*": lambda a, b: (a >> 16) | (b & 0xFFFF0000),
        r"v_xor3_b32": lambda a, b, c: a ^ b ^ c,
        r"v_or3_b32": lambda a, b, c: a | b | c,
        r"v_and_or_b32": lambda a, b, c: (a & b) | c,
        r"v_lshl_or_b32": lambda a, count, c: _left(a, count) | c,
        r"v_xad_u32": lambda a, b, c: (a ^ b) + c,
        r"v_add3_u32": lambda a, b, c: a + b + c,
        r"v_lshl_add_u32": lambda a, count, c: _left(a, count) + c,
        r"v_add_lshl_u32": lambda a, b, count: _left(a + b, count),
        r"s_abs_i32": _with_scc(np.abs),
        r"s_absdiff_i32": _with_scc(lambda a, b: np.abs(a - b)),
        r"s_add_nc_u64": operator.add,
        r"s_sub_nc_u64": operator.sub,
        r"s_mulk?_[iu]..|v_mul_lo_u32": operator.mul,
        r"._mul_hi_[iu]32": lambda a, b: _wide(a) * b >> 32,
        r"v_mul_hi_.32_.24": lambda a, b: _wide(_low_24(a)) * _low_24(b) >> 32,
        r"s_min_[iu]32": lambda a, b: (np.minimum(a, b), a < b),
        r"s_max_[iu]32": lambda a, b: (np.maximum(a, b), a >= b),
        rf"v_min_{_INTEGER}": np.minimum,
        rf"v_max_{_INTEGER}": np.maximum,
        rf"v_min3_{_INTEGER}": lambda a, b, c: np.minimum(np.minimum(a, b), c),
        rf"v_max3_{_INTEGER}": lambda a, b, c: np.maximum(np.maximum(a, b), c),
        rf"v_minmax_{_INTEGER}": lambda a, b, c: np.maximum(np.minimum(a, b), c),
        rf"v_maxmin_{_INTEGER}": lambda a, b, c: np.minimum(np.maximum(a, b), c),
        rf"v_med3_{_INTEGER}": lambda a, b, c: c.clip(np.minimum(a, b), np.maximum(a, b)),
        r"v_lerp_u8": _average_bytes,
        r"v_sat_pk_u8_i16": _saturate_bytes,
    }
)


@FAMILY.computes(rf"._({'|'.join(_LOGIC)})(_saveexec)?_b\d\d")
def _logic(instruction: Instruction, mode: int) -> Function:
    name = instruction.name
    function = _LOGIC[name[2:-4].removesuffix("_saveexec")]
    if "saveexec" in name:
        return lambda a, lanes: (lanes, *_with_scc(function)(a, lanes))
    return _with_scc(function) if name.startswith("s_") else function


@FAMILY.computes(rf"._cmp[kx]?_(l[teg]|eq|ne|g[te])_{_INTEGER}")
def _compare(instruction: Instruction, mode: int) -> Function:
    test: Function = _TESTS[instruction.name.split("_")[2]]
    return test


def _clamped(instruction: Instruction, function: Callable[..., Array]) -> Function:
    """With `clamp`, the true result saturates."""
    if not instruction["clamp"]:
        return function
    limits = np.iinfo(dtype_of(instruction.destinations[0].type))
    return lambda *sources: function(*map(_wide, sources)).clip(limits.min, limits.max)


def _sum_or_difference(name: str) -> Callable[[Array, Array], Array]:
    if "subrev" in name:
        return lambda a, b: b - a
    return operator.sub if "sub" in name else operator.add


@FAMILY.computes(r"v_(add|sub|subrev)(_nc)?_[iu](16|32)")
def _add(instruction: Instruction, mode: int) -> Function:
    return _clamped(instruction, _sum_or_difference(instruction.name))


@FAMILY.computes(r"._(add|sub|subrev)(k|c|b)?(_co)?(_ci)?_[iu]32")
def _add_with_carry(instruction: Instruction, mode: int) -> Function:
    """The flag says that the true result does not fit: a carry, a borrow or an overflow."""
    combine = _sum_or_difference(instruction.name)
    take_carry = operator.sub if "sub" in instruction.name else operator.add

    def run(a: Array, b: Array, carry: Array | None = None) -> tuple[Array, Array]:
        true = combine(_wide(a), _wide(b))
        if carry is not None:
            true = take_carry(true, carry)
        result = true.astype(a.dtype)
        return true.clip(0, 0xFFFFFFFF) if instruction["clamp"] else result, result != true

    return run


@FAMILY.computes(r"s_lshl._add_u32")
def _shift_and_add(instruction: Instruction, mode: int) -> Function:
    count = int(instruction.name[6])

    def run(a: Array, b: Array) -> tuple[Array, Array]:
        true = (_wide(a) << count) + b
        return true, true >> 32 != 0

    return run


@FAMILY.computes(r"v_(mul|mad)_.32_.24")
def _multiply_24(instruction: Instruction, mode: int) -> Function:
    multiply = _clamped(instruction, lambda a, b, c=0: a * b + c)
    return lambda a, b, *c: multiply(_low_24(a), _low_24(b), *c)


@FAMILY.computes(r"v_mul_lo_u16")
def _multiply_16(instruction: Instruction, mode: int) -> Function:
    if instruction["clamp"]:
        raise Unjudged("the emulator does not run this instruction with clamp")
    return operator.mul


@FAMILY.computes(r"v_mad_(.32_)?[iu]16")
def _multiply_and_add_16(instruction: Instruction, mode: int) -> Function:
    return _clamped(instruction, lambda a, b, c: a.astype(c.dtype) * b + c)


@FAMILY.computes(r"v_mad_(co_)?[iu]64_.32")
def _multiply_and_add_64(instruction: Instruction, mode: int) -> Function:
    """The flag is bit 64 of the true result."""
    if instruction["clamp"]:
        raise Unjudged("the emulator does not run this instruction with clamp")

    def run(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
        product = a.astype(c.dtype) * b
        total = product + c
        carry = _unsigned(total) < _unsigned(product)
        return total, carry ^ (product < 0) ^ (c < 0) if c.dtype.kind == "i" else carry

    return run


@FAMILY.computes(r"v_m?sad_.*")
def _sum_differences(instruction: Instruction, mode: int) -> Function:
    name = instruction.name
    bits, shift = int(name.rpartition("u")[2]), 16 * ("_hi_" in name)
    skips_zeros = "msad" in name

    def total(a: Array, b: Array, c: Array) -> Array:
        pairs = zip(parts(a.astype(np.uint32), bits), parts(b.astype(np.uint32), bits), strict=True)
        terms = (np.abs(x - y) * (y != 0 if skips_zeros else 1) for x, y in pairs)
        return c + (sum(terms) << shift)

    return _clamped(instruction, total)


@FAMILY.computes(r"v_dot[48]_.32_i?u[48]")
def _dot(instruction: Instruction, mode: int) -> Function:
    """The bits that negate a float say here which factors are signed."""
    bits = int(instruction.name[-1])
    signed = instruction["neg"] * ("_iu" in instruction.name)

    def total(a: Array, b: Array, c: Array) -> Array:
        xs = parts(a.astype(np.uint32), bits, signed=bool(signed & 1))
        ys = parts(b.astype(np.uint32), bits, signed=bool(signed & 2))
        dot: Array = c + sum(map(operator.mul, xs, ys))
        return dot

    return _clamped(instruction, total)


@FAMILY.computes(r"v_cvt_pk_.16_[iu]32")
def _narrow_and_pack(instruction: Instruction, mode: int) -> Function:
    limits = np.iinfo(dtype_of(re.findall(r".16", instruction.name)[0]))
    return lambda a, b: (
        (a.clip(limits.min, limits.max) & 0xFFFF) | b.clip(limits.min, limits.max) << 16
    )
