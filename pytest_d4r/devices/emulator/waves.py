"""The registers of many waves, and how an instruction reads and writes them.

Waves at the same address and in the same mode run an instruction together: they are the `rows`.
A vector register is one flat array with every lane of every wave. A scalar register has an element
for each wave, or a single one while all agree, which keeps a uniform loop's counter cheap. NumPy
broadcasts that single element, as it does a constant.

No array is changed once a register holds it. A write makes a new one, so a move copies nothing,
and an instruction may write a register that it has just read.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from pytest_d4r.devices.emulator import decoder
from pytest_d4r.devices.emulator.decoder import EXEC, FIRST_VGPR, NULL, SCC, Operand
from pytest_d4r.devices.emulator.faults import IllegalInstruction, Unjudged
from pytest_d4r.devices.emulator.memory import Memory
from pytest_d4r.model import Array

# Hardware leaves what the last wave left. Zeros would hide a read of something never written.
UNSET_BYTE = 0xCD
# The upper words of the flat addresses that mean LDS and scratch. No host maps them.
SHARED_APERTURE = 0x0001_0000
PRIVATE_APERTURE = 0x0002_0000
_APERTURES = {decoder.SHARED_BASE: SHARED_APERTURE, decoder.PRIVATE_BASE: PRIVATE_APERTURE}
_REGISTERS = 512


class Waves:
    """Some workgroups of a launch. `lanes` is the size of a wave, and `mode` that of the rows."""

    def __init__(
        self,
        memory: Memory,
        groups: int,
        waves_per_group: int,
        lanes: int,
        lds_bytes: int,
        scratch_bytes: int,
    ) -> None:
        self.memory = memory
        self.waves_per_group = waves_per_group
        self.total = groups * waves_per_group
        self.lanes = lanes
        self.lds_bytes = lds_bytes
        self.scratch_bytes = scratch_bytes
        self.clock = 0
        unset = np.full(self.total * lanes, UNSET_BYTE * 0x01010101, np.uint32)
        self._registers = [unset[:1]] * FIRST_VGPR + [unset] * (_REGISTERS - FIRST_VGPR)
        self._registers[NULL] = self._registers[SCC] = np.zeros(1, np.uint32)
        self.select(np.arange(self.total))

    def select(self, rows: Array) -> None:
        self.rows = rows
        self.count = len(rows)
        self._is_whole = self.count == self.total
        self._forget("active", "_active_words", "threads")

    def _forget(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    @cached_property
    def lds(self) -> Array:
        return np.full(self.total // self.waves_per_group * self.lds_bytes, UNSET_BYTE, np.uint8)

    @cached_property
    def scratch(self) -> Array:
        return np.full(self.total * self.lanes * self.scratch_bytes, UNSET_BYTE, np.uint8)

    @cached_property
    def threads(self) -> Array:
        """The number of each lane of the rows, among all lanes."""
        numbers: Array = self.rows[:, None] * self.lanes + np.arange(self.lanes)
        return numbers.ravel()

    @cached_property
    def active(self) -> Array | None:
        """Which lanes EXEC enables, or None if it enables all."""
        words = [self.get(EXEC + at) for at in range(self.lanes // 32)]
        return None if all(word.min() == 0xFFFFFFFF for word in words) else self.get_mask(EXEC)

    @cached_property
    def _active_words(self) -> Array | None:
        return None if self.active is None else -self.active.astype(np.uint32)

    def get(self, code: int) -> Array:
        values = self._registers[code]
        if self._is_whole or len(values) == 1:
            return values
        if code < FIRST_VGPR:
            return values.take(self.rows)
        return values.reshape(self.total, self.lanes).take(self.rows, axis=0).ravel()

    def set_scalar(self, code: int, values: Array) -> None:
        if code == NULL:
            return
        if code in (EXEC, EXEC + 1):
            self._forget("active", "_active_words")
        if not self._is_whole:
            merged = np.empty(self.total, np.uint32)
            merged[:] = self._registers[code]
            merged[self.rows] = values
            values = merged
        self._registers[code] = values

    def set_vector(self, code: int, values: Array) -> None:
        """In the lanes that EXEC enables."""
        if (kept := self._active_words) is not None:
            old = self.get(code)
            values = old ^ ((old ^ values) & kept)  # several times faster than np.where
        self.set_every_lane(code, values)

    def set_every_lane(self, code: int, values: Array) -> None:
        values = self.per_lane(values)
        if not self._is_whole:
            merged = self._registers[code].reshape(self.total, self.lanes).copy()
            merged[self.rows] = values.reshape(self.count, self.lanes)
            values = merged.ravel()
        self._registers[code] = values

    def per_lane(self, values: Array) -> Array:
        """From one element for all, or one for each wave."""
        size = self.count * self.lanes
        return values if len(values) == size else values.repeat(size // len(values))

    def per_wave(self, values: Array) -> Array:
        return values if len(values) == self.count else values.repeat(self.count)

    def get_mask(self, code: int) -> Array:
        words = self.get(code)
        if self.lanes == 64 and code != NULL:
            words = join(words, self.get(code + 1))
        return self.unpack(words.astype(f"u{self.lanes // 8}", copy=False))

    def unpack(self, words: Array) -> Array:
        bits = np.unpackbits(self.per_wave(words).view(np.uint8), bitorder="little")
        return bits.view(bool)

    def set_mask(self, code: int, bits: Array) -> None:
        """Lanes that EXEC disables give 0."""
        bits = self.per_lane(bits) if self.active is None else bits & self.active
        words = np.packbits(bits, bitorder="little").view(np.uint32)
        if self.lanes == 32:
            self.set_scalar(code, words)
        elif code != NULL:
            self.set_scalar(code, words[0::2].copy())
            self.set_scalar(code + 1, words[1::2].copy())

    def narrow(self, enabled: Array | None) -> None:
        """Writes reach only the `enabled` lanes of EXEC's, until this is called with None."""
        active = self.active
        self._forget("active", "_active_words")
        if enabled is not None:
            self.__dict__["active"] = enabled if active is None else enabled & active


Reader = Callable[[Waves], Array]
Writer = Callable[[Waves, Array], None]


def join(low: Array, high: Array) -> Array:
    pairs = np.empty((max(len(low), len(high)), 2), np.uint32)
    pairs[:, 0] = low
    pairs[:, 1] = high
    return pairs.view(np.uint64).ravel()


def split(values: Array) -> tuple[Array, Array]:
    return values.astype(np.uint32), (values >> 32).astype(np.uint32)


@cache
def dtype_of(type_: str) -> np.dtype[Any]:
    """Floats and packed pairs travel as their bits."""
    return np.dtype(f"{'i' if type_.startswith('i') else 'u'}{decoder.bits_of(type_) // 8}")


def codes(operand: Operand) -> Sequence[int]:
    """The registers of an operand, from its lowest word."""
    if operand.code in (NULL, SCC):
        return [operand.code] + [NULL] * (operand.words - 1)
    last = operand.code + operand.words - 1
    if last >= (_REGISTERS if operand.is_vector else EXEC + 2):
        raise IllegalInstruction(f"{operand} runs past the last register")
    return range(operand.code, last + 1)


def reader(operand: Operand, *, for_lanes: bool = True) -> Reader:
    """Gives an element for each lane, or else for each wave, or one that stands for all."""
    if operand.is_vector and (operand.type == "mask" or not for_lanes):
        raise IllegalInstruction(f"{operand} stands where only a scalar can")
    if operand.type == "mask":
        if (constant := _constant(replace(operand, type="u64"))) is None:
            return lambda waves: waves.get_mask(operand.code)
        words: Array = constant
        return lambda waves: waves.unpack(words.astype(f"u{waves.lanes // 8}"))
    dtype = dtype_of(operand.type)
    constant = _constant(operand)
    read: Reader = _register_reader(operand, for_lanes) if constant is None else lambda _: constant
    if operand.bits == 16:
        read = _then(read, lambda words: (words >> 16 if operand.high else words).astype(np.uint16))
    sign = 1 << (operand.bits - 1)
    if operand.absolute:
        read = _then(read, lambda bits: bits & (sign - 1))
    if operand.negated:
        read = _then(read, lambda bits: bits ^ sign)
    return _then(read, lambda bits: bits.view(dtype)) if dtype.kind == "i" else read


def _then(read: Reader, change: Callable[[Array], Array]) -> Reader:
    return lambda waves: change(read(waves))


def _register_reader(operand: Operand, for_lanes: bool) -> Reader:
    low, *rest = codes(operand)

    def read(waves: Waves) -> Array:
        return join(waves.get(low), waves.get(rest[0])) if rest else waves.get(low)

    def spread(waves: Waves) -> Array:
        values = read(waves)
        return values if len(values) == 1 else values.repeat(waves.lanes)

    return spread if for_lanes and not operand.is_vector else read


def _constant(operand: Operand) -> Array | None:
    """Its one or two words, or None for a register."""
    code, type_ = operand.code, operand.type.removeprefix("pk_")
    is_wide = operand.bits == 64
    if code <= EXEC + 1 or code == SCC or operand.is_vector:
        return None
    if code in decoder.INLINE_INTEGERS:
        value = decoder.INLINE_INTEGERS[code]
    elif code in decoder.INLINE_FLOATS:
        layout = "<d" if is_wide else "<e" if type_ == "f16" else "<f"
        value = int.from_bytes(struct.pack(layout, decoder.INLINE_FLOATS[code]), "little")
        value >>= 16 * (type_ == "bf16")
    elif code == decoder.LITERAL:
        value = operand.literal
        if type_ == "f64":
            value <<= 32
        elif type_ == "i64":
            value = (value ^ 1 << 31) - (1 << 31)
    elif code in _APERTURES:
        value = _APERTURES[code] << 32  # so a 32-bit read gives 0, as on the hardware
    else:
        raise Unjudged(f"the emulator does not know the operand {code}")
    words = np.array([value % (1 << 64)], np.uint64)
    return words if is_wide else words.astype(np.uint32)


def writer(operand: Operand) -> Writer:
    """Takes integers of any type, and keeps as many of their low bits as the operand has."""
    if operand.type == "mask":
        return lambda waves, bits: waves.set_mask(operand.code, bits)
    low, *rest = codes(operand)
    put = Waves.set_vector if operand.is_vector else Waves.set_scalar

    def write_word(waves: Waves, values: Array) -> None:
        put(waves, low, values.astype(np.uint32, copy=False))

    def write_pair(waves: Waves, values: Array) -> None:
        lower, upper = split(values)
        put(waves, low, lower)
        put(waves, rest[0], upper)

    def write_half(waves: Waves, values: Array) -> None:
        words: Array = values.astype(np.uint16, copy=False).astype(np.uint32)
        if operand.high:
            words = (words << 16) | (waves.get(low) & 0xFFFF)
        elif operand.is_vector:  # a scalar register's upper half is cleared
            words = words | (waves.get(low) & 0xFFFF0000)
        put(waves, low, words)

    return {16: write_half, 32: write_word, 64: write_pair}[operand.bits]
