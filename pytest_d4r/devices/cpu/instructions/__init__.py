"""Every instruction that the CPU device runs, by its name. Each family has a file."""

from pytest_d4r.devices.cpu.instructions import (
    approximations,
    atomics,
    bits,
    comparisons,
    conversions,
    floats,
    images,
    integers,
    matrices,
    moves,
    stack,
    video,
    warps,
)
from pytest_d4r.devices.cpu.rules import Decoder, Opcode, Rule
from pytest_d4r.ptx.syntax import FLOAT_TYPES


def _by_type(name: str) -> Decoder:
    """`add`, `div` and the like belong to the family that their modifiers say."""

    def decode(op: Opcode) -> Rule:
        if "approx" in op.modifiers or "full" in op.modifiers:
            family = approximations.DECODERS
        elif FLOAT_TYPES.intersection(op.modifiers):
            family = floats.DECODERS
        else:
            family = integers.DECODERS
        # Where that family lacks the name, another one refuses the modifiers with its own words.
        return family.get(name, _ARITHMETIC[name])(op)

    return decode


def _copy(op: Opcode) -> Rule:
    if op.modifiers[:2] == ["async", "mbarrier"]:
        return atomics.arrive_after_copies(op)
    return moves.DECODERS["cp"](op)


_ARITHMETIC = approximations.DECODERS | integers.DECODERS | floats.DECODERS
_OTHERS = (atomics, bits, comparisons, conversions, images, matrices, moves, stack, video, warps)

DECODERS: dict[str, Decoder] = {
    **{name: _by_type(name) for name in _ARITHMETIC},
    **{name: decoder for family in _OTHERS for name, decoder in family.DECODERS.items()},
    "cp": _copy,
}
