"""Runs a kernel: starts its waves as the hardware does, and chooses which of them go next.

A launch runs in batches of whole workgroups. Within a batch, the waves at the lowest address go
first, and stop when they reach the address of others, so waves that parted at a branch run together
again where its paths meet. Waves that keep looping give way to the rest, since they may be
waiting for one of those.

An instruction is decoded when a wave first reaches it, into a step for that wave's mode.
"""

import math
import struct
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from pytest_d4r.devices.emulator.code_object import GENERATIONS, CodeObject, Kernel
from pytest_d4r.devices.emulator.decoder import (
    EXEC,
    FIRST_TTMP,
    FIRST_VGPR,
    LONGEST,
    Instruction,
    decode,
)
from pytest_d4r.devices.emulator.faults import (
    CodeObjectError,
    EmulatorError,
    Hang,
    IllegalInstruction,
    TimeLimit,
    Unjudged,
)
from pytest_d4r.devices.emulator.floats import DX10_CLAMP, FP16_OVERFLOW, IEEE, require_host_mode
from pytest_d4r.devices.emulator.instructions import (
    accesses,
    control,
    floating,
    integers,
    lanes,
    packed,
    textures,
)
from pytest_d4r.devices.emulator.instructions.rules import Step, Transfer
from pytest_d4r.devices.emulator.memory import HOST_SERVICES
from pytest_d4r.devices.emulator.waves import PRIVATE_APERTURE, SHARED_APERTURE, Waves
from pytest_d4r.model import Array

Shape = tuple[int, int, int]

# The first with a pattern for a name runs it.
_FAMILIES = [
    each.FAMILY for each in (control, lanes, packed, integers, floating, textures, accesses)
]
_BATCH_LANES = 1 << 14  # enough to hide Python's share, and few enough to stay in the cache
_BATCH_BYTES = 1 << 28  # of LDS and scratch
_LDS_BYTES = 1 << 16
_SCRATCH_BYTES = 1 << 18  # the most that a thread can have
_TURN = 256  # jumps back, after which waves give way
_NOWHERE = 1 << 62
# Bits of a descriptor's properties. Those from 0 ask for user registers, of so many words each.
_USER_WORDS = (4, 2, 2, 2, 2, 2, 1)
_WAVE32 = 1 << 10
_DYNAMIC_STACK = 1 << 11


def dispatch(
    kernel: Kernel,
    arguments: bytes,
    grid: Shape,
    block: Shape,
    shared_bytes: int = 0,
    *,
    seconds: float | None = None,
    stack_bytes: int = 1024,
) -> None:
    """`arguments` are the explicit ones, as the kernel lays them out. `grid` counts workgroups."""
    require_host_mode()
    if kernel.code_object.target not in GENERATIONS:
        raise Unjudged(f"the emulator does not run code for {kernel.code_object.target}")
    has_stack = kernel.properties & _DYNAMIC_STACK
    scratch_bytes = kernel.private_bytes + stack_bytes * bool(has_stack)
    lds_bytes = kernel.group_bytes + shared_bytes
    if lds_bytes > _LDS_BYTES or scratch_bytes > _SCRATCH_BYTES:
        raise CodeObjectError(
            f"{kernel.name} asks for {lds_bytes:,} bytes of LDS and {scratch_bytes:,} of scratch, "
            f"and the GPU has {_LDS_BYTES:,} and {_SCRATCH_BYTES:,}"
        )
    launch = _Launch(kernel, grid, block, _aligned(lds_bytes), _aligned(scratch_bytes), seconds)
    memory = kernel.code_object.memory
    with ExitStack() as stack, np.errstate(all="ignore"):

        def place(data: bytes, name: str) -> int:
            allocation = memory.allocate(len(data), name, constant_bytes=len(data))
            stack.callback(memory.free, allocation.address)
            allocation.data[:] = np.frombuffer(data, np.uint8)
            return allocation.address

        kernarg = place(launch.argument_segment(arguments, shared_bytes), "the kernel's arguments")
        user_words = launch.user_words(
            place(launch.packet(kernarg), "the dispatch packet"), kernarg
        )
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        groups, step = math.prod(grid), launch.groups_per_batch
        for first in range(0, groups, step):
            numbers = np.arange(first, min(first + step, groups))
            _Batch(launch, launch.start(numbers, user_words), first, deadline).run()


def _aligned(size: int) -> int:
    return size + -size % 16


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel
    grid: Shape
    block: Shape
    lds_bytes: int
    scratch_bytes: int
    seconds: float | None

    @property
    def generation(self) -> int:
        return GENERATIONS[self.kernel.code_object.target]

    @property
    def lanes(self) -> int:
        return 32 if self.kernel.properties & _WAVE32 else 64

    @property
    def waves_per_group(self) -> int:
        return -(-math.prod(self.block) // self.lanes)

    @property
    def groups_per_batch(self) -> int:
        threads = self.waves_per_group * self.lanes
        size = self.lds_bytes + threads * self.scratch_bytes
        return max(min(_BATCH_LANES // threads, _BATCH_BYTES // max(size, 1)), 1)

    @property
    def mode(self) -> int:
        rsrc1 = self.kernel.rsrc1
        mode = rsrc1 >> 12 & 0xFF | FP16_OVERFLOW * (rsrc1 >> 26 & 1)
        if self.generation == 11:
            mode |= DX10_CLAMP * (rsrc1 >> 21 & 1) | IEEE * (rsrc1 >> 23 & 1)
        return mode

    def argument_segment(self, explicit: bytes, shared_bytes: int) -> bytes:
        hidden = {
            "grid_dims": 3,
            "dynamic_lds_size": shared_bytes,
            "shared_base": SHARED_APERTURE,
            "private_base": PRIVATE_APERTURE,
            "none": 0,
        }
        for axis, groups, threads in zip("xyz", self.grid, self.block, strict=True):
            hidden |= {f"block_count_{axis}": groups, f"group_size_{axis}": threads}
            hidden |= {f"remainder_{axis}": 0, f"global_offset_{axis}": 0}
        size = _aligned(self.kernel.argument_bytes)
        segment = bytearray(explicit[:size].ljust(size, b"\0"))
        for argument in self.kernel.hidden_arguments:
            value = hidden.get(argument.kind.removeprefix("hidden_"), HOST_SERVICES)
            end = argument.offset + argument.size
            segment[argument.offset : end] = value.to_bytes(8 + argument.size, "little")[:-8]
        return bytes(segment)

    def packet(self, kernarg: int) -> bytes:
        """An hsa_kernel_dispatch_packet_t, whose grid is counted in threads."""
        threads = (a * b % (1 << 32) for a, b in zip(self.grid, self.block, strict=True))
        sizes = self.scratch_bytes, self.lds_bytes
        return struct.pack("<2xH3H2x3I2I8xQ16x", 3, *self.block, *threads, *sizes, kernarg)

    def user_words(self, packet: int, kernarg: int) -> list[int]:
        values = 0, packet, HOST_SERVICES, kernarg, 0, 0, self.scratch_bytes
        return [
            value >> 32 * word & 0xFFFFFFFF
            for bit, (value, words) in enumerate(zip(values, _USER_WORDS, strict=True))
            if self.kernel.properties >> bit & 1
            for word in range(words)
        ]

    def start(self, groups: Array, user_words: list[int]) -> Waves:
        rsrc2, per_group = self.kernel.rsrc2, self.waves_per_group
        sizes = self.lanes, self.lds_bytes, self.scratch_bytes
        waves = Waves(self.kernel.code_object.memory, len(groups), per_group, *sizes)
        for code, word in enumerate(user_words):
            waves.set_scalar(code, np.array([word], np.uint32))
        ids = [each.astype(np.uint32).repeat(per_group) for each in _position(groups, self.grid)]
        is_asked = [rsrc2 >> bit & 1 for bit in (7, 8, 9)]
        wave = np.tile(np.arange(per_group, dtype=np.uint32), len(groups))
        if self.generation == 11:
            asked = [each for each, wanted in zip(ids, is_asked, strict=True) if wanted]
            asked += [per_group | wave << 20 | (wave == 0) * np.uint32(1 << 31)] * (rsrc2 >> 10 & 1)
            for code, values in enumerate(asked, rsrc2 >> 1 & 31):
                waves.set_scalar(code, values)
        else:
            waves.set_scalar(FIRST_TTMP + 7, ids[1] | (ids[2] << 16) * is_asked[2])
            waves.set_scalar(FIRST_TTMP + 8, wave << 25)
            waves.set_scalar(FIRST_TTMP + 9, ids[0])
        thread = np.arange(per_group * self.lanes, dtype=np.uint32)
        axes = _position(thread, self.block)[: (rsrc2 >> 11 & 3) + 1]
        packed_ids = np.bitwise_or.reduce([each << 10 * at for at, each in enumerate(axes)])
        waves.set_every_lane(FIRST_VGPR, np.tile(packed_ids, len(groups)))
        exists = np.tile(thread < math.prod(self.block), len(groups))
        words = np.packbits(exists, bitorder="little").view(np.uint32).reshape(waves.total, -1)
        waves.set_scalar(EXEC + 1, np.zeros(1, np.uint32))
        for code, values in enumerate(words.T, EXEC):
            waves.set_scalar(code, values.copy())
        return waves


def _position(number: Array, shape: Shape) -> tuple[Array, Array, Array]:
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


def _instruction_at(code_object: CodeObject, address: int) -> Instruction:
    code = code_object.code_at(address, LONGEST)
    if not code or address % 4:
        raise IllegalInstruction("a wave jumped out of the code")
    return decode(code, GENERATIONS[code_object.target])


def step_of(instruction: Instruction, mode: int) -> Step:
    step = next(filter(None, (family.step(instruction, mode) for family in _FAMILIES)))
    return _dual(instruction, step, mode) if instruction.second else step


def _dual(instruction: Instruction, first: Step, mode: int) -> Step:
    """Both halves read their sources before either writes."""
    assert instruction.second
    second, code = step_of(instruction.second, mode), instruction.destinations[0].code
    is_read = any(source.code == code for source in instruction.second.sources)

    def run(waves: Waves) -> None:
        before = waves.get(code) if is_read else None
        first(waves)
        if before is None:
            second(waves)
            return
        after = waves.get(code)
        waves.set_every_lane(code, before)
        second(waves)
        waves.set_every_lane(code, after)

    return run


class _Batch:
    """Each array has an element for each wave.

    A wave has `signalled` so many barriers, and may go on once every wave of its workgroup that has
    not ended has signalled as many as it has `awaited`.
    """

    def __init__(self, launch: _Launch, waves: Waves, first_group: int, deadline: float) -> None:
        self._launch = launch
        self._code_object = launch.kernel.code_object
        self._waves = waves
        self._first_group = first_group
        self._deadline = deadline
        self._addresses = np.full(waves.total, launch.kernel.entry)
        self._modes = np.full(waves.total, launch.mode)
        self._has_ended = np.zeros(waves.total, bool)
        self._has_given_way = np.zeros(waves.total, bool)
        self._signalled = np.zeros(waves.total, np.int64)
        self._awaited = np.zeros(waves.total, np.int64)
        self._jumps_back = 0
        self._address = launch.kernel.entry  # of the instruction that runs

    def run(self) -> None:
        try:
            while not self._has_ended.all():
                self._run_rows(*self._choose())
        except EmulatorError as fault:
            fault.add_place(self._place(fault.lane))
            raise

    def _choose(self) -> tuple[int, int, int]:
        """Selects rows, and gives their address, their mode and the address of the next waves."""
        per_group = self._waves.waves_per_group
        signalled = np.where(self._has_ended, _NOWHERE, self._signalled).reshape(-1, per_group)
        is_ready = ~self._has_ended & (self._awaited <= signalled.min(axis=1).repeat(per_group))
        if not is_ready.any():
            raise Hang("the waves wait at a barrier that not all of them will signal")
        if not (is_ready & ~self._has_given_way).any():
            self._has_given_way[:] = False
        addresses = np.where(is_ready & ~self._has_given_way, self._addresses, _NOWHERE)
        leader = addresses.argmin()
        address, mode = int(addresses[leader]), int(self._modes[leader])
        is_chosen = is_ready & (self._addresses == address) & (self._modes == mode)
        self._waves.select(np.flatnonzero(is_chosen))
        return address, mode, int(addresses.min(where=addresses > address, initial=_NOWHERE))

    def _run_rows(self, address: int, mode: int, limit: int) -> None:
        waves = self._waves
        steps: dict[int, tuple[Step, int]] = self._code_object.steps.setdefault(mode, {})
        while address < limit:
            self._address = address
            if address not in steps:
                instruction = _instruction_at(self._code_object, address)
                steps[address] = step_of(instruction, mode), instruction.size
            step, size = steps[address]
            transfer = step(waves)
            waves.clock += 1
            address += size
            if transfer is None:
                continue
            following = self._transfer(transfer, address)
            if following is None:
                return
            address = following
        self._addresses[waves.rows] = address

    def _transfer(self, transfer: Transfer, following: int) -> int | None:
        """The rows' next address, or None if others may be due."""
        if time.monotonic() > self._deadline:
            raise TimeLimit(f"the kernel was still running after {self._launch.seconds:g} seconds")
        rows = self._waves.rows
        target = following + transfer.distance
        if transfer.link:
            transfer.link(self._waves, np.array([following], np.uint64))
        if transfer.address is not None:
            targets = np.minimum(transfer.address, _NOWHERE - 1).astype(np.int64)
            target = int(targets[0]) if targets.min() == targets.max() else targets
        self._jumps_back += not isinstance(target, int) or target < following
        if self._jumps_back >= _TURN:
            self._jumps_back = 0
            self._has_given_way[rows] = True
        elif isinstance(target, int) and transfer.only_jumps:
            return target
        self._addresses[rows] = target
        if transfer.mode is not None:
            self._modes[rows] = transfer.mode
        self._has_ended[rows] = transfer.ends
        self._signalled[rows] += transfer.signals
        self._awaited[rows] += transfer.waits
        return None

    def _place(self, lane: int | None) -> str:
        place = f"at {self._code_object.symbol_at(self._address)}"
        with suppress(EmulatorError):
            place = f"in `{_instruction_at(self._code_object, self._address)}` {place}"
        if lane is None:
            return place
        launch = self._launch
        group, thread = divmod(self._waves.threads[lane], launch.waves_per_group * launch.lanes)
        thread_id = tuple(map(int, _position(thread, launch.block)))
        group_id = tuple(map(int, _position(group + self._first_group, launch.grid)))
        return f"{place}, thread {thread_id} of block {group_id}"
