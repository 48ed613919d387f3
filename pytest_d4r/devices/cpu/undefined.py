"""For the race check: follows the values that shuffles read from lanes which take no part.

A kernel may fetch such a value and discard it, as a reduction over a part of a warp does:

    v = __shfl_down_sync(mask, x, d);
    if (lane + d < n) x += v;

So each register has a mark for each lane. It is zero where the value is defined, and otherwise
names the shuffle that the value comes from. Arithmetic and shuffles pass marks on to their
results. Any other read of a marked value is a finding: a store, an address, a guard, a vote, an
argument or a result of a call. So in a launch that passes, nothing but registers depends on one.
"""

from functools import partial, reduce
from typing import Any

import numpy as np

from pytest_d4r.devices.cpu.batch import SLOT_STEP, Lanes, Reader, Writer
from pytest_d4r.devices.cpu.binding import Binder, Bound
from pytest_d4r.devices.cpu.instructions.warps import shuffle_mode, source_lane
from pytest_d4r.devices.cpu.lanes import WARP, WHOLE_WARP, Race
from pytest_d4r.devices.cpu.rules import DTYPES, Operation, Rule, RuleKind, select
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import Instruction, Name, Operand, Pair, family

# A mark is the shuffle's line times WARP, plus the lane that it read.
_UNMARKED = np.zeros(1, np.uint32)
# The value with which one operand alone decides the result.
_DECISIVE = {"and.pred": False, "or.pred": True}


def is_shuffle(instruction: Instruction) -> bool:
    return family(instruction) == "shfl"


class MarkingBinder(Binder):
    """For a function with a shuffle. It binds every use of a register, so none misses a mark."""

    _refuses_marks = True  # whether the readers that are being made do

    def reader(self, operand: Operand, kind: str) -> Reader:
        read = super().reader(operand, kind)
        if (slot := self._slot_of_marks(operand, kind)) is None:
            return read
        self.reads.append(slot)
        return partial(_read_defined, read, slot) if self._refuses_marks else read

    def writer(self, operand: Operand, kind: str) -> Writer:
        write = super().writer(operand, kind)
        if (slot := self._slot_of_marks(operand, kind)) is None:
            return write
        self.writes.append(slot)
        return partial(_write_defined, write, slot)

    def _slot_of_marks(self, operand: Operand, kind: str) -> int | None:
        """It has the register's number, negated. None unless the operand is one plain register."""
        if not (kind in DTYPES and isinstance(operand, Name) and operand.is_bare):
            return None
        if (slot := self.slot(operand.text)) is None:
            return None
        return -(slot // SLOT_STEP) * SLOT_STEP + _UNMARKED.itemsize

    def bind(
        self, rule: Rule, instruction: Instruction, operands: tuple[Operand, ...], kinds: list[str]
    ) -> Bound:
        """A rule that passes marks on takes them before its operands, and gives them first."""
        shuffles = is_shuffle(instruction)
        if not (shuffles or (rule.kind is RuleKind.PURE and rule.result)):
            return super().bind(rule, instruction, operands, kinds)
        target, *sources = operands
        # Of a shuffle, only the value that is passed may be undefined.
        count = 1 if shuffles else len(sources)
        marked = list(map(self._marked_reader, sources[:count], kinds))
        readers = [read_marks for read_marks, _ in marked]
        readers += [read for _, read in marked]
        readers += map(self.reader, sources[count:], kinds[count:])

        first_write = len(self.writes)
        write = self.writer(target, rule.result)
        slots = _of_marks(self.writes[first_write:])
        if shuffles:
            function = partial(_shuffle, rule.function, shuffle_mode(instruction))
            # Lanes can meet at different copies of a shuffle, so the line is an operand.
            line = np.array([instruction.line], np.uint32)
            readers.insert(0, lambda _: line)
            slots = [slot for slot in slots if slot != self._slot_of_predicate(target)]
        elif family(instruction) == "selp":
            function = partial(_select, rule.function)
        elif instruction.opcode in _DECISIVE:
            function = partial(_decide, rule.function, _DECISIVE[instruction.opcode])
        else:
            function = partial(_compute, rule.function)
        return Bound(rule._replace(function=function), readers, partial(_write, write, slots))

    def _slot_of_predicate(self, target: Operand) -> int | None:
        """That of a shuffle's second result, which is always defined."""
        return self._slot_of_marks(target.second, "pred") if isinstance(target, Pair) else None

    def _marked_reader(self, operand: Operand, kind: str) -> tuple[Reader, Reader]:
        """One for the operand's marks, and one for its value, defined or not."""
        first_read = len(self.reads)
        self._refuses_marks = False
        try:
            read = self.reader(operand, kind)
        finally:
            self._refuses_marks = True
        return partial(_read_marks, _of_marks(self.reads[first_read:])), read


def _of_marks(slots: list[int]) -> list[int]:
    return [slot for slot in slots if slot < 0]


def _joined(marks: list[Array]) -> Array:
    """For each lane, one of its marks."""
    present = [each for each in marks if np.count_nonzero(each)]
    return reduce(np.maximum, present) if present else _UNMARKED


def _read_marks(slots: list[int], lanes: Lanes) -> Array:
    return _joined([lanes[slot] for slot in slots])


def _read_defined(read: Reader, slot: int, lanes: Lanes) -> Any:
    marks = lanes[slot]
    if np.count_nonzero(marks):
        first = int((marks != 0).argmax())
        line, source = divmod(int(marks[first]), WARP)
        problem = (
            f"the result is not defined: it uses a value from the shuffle at line {line}, "
            f"whose source, lane {source}, takes no part"
        )
        assert lanes.memory.races
        lanes.memory.races.report(Race(int(lanes.ids[first]), problem, kind="undefined_shuffle"))
    return read(lanes)


def _write_defined(write: Writer, slot: int, lanes: Lanes, value: Any) -> None:
    write(lanes, value)
    if np.count_nonzero(lanes[slot]):
        lanes[slot] = _UNMARKED


def _write(write: Writer, slots: list[int], lanes: Lanes, marked: tuple[Array, Any]) -> None:
    marks, value = marked
    write(lanes, value)
    if np.count_nonzero(marks):
        for slot in slots:
            lanes[slot] = marks


def _compute(function: Operation, *operands: Any) -> tuple[Array, Any]:
    count = len(operands) // 2
    return _joined(list(operands[:count])), function(*operands[count:])


def _select(
    function: Operation, of_a: Array, of_b: Array, of_choice: Array, *operands: Array
) -> tuple[Array, Array]:
    """The operand that `selp` does not choose may be anything."""
    of_chosen = select(operands[-1], of_a, of_b)
    return _joined([of_chosen, of_choice]), function(*operands)


def _decide(
    function: Operation, decisive: bool, of_a: Array, of_b: Array, *operands: Array
) -> tuple[Array, Array]:
    """As in `lane + d < n && v > x`, which compilers work out without a branch."""
    a, b = operands
    is_decided = ((of_a == 0) & (a == decisive)) | ((of_b == 0) & (b == decisive))
    return select(is_decided, _UNMARKED, _joined([of_a, of_b])), function(a, b)


def _shuffle(
    function: Operation, mode: str, lanes: Lanes, line: Array, marks: Array, *operands: Array
) -> tuple[Array, Any]:
    """A lane that takes no part gives zero here, and anything on a GPU."""
    result = function(lanes, *operands)
    _, distance, bounds, *named = operands
    members = named[0] if named else lanes.present  # as without `.sync`
    if lanes.are_whole_warps and (members == WHOLE_WARP).all() and not marks.any():
        return _UNMARKED, result
    source, _ = source_lane(mode, lanes.lane.view(np.int32), distance=distance, bounds=bounds)
    source = source.view(np.uint32)
    is_absent = (((lanes.present & members) >> source) & 1) == 0
    passed_on = lanes.by_warp(marks)[lanes.warp, source]
    return select(is_absent, line * WARP + source, passed_on), result
