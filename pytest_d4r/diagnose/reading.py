"""Reads two traces side by side, for results that differ although their operands agree.

Such a result is legal, or it is a clue to the fault. What differs only because an operand does is
neither, so a fault is named once, and not at every instruction that inherits it.
"""

import re
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from pytest_d4r.devices.cpu.instructions.warps import shuffle_mode, source_lane
from pytest_d4r.diagnose.legality import broken_chains, rule_on
from pytest_d4r.diagnose.probes import REFERENCE, SUSPECT, TRANSFERS_CONTROL, Freedom, Probe
from pytest_d4r.diagnose.tracer import WARP_LANES, Executions, Records, TracedSpan
from pytest_d4r.model import Array
from pytest_d4r.ptx.syntax import (
    Address,
    Instruction,
    Name,
    Operand,
    family,
    register_type,
    split_operands,
)

NO_IMAGE = -1
_ACROSS_A_WARP = {"shfl", "vote", "match", "redux", "mma", "wmma", "movmatrix"}
_TAKES_AN_IMAGE = {"tex", "tld4", "txq", "sust", "suld", "suq"}
_TAKES_AN_ADDRESS = {"ld", "ldu", "ldmatrix", "st", "atom", "red"}
_DEPENDS_ON_AN_ADDRESS = {"cvta", "isspacep", "createpolicy", "alloca", "stacksave"}
# These read more than their operands: memory, a carry flag or the state of other threads.
_READS_MORE = re.compile(r"(ld|ldu|ldmatrix|atom|suld|bar|barrier|addc|subc|madc)\.")
# These give what the schedule or a private layout decides, so no result of theirs is wrong.
_UP_TO_THE_DEVICE = re.compile(r"(activemask|mbarrier|wmma\.load)\.")
# The special registers that hold the same value in every run.
_STABLE = re.compile(r"%(n?tid|n?ctaid|laneid|lanemask_\w+|dynamic_smem_size)\b")
_ADDITIVE = re.compile(r"(add|sub|mad\.lo|mad\.wide)\.[su](32|64)")
_INTEGER_DIVISION = re.compile(r"(div|rem)\.[su]\d+")


class Clue(IntEnum):
    """Why an instruction is suspected, strongest first.

    A weaker kind counts only if no stronger one is found anywhere.
    """

    RESULT = 0  # everything that the result depends on agrees
    EDITED = 1  # the text differs, it ran, and it has no result to compare
    BRANCH = 2  # its condition agrees, and the sides go different ways
    STORE = 3  # its address holds something else afterwards
    READ = 4  # it also reads memory or other state, which was not traced
    SURFACE_STORE = 5  # it ran, and wrote to a surface that differs


@dataclass(frozen=True)
class Culprit:
    """One execution of an instruction. The records have a row for each lane that took part."""

    clue: Clue
    thread: int  # counted over the grid
    order: tuple[int, int]  # its span, and its step in the thread: a cause is before its effects
    reference: Records
    suspect: Records
    lane: int  # the row that differs
    image: int  # the number of the texture or surface that it names, with the textures first
    slack: float  # how far from the reference's a legal result could be

    @property
    def probe(self) -> Probe:
        return self.reference.probe


def is_across_a_warp(instruction: Instruction) -> bool:
    return family(instruction) in _ACROSS_A_WARP


def is_up_to_the_device(instruction: Instruction) -> bool:
    return bool(_UP_TO_THE_DEVICE.match(instruction.opcode))


def is_integer_division(instruction: Instruction) -> bool:
    return bool(_INTEGER_DIVISION.fullmatch(instruction.opcode))


def is_unstable(instruction: Instruction, operand: Operand) -> bool:
    """An address, or a special register that differs from run to run."""
    is_register = register_type(instruction, operand)
    return isinstance(operand, Name) and not is_register and not _STABLE.match(operand.text)


@dataclass
class Reading:
    """Of one span."""

    culprits: list[Culprit] = field(default_factory=list)  # one for each probe at most
    freedoms: set[Freedom] = field(default_factory=set)  # that the suspect has used legally
    doubts: list[Instruction] = field(default_factory=list)  # whose results we cannot judge
    # The places of the records that the reference was fed, and that are not shown to be legal.
    unproven: list[Array] = field(default_factory=list)


def read_span(span: TracedSpan, differing_images: set[int]) -> Reading:
    reading = Reading()
    if (unread := span.fed_past_the_stops()).size:
        reading.unproven.append(unread)
    chains = broken_chains(span)
    for executions in span.executions:
        _Examination(executions, reading).run(differing_images, chains.get(executions.probe))
    return reading


class _Examination:
    """Of one probe. Each array has an element for each execution."""

    def __init__(self, executions: Executions, reading: Reading) -> None:
        self._executions = executions
        self._reading = reading
        self._probe = executions.probe
        self._instruction = executions.probe.instruction
        self._reference, self._suspect = executions.records
        self._images = np.full(len(executions.threads), NO_IMAGE)
        self._slack = np.zeros(len(executions.threads))

    def run(self, differing_images: set[int], broken: Array | None) -> None:
        probe = self._probe
        clue = _clue(probe)
        differs = self._differs(clue)
        if probe.freedom is Freedom.ATOMIC_ORDER:  # the reference took over what the suspect found
            self._distrust(~self._operands_agree() & self._reference.ran)
            differs[:] = False
            if broken is not None:
                self._reading.freedoms.add(Freedom.ATOMIC_ORDER)
                differs[broken] = True
        if not differs.any():
            return
        if is_up_to_the_device(self._instruction):
            self._reading.doubts.append(self._instruction)
        if clue is None:
            self._distrust(differs)
            return
        agree = self._operands_agree()
        blamed = differs & agree & ~self._is_undefined()
        if clue is Clue.SURFACE_STORE:
            blamed &= np.isin(self._images, list(differing_images))
        is_legal = np.zeros_like(blamed)
        if probe.freedom not in (None, Freedom.ATOMIC_ORDER) and blamed.any():
            is_legal, blamed = self._rule_on(blamed)
        self._distrust(differs & ~is_legal & (agree | (not probe.checks_its_feed)))
        if blamed.any():
            rows = np.flatnonzero(blamed)
            earliest = int(rows[self._executions.steps[rows].argmin()])
            self._reading.culprits.append(self._culprit(clue, earliest))

    def _distrust(self, rows: Array) -> None:
        places = self._executions.places[rows]
        if self._probe.freedom and (fed := places[self._executions.span.feed[places] != 0]).size:
            self._reading.unproven.append(fed)

    def _differs(self, clue: Clue | None) -> Array:
        """The executions in which it ran, and gave another result if it has one."""
        reference, suspect = self._reference, self._suspect
        executions = self._executions
        if clue is Clue.BRANCH:
            is_last = (
                executions.span.stops[executions.threads] == executions.places + self._probe.words
            )
            parts: Array = is_last & (reference.ran == suspect.ran)
            return parts & (not executions.span.is_cut_short)
        # An edit may be to the guard, so for an edited instruction one side is enough.
        if self._probe.is_edited:
            differs: Array = reference.ran | suspect.ran
        else:
            differs = reference.ran & suspect.ran
        if self._probe.results:
            differs &= (reference.results != suspect.results).any(axis=1)
        return differs

    def _operands_agree(self) -> Array:
        probe = self._probe
        count = len(probe.operands)
        own = [self._reference.column(n) for n in range(count)]
        other = [self._suspect.column(n) for n in range(count)]
        equal = [first == second for first, second in zip(own, other, strict=True)]
        # Handles and addresses, which come first, differ between two right runs.
        name = family(self._instruction)
        base = next(
            (each.base for each in self._instruction.operands if type(each) is Address), None
        )
        is_first = bool(base and count and probe.operands[0].name == base.text)
        if name in _TAKES_AN_IMAGE and base:
            self._find_images(base, (own[0], other[0]) if is_first else None)
            if is_first:
                equal[0] |= self._images != NO_IMAGE
        elif name in _TAKES_AN_ADDRESS and is_first:
            equal[0][:] = True
        agree: Array = np.logical_and.reduce([np.ones(len(self._images), bool), *equal])
        if not probe.is_edited and _ADDITIVE.fullmatch(probe.opcode):
            agree |= self._moves_otherwise([a - b for a, b in zip(own, other, strict=True)])
        if is_across_a_warp(self._instruction):  # each result depends on every lane's operands
            meetings = self._executions.meetings
            agree = ~np.isin(meetings, meetings[~agree]) & self._are_whole_meetings()
        return agree

    def _find_images(self, base: Name, handles: tuple[Array, Array] | None) -> None:
        span = self._executions.span
        launch = span.tracer.launch
        for number, image in enumerate(launch.textures + launch.surfaces):
            if handles:
                own, other = (span.directory(side)[number] for side in (REFERENCE, SUSPECT))
                self._images[(handles[REFERENCE] == own) & (handles[SUSPECT] == other)] = number
            elif image.reference == base.text:
                self._images[:] = number

    def _moves_otherwise(self, shifts: list[Array]) -> Array:
        """Addresses differ between runs, but a sum must differ by as much as its address does.

        A shift is the reference's value less the suspect's.
        """
        probe = self._probe
        _, read = split_operands(self._instruction)
        terms = [operand.text if isinstance(operand, Name) else "" for operand in read]
        added = {"add": terms, "sub": terms[:1], "mad": terms[2:]}[family(self._instruction)]
        sum_shift = self._reference.column(len(shifts)) - self._suspect.column(len(shifts))
        mask = np.uint64(2 ** (32 * probe.results[0].words) - 1)
        differing_operands = np.count_nonzero(shifts, axis=0)
        is_wrong = np.zeros(len(sum_shift), bool)
        for register, shift in zip(probe.operands, shifts, strict=True):
            if register.name in added and terms.count(register.name) == 1:
                differs_alone = (shift != 0) & (differing_operands == 1)
                is_wrong |= differs_alone & ((sum_shift - shift) & mask != 0)
        return is_wrong

    def _are_whole_meetings(self) -> Array:
        """False where a lane may have taken part after its records stopped."""
        executions = self._executions
        span = executions.span
        has_stopped = span.stops >= 0
        warps = span.warp_of(np.arange(len(has_stopped)))
        stopped = np.bincount(warps, has_stopped)[warps[executions.threads]]
        _, meetings = np.unique(executions.meetings, return_inverse=True)
        present = np.bincount(meetings, has_stopped[executions.threads])[meetings]
        are_whole: Array = present == stopped
        return are_whole

    def _is_undefined(self) -> Array:
        """A quotient by zero can be anything, as can a shuffle from a lane that takes no part."""
        instruction = self._instruction
        never = np.zeros(len(self._images), bool)
        if self._probe.is_edited:
            return never
        if is_integer_division(instruction):
            divisors = self._reference.value(instruction.operands[-1], "u64")
            return never if divisors is None else divisors == 0
        if family(instruction) != "shfl":
            return never
        known = [self._reference.value(each, "u32") for each in instruction.operands[2:]]
        values = [each.astype(np.int64) for each in known if each is not None]
        if len(values) < len(known):
            return never
        distance, bounds, *members = values
        lanes = self._executions.lanes
        source, _ = source_lane(shuffle_mode(instruction), lanes, distance=distance, bounds=bounds)
        firsts = self._executions.meetings * WARP_LANES
        is_absent: Array = ~np.isin(firsts + source, (firsts + lanes)[self._reference.ran])
        return is_absent | (members[0] >> source & 1 == 0) if members else is_absent

    def _rule_on(self, open_rows: Array) -> tuple[Array, Array]:
        """Of those executions, the legal ones and the wrong ones."""
        probe = self._probe
        rows = np.flatnonzero(open_rows)
        launch = self._executions.span.tracer.launch
        reference, suspect = self._reference.take(rows), self._suspect.take(rows)
        is_legal = np.zeros_like(open_rows)
        if not (ruling := rule_on(launch, reference, suspect, self._images[rows])):
            self._reading.doubts.append(self._instruction)
            return is_legal, is_legal
        is_legal[rows], self._slack[rows] = ruling
        if is_legal.any() and probe.freedom:
            self._reading.freedoms.add(probe.freedom)
        return is_legal, open_rows & ~is_legal

    def _culprit(self, clue: Clue, row: int) -> Culprit:
        executions = self._executions
        span = executions.span
        rows = np.array([row])
        if is_across_a_warp(self._instruction):
            rows = np.flatnonzero(executions.meetings == executions.meetings[row])
            rows = rows[np.argsort(executions.threads[rows])]
        return Culprit(
            clue=clue,
            thread=span.first * span.block_threads + int(executions.threads[row]),
            order=(span.first, int(executions.steps[row])),
            reference=self._reference.take(rows),
            suspect=self._suspect.take(rows),
            lane=rows.tolist().index(row),
            image=int(self._images[row]),
            slack=float(self._slack[rows].max()),
        )


def _clue(probe: Probe) -> Clue | None:
    """What a difference at this probe would show. None if two right runs may differ there."""
    instruction = probe.instruction
    if probe.is_edited and not probe.results:
        return Clue.EDITED
    if family(instruction) in TRANSFERS_CONTROL:
        return Clue.BRANCH
    if family(instruction) == "sust":
        return Clue.SURFACE_STORE
    if probe.reads_back:
        return Clue.STORE
    if probe.freedom is Freedom.ATOMIC_ORDER:
        return Clue.READ
    _, read = split_operands(instruction)
    reads_more = _READS_MORE.match(instruction.opcode)
    if family(instruction) in _TAKES_AN_IMAGE:
        read = read[1:]  # a texture reference is the same image in every run
    varies = (
        not probe.results
        or is_up_to_the_device(instruction)
        or family(instruction) in _DEPENDS_ON_AN_ADDRESS
        or any(is_unstable(instruction, operand) for operand in read)
    )
    if probe.is_edited and (reads_more or varies):
        return Clue.EDITED
    if reads_more and probe.results:
        may_be_address = probe.results[0].type == "b64" and not probe.float_result
        return None if may_be_address else Clue.READ
    return None if varies else Clue.RESULT
