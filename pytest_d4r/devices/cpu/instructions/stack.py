"""`alloca`, `stacksave` and `stackrestore`.

A function that has any of them gets room at the top of its frame, and a stack pointer that moves
down through it. Each call has its own frame and registers, so a return frees what it allocated.
"""

import numpy as np

from pytest_d4r.devices.cpu.batch import STACK_POINTER, STACK_TOP, Lanes
from pytest_d4r.devices.cpu.rules import DTYPES, Decoder, Opcode, Rule, RuleKind
from pytest_d4r.model import Array
from pytest_d4r.support.text import counted

ROOM_BYTES = 8 << 10  # CUDA's default for a thread's whole stack is 1 KiB
LEAST_ALIGNMENT = 8
_MOST_ALIGNMENT = 1 << 23
_TYPES = ("u32", "u64")


def enter(frame_size: int, lanes: Lanes) -> None:
    """The first step of such a function."""
    top = lanes.frame + frame_size
    lanes[STACK_TOP] = np.array([top], np.uint32)
    lanes[STACK_POINTER] = np.array([top], np.uint64)


def _floor(lanes: Lanes) -> Array:
    return lanes[STACK_TOP] - ROOM_BYTES


def _allocate(op: Opcode) -> Rule:
    name = op.choose(_TYPES)

    def run(lanes: Lanes, size: Array, *given: Array) -> Array:
        alignment = int(given[0][0]) if given else LEAST_ALIGNMENT
        if alignment.bit_count() > 1 or alignment > _MOST_ALIGNMENT:
            raise lanes.common_fault(f"an alignment is a power of two up to 2**23, not {alignment}")
        alignment = max(alignment, LEAST_ALIGNMENT)
        before = lanes[STACK_POINTER]
        after: Array = (before - size) // alignment * alignment
        # Where the size is larger than the pointer, the subtraction has wrapped around.
        if (bad := (size > before) | (after < _floor(lanes))).any():
            wanted = int(lanes.spread(size)[bad.argmax()])
            raise lanes.fault(
                bad,
                f"the stack has no room for {counted(wanted, 'more byte')}: "
                f"on the cpu device, one call can allocate {ROOM_BYTES:,} in all",
            )
        lanes[STACK_POINTER] = after
        return after.astype(DTYPES[name])

    return Rule(name, f"{name} u32" if len(op.shapes) == 3 else name, run, RuleKind.LANES)


def _save(op: Opcode) -> Rule:
    name = op.choose(_TYPES)
    return Rule(name, "", lambda lanes: lanes[STACK_POINTER].astype(DTYPES[name]), RuleKind.LANES)


def _restore(lanes: Lanes, pointer: Array) -> None:
    is_outside = (pointer < _floor(lanes)) | (pointer > lanes[STACK_TOP])
    if (bad := is_outside | (pointer % LEAST_ALIGNMENT != 0)).any():
        given = lanes.spread(pointer)[bad.argmax()]
        raise lanes.fault(bad, f"{given:#x} is not from a stacksave in this call")
    lanes[STACK_POINTER] = pointer.astype(np.uint64)


DECODERS: dict[str, Decoder] = {
    "alloca": _allocate,
    "stacksave": _save,
    "stackrestore": lambda op: Rule("", op.choose(_TYPES), _restore, RuleKind.LANES),
}
