"""Instructions on several values in each lane: pairs of halves, mixed precision, dots and WMMA.

The manuals do not say how a dot product or a matrix product rounds. Here the products are summed
in float64 and rounded once to nearest, which is at least as exact as the hardware.
"""

from dataclasses import replace

import numpy as np

from pytest_d4r.devices.cpu.numerics.formats import F32, FLOAT_FORMATS
from pytest_d4r.devices.emulator.decoder import INLINE_FLOATS, Instruction, Operand
from pytest_d4r.devices.emulator.faults import Unjudged
from pytest_d4r.devices.emulator.floats import Arithmetic
from pytest_d4r.devices.emulator.instructions import floating, integers
from pytest_d4r.devices.emulator.instructions.rules import (
    Family,
    Function,
    Step,
    with_output_modifiers,
)
from pytest_d4r.devices.emulator.waves import Waves, codes, dtype_of, reader
from pytest_d4r.model import Array

FAMILY = Family()
_SIDE = 16  # of a matrix


def _half(instruction: Instruction, at: int, word: Array, *, high: bool) -> Array:
    """What source `at` gives to the low or the high half of the operation."""
    # Short encodings take pairs as they lie.
    selectors = instruction.fields.get("op_sel_hi", 7) if high else instruction["op_sel"]
    bits = (word >> 16 if selectors >> at & 1 else word).astype(np.uint16)
    return bits ^ 0x8000 if instruction["neg_hi" if high else "neg"] >> at & 1 else bits


@FAMILY.computes(r"v_pk_.*")
def _on_both_halves(instruction: Instruction, mode: int) -> Function:
    type_ = instruction.destinations[0].type.removeprefix("pk_")
    if type_ != "f16" and (instruction["neg"] or instruction["neg_hi"]):
        raise Unjudged("the emulator does not negate packed integers")
    single = replace(
        instruction,
        name=instruction.name.replace("_pk", ""),
        destinations=(Operand(0, type_),),
        sources=(Operand(0, type_),) * len(instruction.sources),
    )
    plain = (floating if type_ == "f16" else integers).FAMILY.function(single, mode)
    assert plain
    function = with_output_modifiers(single, mode, plain)
    dtype = dtype_of(type_)

    def compute(words: tuple[Array, ...], high: bool) -> Array:
        halves = (_half(instruction, at, word, high=high) for at, word in enumerate(words))
        result: Array = function(*(half.view(dtype) for half in halves))
        return result

    return lambda *words: floating.pack_halves(compute(words, False), compute(words, True))


@FAMILY.computes(r"v_fma_mix.*")
def _mixed_fma(instruction: Instruction, mode: int) -> Function:
    """op_sel_hi marks the sources that are halves, and neg_hi stands for abs."""
    single, half = Arithmetic.of("f32", mode), Arithmetic.of("f16", mode)

    def widened(at: int, bits: Array) -> Array:
        if instruction["op_sel_hi"] >> at & 1:
            bits = bits >> 16 if instruction["op_sel"] >> at & 1 else bits
            bits = Arithmetic(F32).convert(bits.astype(np.uint16), half)
        if instruction["neg_hi"] >> at & 1:
            bits = bits & F32.magnitude
        return bits ^ F32.sign if instruction["neg"] >> at & 1 else bits

    def run(*sources: Array) -> Array:
        bits = single.fma(*(widened(at, source) for at, source in enumerate(sources)))
        return bits if instruction.name.endswith("f32") else half.convert(bits, single)

    return run


@FAMILY.computes(r"v_dot2(acc)?_f32_b?f16")
def _dot(instruction: Instruction, mode: int) -> Function:
    form = FLOAT_FORMATS[instruction.name.rpartition("_")[2]]
    reads_high = instruction["op_sel"] | instruction.fields.get("op_sel_hi", 7)
    for at, factor in enumerate(instruction.sources[:2]):
        if reads_high >> at & 1 and factor.code in INLINE_FLOATS:
            raise Unjudged("LLVM and the hardware may disagree on this constant's upper half")

    def run(a: Array, b: Array, c: Array) -> Array:
        c = c & F32.magnitude if instruction["neg_hi"] & 4 else c
        total = F32.double(c ^ F32.sign if instruction["neg"] & 4 else c)
        for high in False, True:
            x, y = _half(instruction, 0, a, high=high), _half(instruction, 1, b, high=high)
            total = total + form.double(x) * form.double(y)
        return Arithmetic(F32).with_nans(F32.round(total), ())

    return run


def _fragment(waves: Waves, operand: Operand) -> Array:
    """The words of a matrix operand, as (wave, half of the wave, lane in that half, word)."""
    if operand.is_vector:
        words = [waves.get(code) for code in codes(operand)]
    else:  # an inline constant stands for every element
        words = [waves.per_lane(reader(replace(operand, type="u32"))(waves))] * operand.words
    return np.stack(words, axis=1).reshape(waves.count, 2, _SIDE, operand.words)


def _factor(words: Array, type_: str, generation: int, *, signed: bool) -> Array:
    """As (wave, row of A or column of B, k).

    RDNA4 splits k between the halves of a wave. Both factors have the same order of k, so that
    order does not matter to the sum.
    """
    if generation == 11:
        if not np.array_equal(words[:, 0], words[:, 1]):
            raise Unjudged("the halves of a wave hold different factors, which RDNA3 leaves open")
        words = words[:, 0]
    else:
        words = np.concatenate([words[:, 0], words[:, 1]], axis=2)
    if type_.startswith("iu"):
        elements = np.stack(list(integers.parts(words, int(type_[2]), signed=signed)), axis=-1)
        return elements.reshape(-1, _SIDE, _SIDE)
    form = floating.BYTE_FORMATS.get(type_) or FLOAT_FORMATS[type_]
    return form.double(np.ascontiguousarray(words).view(form.bits))


@FAMILY.runs(r"v_wmma_.*")
def _multiply_matrices(instruction: Instruction, mode: int) -> Step:
    """A lane holds 8 elements of one column of the sum.

    The halves of an RDNA3 wave take turns with the rows, and a 16-bit element has a register to
    itself. On RDNA4 the first half has the first 8 rows, and such elements are packed.
    """
    _, _, sum_type, _, *factor_types = instruction.name.split("_")
    a, b, c = instruction.sources
    generation = instruction.generation
    is_integer, is_narrow = sum_type == "i32", sum_type.endswith("16")
    has_signs = instruction["neg_hi"] or instruction["neg"] & (4 if is_integer else 7)
    if has_signs or (is_narrow and not c.is_vector and str(c) != "0"):
        raise Unjudged("the emulator does not run WMMA with negated operands or a 16-bit constant")
    used = slice(instruction["op_sel"] >> 2 & 1, None, 2) if generation == 11 else slice(None)
    rows = np.arange(_SIDE).reshape(8, 2).T if generation == 11 else np.arange(_SIDE).reshape(2, 8)

    def run(waves: Waves) -> None:
        if waves.lanes != 32 or waves.active is not None:
            raise Unjudged("the emulator runs WMMA only in a wave of 32 with every lane active")
        signed = instruction["neg"]
        x = _factor(_fragment(waves, a), factor_types[0], generation, signed=bool(signed & 1))
        y = _factor(_fragment(waves, b), factor_types[-1], generation, signed=bool(signed & 2))
        # Not BLAS, whose order of summing differs from host to host.
        product = sum(x[:, :, None, k] * y[:, None, :, k] for k in range(_SIDE))
        added = np.asarray(product)[:, rows].swapaxes(2, 3)
        words = _fragment(waves, c)
        if is_integer:
            total = words.view(np.int32) + added
            words = total.clip(-(1 << 31), (1 << 31) - 1) if instruction["clamp"] else total
        elif is_narrow:
            form = FLOAT_FORMATS[sum_type]
            total = form.double(words.view(np.uint16)[..., used]) + added
            words = _fragment(waves, instruction.destinations[0])
            words.view(np.uint16)[..., used] = form.round(total.ravel()).reshape(total.shape)
        else:
            words = F32.round(F32.double(words) + added)
        for at, code in enumerate(codes(instruction.destinations[0])):
            waves.set_vector(code, words[..., at].astype(np.uint32).ravel())

    return run
