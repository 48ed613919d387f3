"""`mbarrier`. The ISA keeps the object opaque, so its 64 bits are laid out for our convenience.

From the top, they are the phase, a bit that is always set, the bytes in flight, the arrivals that a
phase takes, and the arrivals still to come. An arrival's token is the object as it was before.

Other bytes could pass for such an object, so `Memory.mbarriers` keeps a copy of each true one.
"""

from typing import NamedTuple

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.instructions.atomics import change
from pytest_d4r.devices.cpu.instructions.moves import take_hints, take_space, wait_for_copies
from pytest_d4r.devices.cpu.lanes import LaneFault
from pytest_d4r.devices.cpu.memory import Place
from pytest_d4r.devices.cpu.rules import DTYPES, Decoder, Opcode, Rule, RuleKind
from pytest_d4r.model import Array
from pytest_d4r.support.text import counted

_COUNT = (1 << 20) - 1
_EXPECTED_SHIFT = 20
_BYTES_SHIFT = 40
_BYTES = ((1 << 22) - 1) << _BYTES_SHIFT
_VALID = 1 << 62
_PHASE_SHIFT = 63
_NONE = np.zeros(1, np.uint32)
_ONE = np.ones(1, np.uint32)


class _Objects(NamedTuple):
    """The mbarrier that each lane names."""

    words: Array  # all of shared memory
    copies: Array
    indices: Array

    def keep_copies(self) -> None:
        self.copies[self.indices] = self.words[self.indices]


def _locate(lanes: Lanes, place: Place) -> _Objects:
    memory = lanes.memory
    accesses = list(memory.reach(lanes, place, size=8, verb="load"))
    for positions, region, _ in accesses:
        if not region.is_shared:
            lane = int(lanes.ids[positions][0])
            raise LaneFault(lane, f"an mbarrier must lie in shared memory, not in {region.name}")
    ((_, region, indices),) = accesses
    words = region.data.view(np.uint64)
    if memory.mbarriers is None:
        memory.mbarriers = np.zeros(len(words), np.uint64)
    return _Objects(words, memory.mbarriers, indices)


def _existing(lanes: Lanes, place: Place) -> _Objects:
    objects = _locate(lanes, place)
    copies = objects.copies[objects.indices]
    for bad, reason in (
        (copies == 0, "mbarrier.init has not set one up there, or mbarrier.inval has ended it"),
        (copies != objects.words[objects.indices], "another instruction has overwritten it"),
    ):
        if bad.any():
            byte = 8 * objects.indices[bad][0] % lanes.memory.shared.stride
            raise lanes.fault(bad, f"byte {byte:,} of shared memory holds no mbarrier: {reason}")
    return objects


def _advanced(old: Array, arrivals: Array, drops: Array, added_bytes: Array) -> Array:
    pending = (old - arrivals) & _COUNT
    expected = ((old >> _EXPECTED_SHIFT) - drops) & _COUNT
    in_flight = (old + (added_bytes.astype(np.uint64) << _BYTES_SHIFT)) & _BYTES
    completes = (pending == 0) & (in_flight == 0)
    phase = ((old >> _PHASE_SHIFT) ^ completes) << _PHASE_SHIFT
    pending = np.where(completes, expected, pending)
    new: Array = phase | _VALID | in_flight | (expected << _EXPECTED_SHIFT) | pending
    return new


def _update(
    lanes: Lanes,
    place: Place,
    *,
    arrivals: Array = _NONE,
    drops: Array = _NONE,
    added_bytes: Array = _NONE,
) -> Array:
    objects = _existing(lanes, place)
    values = arrivals, drops, added_bytes
    seen = change(lanes, place, dtype=DTYPES["b64"], update_in=lambda _: _advanced, values=values)
    objects.keep_copies()
    pending = seen & _COUNT
    if (bad := arrivals > pending).any():
        raise lanes.fault(
            bad,
            f"it counts {counted(int(lanes.spread(arrivals)[bad][0]), 'arrival')} at an mbarrier "
            f"whose phase has {pending[bad][0]:,} to come",
        )
    return seen


def _initialize(lanes: Lanes, place: Place, count: Array) -> None:
    if (bad := (count == 0) | (count > _COUNT)).any():
        raise lanes.fault(bad, f"an mbarrier counts 1 to {_COUNT:,} arrivals, not {count[bad][0]}")
    wide = count.astype(np.uint64)
    objects = _locate(lanes, place)
    lanes.memory.store(lanes, place, [_VALID | (wide << _EXPECTED_SHIFT) | wide])
    objects.keep_copies()


def _invalidate(lanes: Lanes, place: Place) -> None:
    objects = _existing(lanes, place)
    objects.copies[objects.indices] = 0


def _arrive(op: Opcode, address: str, *, drops: bool) -> Rule:
    must_not_complete = op.take("noComplete")
    expects_bytes = op.take("expect_tx")

    def run(lanes: Lanes, place: Place, amount: Array = _ONE) -> Array:
        arrivals = _ONE if expects_bytes else amount
        token = _update(
            lanes,
            place,
            arrivals=arrivals,
            drops=arrivals if drops else _NONE,
            added_bytes=amount if expects_bytes else _NONE,
        )
        if must_not_complete:
            completes = ((token & _COUNT) == arrivals) & ((token & _BYTES) == 0)
            if completes.any():
                raise lanes.fault(completes, "it is .noComplete, and completes the phase")
        return token

    operands = f"{address} u32" if len(op.shapes) == 3 else address
    return Rule("b64", operands, run, RuleKind.POLL)


def _wait(op: Opcode, address: str) -> Rule:
    """It never suspends the thread, as the ISA allows."""
    by_parity = op.take("parity")

    def run(lanes: Lanes, place: Place, awaited: Array, *_: Array) -> Array:
        _existing(lanes, place)
        current = lanes.memory.load(lanes, place, DTYPES["b64"])[:, 0] >> _PHASE_SHIFT
        phase = awaited & 1 if by_parity else awaited >> _PHASE_SHIFT
        is_over: Array = current != phase
        if races := lanes.memory.races:
            races.ordering.acquire(lanes.ids[lanes.spread(is_over)], before=races.ordering.now)
        return is_over

    operands = [address, "u32" if by_parity else "b64"]
    if len(op.shapes) == 4:
        operands.append("u32")  # a time limit
    return Rule("pred", " ".join(operands), run, RuleKind.POLL)


def _mbarrier(op: Opcode) -> Rule:
    op.choose(("b64",))
    take_hints(op)
    address = f"[{take_space(op)}]"
    if op.take("pending_count"):
        return Rule("u32", "b64", lambda token: (token & _COUNT).astype(np.uint32))
    if arrival := op.choose(("arrive", "arrive_drop"), ""):
        return _arrive(op, address, drops=arrival == "arrive_drop")
    if op.choose(("test_wait", "try_wait"), ""):
        return _wait(op, address)
    action = op.choose(("init", "inval", "expect_tx", "complete_tx"))
    if action == "inval":
        return Rule("", address, _invalidate, RuleKind.LANES)

    def count_bytes(lanes: Lanes, place: Place, count: Array) -> None:
        _update(lanes, place, added_bytes=count if action == "expect_tx" else -count)

    return Rule(
        "", f"{address} u32", _initialize if action == "init" else count_bytes, RuleKind.LANES
    )


def arrive_after_copies(op: Opcode) -> Rule:
    """`cp.async.mbarrier.arrive`. Without `.noinc` it adds the very arrival that it then makes."""
    for modifier in ("async", "mbarrier", "arrive", "b64"):
        op.choose((modifier,))
    arrivals = _ONE if op.take("noinc") else _NONE

    def run(lanes: Lanes, place: Place) -> None:
        wait_for_copies(lanes)  # the arrival follows them, and other threads wait for the arrival
        _update(lanes, place, arrivals=arrivals)

    return Rule("", f"[{take_space(op)}]", run, RuleKind.LANES)


DECODERS: dict[str, Decoder] = {"mbarrier": _mbarrier}
