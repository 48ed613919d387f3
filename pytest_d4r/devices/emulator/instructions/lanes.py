"""Instructions that move data between lanes, or between registers that M0 chooses."""

from dataclasses import replace

import numpy as np

from pytest_d4r.devices.emulator.decoder import M0, Instruction, Operand
from pytest_d4r.devices.emulator.faults import IllegalInstruction, Unjudged
from pytest_d4r.devices.emulator.instructions.rules import Family, Step
from pytest_d4r.devices.emulator.waves import Waves, reader, writer
from pytest_d4r.model import Array

FAMILY = Family()


def _by_wave(waves: Waves, values: Array) -> Array:
    return waves.per_lane(values).reshape(waves.count, waves.lanes)


def _lane_numbers(waves: Waves) -> Array:
    return np.tile(np.arange(waves.lanes, dtype=np.uint32), waves.count)


def _gather(waves: Waves, values: Array, lanes: Array) -> Array:
    """For each lane, the value of the lane that it names in its own wave."""
    firsts = np.arange(waves.count).repeat(waves.lanes) * waves.lanes
    return waves.per_lane(values).take(firsts + lanes.astype(np.intp))


def _gather_active(waves: Waves, values: Array, lanes: Array) -> Array:
    """A lane that EXEC disables gives 0."""
    return _gather(waves, values if waves.active is None else values * waves.active, lanes)


@FAMILY.runs(r"v_readfirstlane_b32")
def _read_first_lane(instruction: Instruction, mode: int) -> Step:
    read, write = reader(instruction.sources[0]), writer(instruction.destinations[0])

    def run(waves: Waves) -> None:
        first = 0 if waves.active is None else _by_wave(waves, waves.active).argmax(axis=1)
        write(waves, _by_wave(waves, read(waves))[np.arange(waves.count), first])

    return run


@FAMILY.runs(r"v_readlane_b32")
def _read_lane(instruction: Instruction, mode: int) -> Step:
    read, write = reader(instruction.sources[0]), writer(instruction.destinations[0])
    lane = reader(instruction.sources[1], for_lanes=False)

    def run(waves: Waves) -> None:
        values = _by_wave(waves, read(waves))
        write(waves, values[np.arange(waves.count), lane(waves) % waves.lanes])

    return run


@FAMILY.runs(r"v_writelane_b32")
def _write_lane(instruction: Instruction, mode: int) -> Step:
    value, lane = (reader(source, for_lanes=False) for source in instruction.sources)
    code = instruction.destinations[0].code

    def run(waves: Waves) -> None:
        values = _by_wave(waves, waves.get(code)).copy()
        values[np.arange(waves.count), lane(waves) % waves.lanes] = value(waves)
        waves.set_every_lane(code, values.ravel())

    return run


@FAMILY.runs(r"v_mbcnt_.*")
def _count_lower_lanes(instruction: Instruction, mode: int) -> Step:
    mask, added = map(reader, instruction.sources)
    write = writer(instruction.destinations[0])
    shift = 32 * ("_hi_" in instruction.name)
    lower = np.array([((1 << lane) - 1) >> shift & 0xFFFFFFFF for lane in range(64)], np.uint32)
    return lambda waves: write(
        waves, np.bitwise_count(mask(waves) & lower[_lane_numbers(waves)]) + added(waves)
    )


@FAMILY.runs(r"v_permlanex?16_.*")
def _permute_rows(instruction: Instruction, mode: int) -> Step:
    """op_sel says whether disabled lanes are read, and else whether they give 0 or stop a write."""
    read, *selectors = map(reader, instruction.sources)
    write = writer(instruction.destinations[0])
    other_row = 16 * ("x16" in instruction.name)
    fetches_inactive, reads_zero = instruction["op_sel"] & 1, instruction["op_sel"] & 2

    def run(waves: Waves) -> None:
        lane = _lane_numbers(waves)
        chosen = selectors[0](waves)
        if len(selectors) == 2:  # four bits for each lane of a row
            chosen = np.where(lane & 8, selectors[1](waves), chosen) >> 4 * (lane & 7)
        source = (lane & 48) ^ other_row | chosen & 15
        if waves.active is None or fetches_inactive:
            write(waves, _gather(waves, read(waves), source))
            return
        values = _gather_active(waves, read(waves), source)
        waves.narrow(None if reads_zero else _gather(waves, waves.active, source))
        write(waves, values)
        waves.narrow(None)

    return run


@FAMILY.runs(r"v_permlane64_b32")
def _swap_halves(instruction: Instruction, mode: int) -> Step:
    read, write = reader(instruction.sources[0]), writer(instruction.destinations[0])

    def run(waves: Waves) -> None:
        if waves.lanes == 64:
            write(waves, _gather(waves, read(waves), _lane_numbers(waves) ^ 32))

    return run


@FAMILY.runs(r"ds_b?permute_b32")
def _permute(instruction: Instruction, mode: int) -> Step:
    """Each lane names another by a byte address. RDNA3 stays within 32 lanes."""
    address, read = map(reader, instruction.sources)
    write = writer(instruction.destinations[0])

    def run(waves: Waves) -> None:
        reach = 32 if instruction.generation == 11 else waves.lanes
        lane = _lane_numbers(waves)
        other = lane // reach * reach + ((address(waves) + instruction["offset"]) >> 2) % reach
        if "bpermute" in instruction.name:
            write(waves, _gather_active(waves, read(waves), other))
            return
        senders = np.arange(len(lane)) if waves.active is None else np.flatnonzero(waves.active)
        received = np.zeros(len(lane), np.uint32)
        received[senders - lane[senders] + other[senders]] = read(waves)[senders]
        write(waves, received)

    return run


@FAMILY.runs(r"ds_swizzle_b32")
def _swizzle(instruction: Instruction, mode: int) -> Step:
    read, write = reader(instruction.sources[0]), writer(instruction.destinations[0])
    pattern, lane = instruction["offset"], np.arange(64)
    if pattern >= 0xC000:
        raise Unjudged("the emulator does not know the rotating and FFT patterns of a swizzle")
    if pattern >= 0x8000:
        source = lane & ~3 | pattern >> 2 * (lane & 3) & 3
    else:
        source = lane & 32 | ((lane & pattern | pattern >> 5) ^ pattern >> 10) & 31
    return lambda waves: write(
        waves, _gather_active(waves, read(waves), source[_lane_numbers(waves)])
    )


@FAMILY.runs(r"v_swap_b\d\d")
def _swap(instruction: Instruction, mode: int) -> Step:
    operands = instruction.destinations[0], instruction.sources[0]
    if not operands[1].is_vector:
        raise IllegalInstruction(f"{operands[1]} stands where only a vector register can")

    def run(waves: Waves) -> None:
        values = [reader(operand)(waves) for operand in operands]
        for operand, value in zip(operands, reversed(values), strict=True):
            writer(operand)(waves, value)

    return run


@FAMILY.runs(r"._movrel.*")
def _move_relative(instruction: Instruction, mode: int) -> Step:
    """M0 is added to the number of the source, the destination, or both."""
    sides = instruction.name.split("_")[1].removeprefix("movrel")

    def moved(operand: Operand, side: str, distance: int) -> Operand:
        code = operand.code + distance * (side in sides)
        if side in sides and code >= (512 if operand.is_vector else 106):
            raise Unjudged(f"M0 is {distance}, which reaches past the last register")
        return replace(operand, code=code)

    def run(waves: Waves) -> None:
        rows, distances = waves.rows, waves.per_wave(waves.get(M0))
        for distance in np.unique(distances).tolist():
            waves.select(rows[distances == distance])
            source = moved(instruction.sources[0], "s", distance)
            values = reader(source, for_lanes=instruction.name.startswith("v_"))(waves)
            writer(moved(instruction.destinations[0], "d", distance))(waves, values)
        waves.select(rows)

    return run
