"""Floating-point instructions, scalar and vector: arithmetic, conversions and division's steps.

AMD's manuals give the pseudocode. Where its rocjitsu emulator records that gfx1100 and gfx1201
depart from that, as in the steps of a division, these follow the hardware.
"""

import math
import re
from dataclasses import replace
from fractions import Fraction
from functools import cache

import numpy as np

from pytest_d4r.devices.cpu.numerics import elementary
from pytest_d4r.devices.cpu.numerics.formats import F16, F32, F64, FLOAT_FORMATS, ROUNDERS
from pytest_d4r.devices.emulator.decoder import Instruction
from pytest_d4r.devices.emulator.faults import Unjudged
from pytest_d4r.devices.emulator.floats import IEEE, Arithmetic
from pytest_d4r.devices.emulator.instructions.rules import Family, Function
from pytest_d4r.devices.emulator.waves import dtype_of, join
from pytest_d4r.model import Array

FAMILY = Family()
_FLOAT = r"f(16|32|64)"
_TESTS: dict[str, Function] = {
    "lt": np.less,
    "eq": np.equal,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda x, y: (x < y) | (x > y),
    "o": lambda x, y: (x <= y) | (x > y),
}
_WHOLE = {"trunc": np.trunc, "floor": np.floor, "ceil": np.ceil, "rndne": np.rint}
BYTE_FORMATS = {"fp8": FLOAT_FORMATS["e4m3"], "bf8": FLOAT_FORMATS["e5m2"]}


def _source(instruction: Instruction, mode: int) -> Arithmetic:
    return Arithmetic.of(instruction.sources[0].type, mode)


def _stem(instruction: Instruction) -> str:
    return instruction.name.replace("v_s_", "v_").split("_")[1]


@FAMILY.computes(rf"._(add|sub|subrev|mul|fma|fmac|fmaak|fmamk)_{_FLOAT}")
def _arithmetic(instruction: Instruction, mode: int) -> Function:
    arithmetic = _source(instruction, mode)
    functions: dict[str, Function] = {
        "add": arithmetic.add,
        "sub": arithmetic.subtract,
        "subrev": lambda a, b: arithmetic.subtract(b, a),
        "mul": arithmetic.multiply,
    }
    return functions.get(_stem(instruction), arithmetic.fma)


@FAMILY.computes(r"v_mul_dx9_zero_f32")
def _multiply_where_zero_wins(instruction: Instruction, mode: int) -> Function:
    single = _source(instruction, mode)
    return lambda a, b: single.multiply(a, b) * ((single.real(a) != 0) & (single.real(b) != 0))


@FAMILY.computes(rf"v_ldexp_{_FLOAT}")
def _scale(instruction: Instruction, mode: int) -> Function:
    return _source(instruction, mode).scale


@FAMILY.computes(rf"._(min|max|med)\w*_{_FLOAT}")
def _extreme(instruction: Instruction, mode: int) -> Function:
    arithmetic, stem = _source(instruction, mode), _stem(instruction)
    signals = instruction.generation == 11 and mode & IEEE
    nans = "all" if "imum" in stem else "signaling" if signals else "none"

    def low(a: Array, b: Array) -> Array:
        return arithmetic.choose(a, b, larger=False, nans=nans)

    def high(a: Array, b: Array) -> Array:
        return arithmetic.choose(a, b, larger=True, nans=nans)

    def median(a: Array, b: Array, c: Array) -> Array:
        is_nan = arithmetic.format.is_nan
        middle = high(low(a, b), low(high(a, b), c))
        return np.where(is_nan(a) | is_nan(b) | is_nan(c), low(low(a, b), c), middle)

    if stem == "med3":
        return median
    steps = [low if word == "min" else high for word in re.findall("min|max", stem)]
    if len(instruction.sources) == 2:
        return steps[0]
    return lambda a, b, c: steps[-1](steps[0](a, b), c)


@FAMILY.computes(rf"v_cmpx?_class_{_FLOAT}")
def _classify(instruction: Instruction, mode: int) -> Function:
    arithmetic = _source(instruction, mode)
    form = arithmetic.format

    def run(a: Array, classes: Array) -> Array:
        size = a & form.magnitude
        rank = (
            (size > 0).astype(np.uint32) + (size >= form.smallest_normal) + (size >= form.infinity)
        )
        # From bit 2 the classes run from -infinity to +infinity, after the two kinds of NaN.
        number = np.where(a >= form.sign, 5 - rank, 6 + rank)
        number = np.where(size > form.infinity, a & arithmetic.quiet_bit != 0, number)
        is_member: Array = classes >> number & 1 != 0
        return is_member

    return run


@FAMILY.computes(rf"._cmpx?_\w+_{_FLOAT}")
def _compare(instruction: Instruction, mode: int) -> Function:
    real = _source(instruction, mode).real
    name = instruction.name.split("_")[2].replace("u", "no")
    test = _TESTS[name.removeprefix("n")]
    if name.startswith("n"):
        return lambda a, b: ~test(real(a), real(b))
    return lambda a, b: test(real(a), real(b))


@FAMILY.computes(rf"._({'|'.join(_WHOLE)})_{_FLOAT}")
def _to_whole(instruction: Instruction, mode: int) -> Function:
    arithmetic, whole = _source(instruction, mode), _WHOLE[_stem(instruction)]
    return lambda a: arithmetic.with_nans(arithmetic.format.round(whole(arithmetic.real(a))), (a,))


@FAMILY.computes(rf"v_fract_{_FLOAT}")
def _fraction(instruction: Instruction, mode: int) -> Function:
    arithmetic = _source(instruction, mode)
    form = arithmetic.format

    def run(a: Array) -> Array:
        bits = arithmetic.add(a, form.round(-np.floor(arithmetic.real(a))))
        return np.where(bits == form.one, bits - 1, bits)  # it stays below 1

    return run


@FAMILY.computes(r"v_frexp_.*")
def _mantissa_or_exponent(instruction: Instruction, mode: int) -> Function:
    arithmetic = _source(instruction, mode)

    def exponent(a: Array) -> Array:
        x = arithmetic.double(a)
        return np.where(np.isfinite(x), np.frexp(x)[1], 0)

    def mantissa(a: Array) -> Array:
        bits = arithmetic.format.round(np.frexp(arithmetic.double(a))[0])
        return arithmetic.with_nans(bits, (a,))

    return mantissa if "mant" in instruction.name else exponent


def _sine_of_turns(turns: Array, *, cosine: bool) -> Array:
    """Whole quarters are taken off first, which is exact, so that zeros are exact too."""
    quarters = np.rint(4 * turns)
    angle = (turns - quarters / 4) * (2 * math.pi)
    quadrant = (quarters % 4 + cosine) % 4
    size = np.where(quadrant % 2 == 1, elementary.cos(angle), elementary.sin(angle))
    sine = np.where(quadrant >= 2, -size, size) + 0.0
    return sine if cosine else np.where(turns == 0, turns, sine)


_APPROXIMATED: dict[str, Function] = {
    "rcp": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "rsq": lambda x: 1 / np.sqrt(x),
    "exp": elementary.exp2,
    "log": elementary.log2,
    "sin": lambda x: _sine_of_turns(x, cosine=False),
    "cos": lambda x: _sine_of_turns(x, cosine=True),
}


@FAMILY.computes(rf"v_(s_)?({'|'.join(_APPROXIMATED)})(_iflag)?_{_FLOAT}")
def _approximate(instruction: Instruction, mode: int) -> Function:
    """Within the manual's bound, in any rounding mode. The hardware's own bits are not published.

    A correctly rounded result would let code pass that uses these where it must be exact. So f32
    and f64 are a little off, on purpose. Results near a tie are not: LLVM's division needs those.
    """
    stem = _stem(instruction)
    arithmetic = replace(_source(instruction, mode), rounding="rn")
    form = arithmetic.format
    if form is F32 and stem not in ("sin", "cos"):
        arithmetic = arithmetic.flushing()

    def run(a: Array) -> Array:
        true = _APPROXIMATED[stem](arithmetic.double(a))
        bits = arithmetic.result(form.round(true))
        if form is F32:
            # The part of a step by which the true value passes the f32 nearer to zero.
            rest = (true.view(np.uint64) & (1 << 29) - 1) * 2.0**-29
            size = bits & F32.magnitude
            is_usual = (size > F32.smallest_normal) & (size < F32.infinity)
            bits = bits - (is_usual & (rest > 0.55) & (rest < 0.7))
        elif form is F64:
            bits = bits ^ (bits >> 20 & 0xFFFFF)
        return arithmetic.with_nans(bits, (a,))

    return run


@FAMILY.computes(rf"._cvt_{_FLOAT}_{_FLOAT}")
def _float_to_float(instruction: Instruction, mode: int) -> Function:
    source = _source(instruction, mode)
    destination = Arithmetic.of(instruction.destinations[0].type, mode)
    if (source.format, destination.format) == (
        F64,
        F32,
    ) and source.rounding != destination.rounding:
        raise Unjudged("f32 and f64 have different rounding modes, and either might apply")
    return lambda a: destination.convert(a, source)


@FAMILY.computes(r"s_cvt_hi_f32_f16")
def _high_half_to_float(instruction: Instruction, mode: int) -> Function:
    single, half = Arithmetic.of("f32", mode), Arithmetic.of("f16", mode)
    return lambda a: single.convert((a >> 16).astype(np.uint16), half)


@FAMILY.computes(rf"._cvt_{_FLOAT}_[iu]\d\d")
def _integer_to_float(instruction: Instruction, mode: int) -> Function:
    arithmetic = Arithmetic.of(instruction.destinations[0].type, mode)
    return lambda a: arithmetic.format.round(a.astype(np.float64), arithmetic.rounding)


@FAMILY.computes(r"v_cvt_f32_ubyte.")
def _byte_to_float(instruction: Instruction, mode: int) -> Function:
    shift = 8 * int(instruction.name[-1])
    return lambda a: (a >> shift & 0xFF).astype(np.float32).view(np.uint32)


def _saturated(whole: Array, type_: str) -> Array:
    """A NaN gives 0."""
    limits = np.iinfo(dtype_of(type_))
    return np.where(np.isnan(whole), 0, whole.clip(limits.min, limits.max)).astype(np.int64)


@FAMILY.computes(rf"._cvt_[iu]\d\d_{_FLOAT}")
def _float_to_integer(instruction: Instruction, mode: int) -> Function:
    double, type_ = _source(instruction, mode).double, instruction.destinations[0].type
    return lambda a: _saturated(double(a), type_)


@FAMILY.computes(r"v_cvt_(floor|nearest)_i32_f32")
def _floor_to_integer(instruction: Instruction, mode: int) -> Function:
    double, added = _source(instruction, mode).double, 0.5 * ("nearest" in instruction.name)

    def run(a: Array) -> Array:
        a = np.where(F32.is_nan(a), a & (F32.sign | F32.infinity), a)  # these saturate a NaN
        return _saturated(np.floor(double(a) + added), "i32")

    return run


@FAMILY.computes(r"v_cvt_pk_[iu]16_f32")
def _floats_to_integers(instruction: Instruction, mode: int) -> Function:
    double, type_ = _source(instruction, mode).double, instruction.name.split("_")[3]
    return lambda a, b: _saturated(double(a), type_) & 0xFFFF | _saturated(double(b), type_) << 16


@FAMILY.computes(r"v_cvt_pk_u8_f32")
def _float_into_byte(instruction: Instruction, mode: int) -> Function:
    single = _source(instruction, mode)

    def run(a: Array, number: Array, word: Array) -> Array:
        byte = _saturated(ROUNDERS[single.rounding](single.double(a)), "u8")
        shift = 8 * (number & 3)
        inserted: Array = word & ~(0xFF << shift) | byte << shift
        return inserted

    return run


def pack_halves(low: Array, high: Array) -> Array:
    return low.astype(np.uint16) | high.astype(np.uint32) << 16


@FAMILY.computes(r"._cvt_pk_rtz_f16_f32")
def _floats_to_halves(instruction: Instruction, mode: int) -> Function:
    single, half = _source(instruction, mode), replace(Arithmetic.of("f16", mode), rounding="rz")
    return lambda a, b: pack_halves(half.convert(a, single), half.convert(b, single))


@FAMILY.computes(r"v_pack_b32_f16")
def _pack(instruction: Instruction, mode: int) -> Function:
    half = _source(instruction, mode)
    return lambda a, b: pack_halves(half.quiet(half.operand(a)), half.quiet(half.operand(b)))


@FAMILY.computes(r"v_cvt(_pk)?_f32_(fp8|bf8)")
def _bytes_to_floats(instruction: Instruction, mode: int) -> Function:
    values = BYTE_FORMATS[instruction.name[-3:]].real(np.arange(256))
    table = np.where(np.isnan(values), Arithmetic(F32).invalid, values.view(np.uint32))
    if "_pk_" in instruction.name:
        return lambda a: join(table[a & 0xFF], table[a >> 8])
    shift = (0, 16, 8, 24)[instruction["op_sel"] & 3]
    return lambda a: table[a >> shift & 0xFF]


@FAMILY.computes(r"v_cvt_pk_(fp8|bf8)_f32")
def _floats_to_bytes(instruction: Instruction, mode: int) -> Function:
    """Always to nearest. fp8 has no infinity, and overflows to a NaN."""
    Arithmetic.of("f16", mode)  # refuses the mode in which these saturate
    name = instruction.name.split("_")[3]
    form, nan = BYTE_FORMATS[name], 0xFF if name == "fp8" else 0xFE

    def narrow(a: Array) -> Array:
        bits = form.quantize(F32.double(a), "rn").astype(form.dtype).view(np.uint8)
        return np.where(F32.is_nan(a), nan, bits).astype(np.uint16)

    return lambda a, b: narrow(a) | narrow(b) << 8


# For each format: the gap between exponents at which a quotient needs scaling, the scale, and the
# exponent of a numerator whose remainders would underflow.
_DIVISION = {F32: (96, 64, 24), F64: (768, 128, 53)}


@FAMILY.computes(r"v_div_scale_.*")
def _scale_for_division(instruction: Instruction, mode: int) -> Function:
    """Scales the numerator or the denominator, and says whether v_div_fmas must undo that."""
    arithmetic = _source(instruction, mode)
    form = arithmetic.format
    gap, scale, tiny = _DIVISION[form]
    huge = form.infinity // form.smallest_normal - 2  # whose reciprocal may be a denormal

    def run(*sources: Array) -> tuple[Array, Array]:
        a, bottom, top = np.broadcast_arrays(*map(arithmetic.operand, sources))
        lower, upper = arithmetic.exponent(bottom), arithmetic.exponent(top)
        is_large, is_small = upper - lower >= gap, upper - lower <= -gap
        is_bottom = a == bottom
        direction = np.select(
            [is_large, lower == 0, lower >= huge, is_small, upper <= tiny],
            [1 * is_bottom, 1, -1 * (is_bottom | ~is_small), 1 * ~is_bottom, 1],
        )
        scaled = arithmetic.scale(a, direction * scale) if direction.any() else arithmetic.quiet(a)
        has_zero = (bottom << 1 == 0) | (top << 1 == 0)
        return np.where(has_zero, arithmetic.invalid, scaled), is_large | is_small

    return run


@FAMILY.computes(r"v_div_fmas_.*")
def _fma_and_scale(instruction: Instruction, mode: int) -> Function:
    """Scales up if the addend is 2 or more, and else down, before it rounds."""
    arithmetic = _source(instruction, mode).keeping_operands()
    form = arithmetic.format
    scale = _DIVISION[form][1]

    def run(a: Array, b: Array, c: Array, scales: Array) -> Array:
        bits = arithmetic.fma(a, b, c)
        if not scales.any():
            return bits
        x, y, z, scales = np.broadcast_arrays(*map(form.double, (a, b, c)), scales)
        exponent = np.where(np.abs(z) >= 2, scale, -scale)
        scales = scales & np.isfinite(x) & np.isfinite(y) & np.isfinite(z)
        nearest, error = arithmetic.fused(x, y, z)
        nearest, error = np.ldexp(nearest, exponent), np.array(error)
        if form is F64:  # which may have rounded a second time
            for at in np.flatnonzero(scales & ((x * y != -z) | (error != 0))):
                true = Fraction(x[at]) * Fraction(y[at]) + Fraction(z[at])
                nearest[at], error[at] = _nearest(true * Fraction(2) ** int(exponent[at]))
        return np.where(scales, arithmetic.round(nearest, error), bits)

    return run


def _nearest(true: Fraction) -> tuple[float, int]:
    try:
        nearest = float(true)
    except OverflowError:
        return (math.inf, -1) if true > 0 else (-math.inf, 1)
    return nearest, (true > nearest) - (true < nearest)


@FAMILY.computes(r"v_div_fixup_.*")
def _finish_division(instruction: Instruction, mode: int) -> Function:
    arithmetic = _source(instruction, mode)
    form = arithmetic.format
    least = form.min_exponent - form.mantissa - 1
    ones = np.array([form.one, form.one | form.sign], form.bits)
    overflows, underflows = (arithmetic.scale(ones, np.array([n])) for n in (4000, -4000))

    def run(quotient: Array, bottom: Array, top: Array) -> Array:
        quotient, bottom, top = np.broadcast_arrays(quotient, bottom, top)
        x, y = arithmetic.real(top), arithmetic.real(bottom)
        sign = (top ^ bottom) & form.sign
        side = (sign != 0).astype(np.intp)
        size = quotient & form.magnitude
        bits = np.where(size >= form.infinity, overflows[side], sign | size)
        if form is not F16:
            vanishes = arithmetic.exponent(top) - arithmetic.exponent(bottom) < least
            bits = np.where(vanishes, underflows[side], bits)
        is_special = (x == 0) | (y == 0) | ~np.isfinite(x) | ~np.isfinite(y)
        bits = np.where(is_special, form.round(x / y), bits)
        return arithmetic.with_nans(bits, (top, bottom))

    return run


_PI_BITS = 1200  # of 2/π that the hardware holds


@cache
def _two_over_pi() -> int:
    """Times 2**_PI_BITS, from Machin's formula."""
    one = 1 << (_PI_BITS + 64)

    def arctangent(inverse: int) -> int:
        return sum((-1) ** n * (one // inverse ** (2 * n + 1) // (2 * n + 1)) for n in range(300))

    return (2 * one << _PI_BITS) // (16 * arctangent(5) - 4 * arctangent(239))


@FAMILY.computes(r"v_trig_preop_f64")
def _segment_of_two_over_pi(instruction: Instruction, mode: int) -> Function:
    """53 bits of 2/π, from where they start to matter to the operand."""
    double = replace(_source(instruction, mode), rounding="rz")

    def run(a: Array, segment: Array) -> Array:
        exponent = double.exponent(a)
        skipped = 53 * (segment & 31) + np.maximum(exponent - 1077, 0)
        starts, which = np.unique(skipped, return_inverse=True)
        digits = [(_two_over_pi() << int(n) + 53 >> _PI_BITS) % (1 << 53) for n in starts]
        bits = np.array(digits, np.float64)[which].view(np.uint64)
        return double.scale(bits, 128 * (exponent >= 1968) - 53 - skipped)

    return run
