"""Branches, calls, barriers, the mode register, and the instructions that only tune or wait.

Every instruction here finishes before the next one starts, and there is no cache. So waits for
counters and hints for the hardware do nothing, and one that is missing goes unnoticed.
"""

import numpy as np

from pytest_d4r.devices.emulator.decoder import EXEC, SCC, VCC, Instruction
from pytest_d4r.devices.emulator.faults import IllegalInstruction, Trap, Unjudged
from pytest_d4r.devices.emulator.instructions.rules import Family, Step, Transfer, do_nothing
from pytest_d4r.devices.emulator.waves import Waves, reader, writer
from pytest_d4r.model import Array

FAMILY = Family()
_CONDITIONS = {"scc": SCC, "vcc": VCC, "exe": EXEC}
_DEBUG_TRAP = 3  # which does nothing without a debugger
_RELEASE_VGPRS, _GET_REAL_TIME = 3, 131  # messages
_MODE, _CYCLES, _CYCLES_HIGH = 1, 29, 30  # hardware registers
_WORKGROUP_BARRIER = -1


def _always(transfer: Transfer) -> Step:
    return lambda waves: transfer


@FAMILY.runs(
    r".*_nop|s_(wait.*|sleep|wakeup|clause|delay_alu|setprio|version|set_inst_prefetch_distance)"
    r"|.*_(inv|wb|wbinv)"
)
def _hint(instruction: Instruction, mode: int) -> Step:
    return do_nothing


@FAMILY.runs(r"s_endpgm")
def _end(instruction: Instruction, mode: int) -> Step:
    return _always(Transfer(ends=True))


@FAMILY.runs(r"s_code_end")
def _padding(instruction: Instruction, mode: int) -> Step:
    raise IllegalInstruction("a wave ran into the padding after the code")


@FAMILY.runs(r"s_trap")
def _trap(instruction: Instruction, mode: int) -> Step:
    if instruction["imm"] & 0xFF != _DEBUG_TRAP:
        raise Trap("the kernel trapped")
    return do_nothing


@FAMILY.runs(r"s_branch")
def _branch(instruction: Instruction, mode: int) -> Step:
    return _always(Transfer(distance=4 * instruction["imm"]))


@FAMILY.runs(r"s_cbranch_.*")
def _branch_if(instruction: Instruction, mode: int) -> Step:
    condition = instruction.name.removeprefix("s_cbranch_")
    code, when_set = _CONDITIONS[condition[:3]], condition.endswith(("1", "nz"))
    distance = 4 * instruction["imm"]
    taken = Transfer(distance)
    if_set, if_clear = (taken, None) if when_set else (None, taken)

    def run(waves: Waves) -> Transfer | None:
        bits = waves.get(code)
        if waves.lanes == 64 and code != SCC:
            bits = bits | waves.get(code + 1)
        count = np.count_nonzero(bits)
        if count in (0, len(bits)):
            return if_set if count else if_clear
        return Transfer(distance=((bits != 0) == when_set) * distance)

    return run


@FAMILY.runs(r"s_(getpc|setpc|swappc|call)_b64")
def _call(instruction: Instruction, mode: int) -> Step:
    link = writer(instruction.destinations[0]) if instruction.destinations else None
    if not instruction.sources:
        return _always(Transfer(distance=4 * instruction["imm"], link=link))
    target = reader(instruction.sources[0], for_lanes=False)
    return lambda waves: Transfer(address=target(waves), link=link)


@FAMILY.runs(r"s_barrier.*")
def _barrier(instruction: Instruction, mode: int) -> Step:
    """RDNA4 splits it in two."""
    if instruction.name == "s_barrier":
        return _always(Transfer(signals=True, waits=True))
    signals = instruction.name == "s_barrier_signal"
    number = str(instruction.sources[0] if signals else instruction["imm"])
    if number != str(_WORKGROUP_BARRIER):
        raise Unjudged("the emulator knows only the workgroup's barrier")
    return _always(Transfer(signals=signals, waits=not signals))


def _with_field(mode: int, lowest: int, size: int, values: Array) -> Transfer:
    mask = ((1 << size) - 1) << lowest & 0xFFFFFFFF
    return Transfer(mode=mode & ~mask | values.astype(np.int64) << lowest & mask)


@FAMILY.runs(r"s_(round|denorm)_mode")
def _set_float_mode(instruction: Instruction, mode: int) -> Step:
    lowest = 4 * ("denorm" in instruction.name)
    return _always(_with_field(mode, lowest, 4, np.array([instruction["imm"]])))


@FAMILY.runs(r"s_[gs]etreg_.*")
def _hardware_register(instruction: Instruction, mode: int) -> Step:
    place = instruction["imm"]
    number, lowest, size = place & 63, place >> 6 & 31, (place >> 11 & 31) + 1
    if instruction.destinations and number in (_MODE, _CYCLES, _CYCLES_HIGH):
        write = writer(instruction.destinations[0])

        def get(waves: Waves) -> None:
            value = {_MODE: mode, _CYCLES: waves.clock, _CYCLES_HIGH: waves.clock >> 32}[number]
            write(waves, np.array([value >> lowest & ((1 << size) - 1)]))

        return get
    if number != _MODE:
        raise Unjudged(f"the emulator does not have hardware register {number}")
    if not instruction.sources:
        return _always(_with_field(mode, lowest, size, np.array([instruction["literal"]])))
    read = reader(instruction.sources[0], for_lanes=False)
    return lambda waves: _with_field(mode, lowest, size, read(waves))


@FAMILY.runs(r"s_sendmsg.*")
def _message(instruction: Instruction, mode: int) -> Step:
    number = instruction["src0" if instruction.destinations else "imm"]
    if instruction.destinations and number == _GET_REAL_TIME:
        write = writer(instruction.destinations[0])
        return lambda waves: write(waves, np.array([waves.clock]))
    if instruction.destinations or number != _RELEASE_VGPRS:
        raise Unjudged(f"the emulator does not know message {number}")
    return do_nothing
