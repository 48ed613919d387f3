"""Reads two traces side by side, for instructions whose results differ though operands agree.

The arrays here have one row for each thread that is at the instruction in question.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pytest_d4r.bisect.shuffles import reads_an_absent_lane
from pytest_d4r.bisect.tracing import Trace, TracedBlocks
from pytest_d4r.devices.cpu.rules import literal
from pytest_d4r.model import ELEMENTS, Array, Element
from pytest_d4r.ptx.bounds import OF_AN_ANGLE, bound_of, wider_bounds
from pytest_d4r.ptx.probes import Probe, Register
from pytest_d4r.ptx.syntax import (
    Name,
    Number,
    Operand,
    family,
    register_type,
    split_operands,
    types_in,
)

WARP_LANES = 32
_MOST_WARPS_IN_A_BLOCK = 32
_NO_IMAGE = -1
_ACROSS_A_WARP = {"shfl", "vote", "match", "redux", "mma", "wmma", "movmatrix"}
_RESULT_TYPE_FIRST = {"cvt", "set", "mma", "tex", "tld4"}
_TAKES_AN_IMAGE = {"tex", "tld4", "txq", "sust", "suld", "suq"}
_TAKES_AN_ADDRESS = {"ld", "ldu", "ldmatrix", "st", "atom", "red"}
_DEPENDS_ON_AN_ADDRESS = {"cvta", "isspacep", "createpolicy", "alloca", "stacksave"}
_ONLY_COPIES = {"mov", "selp", "ld", "st"}
# These read more than their operands: memory, a carry flag or the state of other threads.
_READS_MORE = re.compile(
    r"(ld|ldu|ldmatrix|atom|suld|bar|barrier|addc|subc|madc|activemask|wmma\.load)\."
)
# The special registers that hold the same value in every run.
_STABLE = re.compile(r"%(n?tid|n?ctaid|laneid|lanemask_\w+|dynamic_smem_size)\b")
_ADDITIVE = re.compile(r"(add|sub|mad\.lo|mad\.wide)\.[su](32|64)")


class Clue(IntEnum):
    """Why an instruction is suspected, strongest first.

    A weaker kind counts only if no stronger one is found anywhere.
    """

    RESULT = 0  # everything that the result depends on agrees
    EDITED = 1  # the text differs, it ran, and it has no result to compare
    STORE = 2  # its address holds something else afterwards
    READ = 3  # it also reads memory or other state, which was not traced
    SURFACE_STORE = 4  # it ran, and wrote to a surface that differs


@dataclass(frozen=True)
class Suspect:
    """One execution of an instruction. Each array has a row of words for each lane in it."""

    clue: Clue
    probe: Probe
    thread: int  # counted over the grid
    operands: Array  # the good side's
    good_results: Array
    bad_results: Array
    lane: int  # the row that differs
    image: int | None  # the index of the texture or surface that it names


def is_across_a_warp(probe: Probe) -> bool:
    return family(probe.instruction) in _ACROSS_A_WARP


def values_of(words: Array, registers: tuple[Register, ...]) -> list[Array]:
    """A column of uint64 for each register."""
    columns = []
    at = 0
    for register in registers:
        column = words[:, at].astype(np.uint64)
        if register.words == 2:
            column |= words[:, at + 1].astype(np.uint64) << 32
        columns.append(column)
        at += register.words
    return columns


@dataclass(frozen=True)
class _Records:
    """What the threads of one side noted at one probe."""

    ran: Array  # whether the guard held
    operands: Array
    results: Array
    handles: Array  # of the launch's images


class _Lockstep:
    """Walks every thread through both traces. Those at the earliest instruction go first."""

    def __init__(self, blocks: TracedBlocks, block_threads: int, last_probe: int) -> None:
        self.blocks = blocks
        threads = np.arange(len(blocks.good.counts))
        block, thread = np.divmod(threads, block_threads)
        self.warps = block * _MOST_WARPS_IN_A_BLOCK + thread // WARP_LANES
        self.lanes = thread % WARP_LANES
        # Once a thread's paths part or its trace is cut, its warp's exchanges prove nothing.
        self.is_doubtful = np.zeros(self.warps[-1] + 1, bool)
        self._done = last_probe + 1
        self._ends = np.minimum(blocks.good.counts, blocks.bad.counts)
        self._positions = np.zeros(len(threads), np.int64)  # of each thread's next record
        self._upcoming = np.zeros(len(threads), np.int64)  # the number of that record's probe
        self._look_ahead(threads)

    def steps(self, probes: Mapping[int, Probe]) -> Iterator[tuple[Probe, Array]]:
        """Each probe, with the threads that are at it. They move on when the next is asked for."""
        while (number := int(self._upcoming.min())) in probes:
            threads = np.flatnonzero(self._upcoming == number)
            yield probes[number], threads
            self._positions[threads] += probes[number].words
            self._look_ahead(threads)

    def records(self, trace: Trace, probe: Probe, threads: Array) -> _Records:
        columns = self._positions[threads, None] + np.arange(1, probe.words)  # after its number
        words = trace.records[threads[:, None], columns]
        first_result = 1 + probe.operand_words
        return _Records(
            ran=words[:, 0] != 0,
            operands=words[:, 1:first_result],
            results=words[:, first_result:],
            handles=trace.handles[threads],
        )

    def _look_ahead(self, threads: Array) -> None:
        good = self.blocks.good
        bad = self.blocks.bad
        positions = self._positions[threads]
        number = good.records[threads, positions]
        is_probe = (number > 0) & (number < self._done)
        is_in_step = number == bad.records[threads, positions]
        goes_on = (positions < self._ends[threads]) & is_in_step & is_probe
        self._upcoming[threads] = np.where(goes_on, number, self._done)

        is_at_both_ends = (good.counts[threads] == positions) & (bad.counts[threads] == positions)
        has_finished = is_at_both_ends & (number == 0)
        self.is_doubtful[self.warps[threads[~goes_on & ~has_finished]]] = True


class TraceReader:
    """Finds the suspects in one launch's traces."""

    def __init__(
        self, block_threads: int, differing_images: set[int], *, pass_approximate: bool
    ) -> None:
        self._block_threads = block_threads
        self._differing_images = differing_images
        self._pass_approximate = pass_approximate
        self.passed_over = 0  # results that differ within the ISA's bounds

    def suspects(self, blocks: TracedBlocks, probes: Mapping[int, Probe]) -> Iterator[Suspect]:
        """In the order of a lockstep run, so that a cause comes before its effects."""
        walk = _Lockstep(blocks, self._block_threads, last_probe=max(probes))
        for probe, threads in walk.steps(probes):
            if suspect := self._examine(walk, probe, threads):
                yield suspect

    def _examine(self, walk: _Lockstep, probe: Probe, threads: Array) -> Suspect | None:
        clue = _clue(probe)
        if clue is None:
            return None
        good = walk.records(walk.blocks.good, probe, threads)
        bad = walk.records(walk.blocks.bad, probe, threads)
        blamed = _differ(probe, good, bad)
        if not blamed.any():
            return None

        warps = walk.warps[threads]
        agree, images = _operands_agree(probe, good, bad)
        if is_across_a_warp(probe):  # each result depends on the operands of every lane
            agree = ~np.isin(warps, warps[~agree]) & ~walk.is_doubtful[warps]
        blamed &= agree
        if family(probe.instruction) == "shfl" and not probe.is_edited:
            names = [each.name for each in probe.operands]
            blamed &= ~reads_an_absent_lane(
                probe.instruction,
                dict(zip(names, values_of(good.operands, probe.operands), strict=True)),
                threads=warps * WARP_LANES + walk.lanes[threads],
                ran=good.ran,
            )
        if clue is Clue.SURFACE_STORE:
            blamed &= np.isin(images, list(self._differing_images))
        if self._pass_approximate and not probe.is_edited and probe.results and blamed.any():
            allowed = _is_allowed(probe, good.operands, good.results, bad.results)
            self.passed_over += int((blamed & allowed).sum())
            blamed &= ~allowed
        if not blamed.any():
            return None

        first = int(blamed.argmax())
        lanes = np.array([first])
        if is_across_a_warp(probe):
            lanes = np.flatnonzero(warps == warps[first])
        return Suspect(
            clue=clue,
            probe=probe,
            thread=walk.blocks.first * self._block_threads + int(threads[first]),
            operands=good.operands[lanes],
            good_results=good.results[lanes],
            bad_results=bad.results[lanes],
            lane=first - int(lanes[0]),
            image=None if images[first] == _NO_IMAGE else int(images[first]),
        )


def _clue(probe: Probe) -> Clue | None:
    """What a difference at this probe would show. None if two right runs may differ there."""
    instruction = probe.instruction
    if not probe.results:
        return Clue.EDITED if probe.is_edited else Clue.SURFACE_STORE
    if probe.reads_back:
        return Clue.STORE
    if _READS_MORE.match(instruction.opcode):
        if probe.is_edited:
            return Clue.EDITED
        may_be_address = probe.results[0].type == "b64" and not _float_result(probe)
        return None if may_be_address else Clue.READ
    _, read = split_operands(instruction)
    if family(instruction) in _DEPENDS_ON_AN_ADDRESS or any(
        _is_unstable(probe, operand) for operand in read
    ):
        return Clue.EDITED if probe.is_edited else None
    return Clue.RESULT


def _is_unstable(probe: Probe, operand: Operand) -> bool:
    """An address, or a special register that differs from run to run."""
    is_register = register_type(probe.instruction, operand)
    return isinstance(operand, Name) and not is_register and not _STABLE.match(operand.text)


def _float_result(probe: Probe) -> Element | None:
    types = types_in(probe.instruction)
    if not types or probe.results[0].type == "pred":
        return None
    name = types[0] if family(probe.instruction) in _RESULT_TYPE_FIRST else types[-1]
    element = ELEMENTS.get(name.removesuffix("x2"))
    return element if element and element.is_float else None


def _differ(probe: Probe, good: _Records, bad: _Records) -> Array:
    """The threads in which it ran, and gave another result if it has one."""
    # An edit may be to the guard, so for an edited instruction one side is enough.
    differ: Array = (good.ran | bad.ran) if probe.is_edited else (good.ran & bad.ran)
    if probe.results:
        differ &= (good.results != bad.results).any(axis=1)
    return differ


def _operands_agree(probe: Probe, good: _Records, bad: _Records) -> tuple[Array, Array]:
    """Which threads had like operands, and which image each of them names."""
    count = len(good.ran)
    good_values = values_of(good.operands, probe.operands)
    bad_values = values_of(bad.operands, probe.operands)
    equal = [a == b for a, b in zip(good_values, bad_values, strict=True)]
    images = np.full(count, _NO_IMAGE)

    # Handles and addresses, which come first, differ between two right runs.
    name = family(probe.instruction)
    if equal and name in _TAKES_AN_IMAGE and good.handles.size:
        is_named = _is_handle(good_values[0], good) & _is_handle(bad_values[0], bad)
        equal[0] = is_named.any(axis=1)
        images = np.where(equal[0], is_named.argmax(axis=1), _NO_IMAGE)
    elif equal and name in _TAKES_AN_ADDRESS:
        equal[0] = np.ones(count, bool)

    agree = np.ones(count, bool)
    for is_equal in equal:
        agree &= is_equal
    if not probe.is_edited and _ADDITIVE.fullmatch(probe.instruction.opcode):
        shifts = [a - b for a, b in zip(good_values, bad_values, strict=True)]
        good_sum = values_of(good.results, probe.results)[0]
        bad_sum = values_of(bad.results, probe.results)[0]
        agree |= _moves_otherwise(probe, shifts, good_sum - bad_sum)
    return agree, images


def _is_handle(operand: Array, records: _Records) -> Array:
    """A column for each image of the launch: whether the operand is that image's handle."""
    matches: Array = records.handles == operand.astype(np.uint32)[:, None]
    return matches


def _moves_otherwise(probe: Probe, operand_shifts: list[Array], sum_shift: Array) -> Array:
    """Addresses differ between runs, but a sum must differ by as much as its address does.

    A shift is the good side's value less the bad side's.
    """
    _, read = split_operands(probe.instruction)
    terms = [operand.text if isinstance(operand, Name) else "" for operand in read]
    added = {"add": terms, "sub": terms[:1], "mad": terms[2:]}[family(probe.instruction)]
    result_mask = np.uint64(2 ** (32 * probe.results[0].words) - 1)
    differing_operands = np.count_nonzero(operand_shifts, axis=0)
    is_wrong = np.zeros(len(sum_shift), bool)
    for register, shift in zip(probe.operands, operand_shifts, strict=True):
        if register.name in added and terms.count(register.name) == 1:
            differs_alone = (shift != 0) & (differing_operands == 1)
            is_wrong |= differs_alone & (((sum_shift - shift) & result_mask) != 0)
    return is_wrong


def _is_allowed(probe: Probe, operands: Array, good_words: Array, bad_words: Array) -> Array:
    """Inside the ISA's bound, or NaNs that differ only in their payloads."""
    element = _float_result(probe)
    if not element or family(probe.instruction) in _ONLY_COPIES:
        return np.zeros(len(good_words), bool)
    good_bits = np.ascontiguousarray(good_words).view(element.bits)
    bad_bits = np.ascontiguousarray(bad_words).view(element.bits)
    with np.errstate(all="ignore"):
        good = element.values(good_bits)
        bad = element.values(bad_bits)
        allowed = (good_bits == bad_bits) | (np.isnan(good) & np.isnan(bad))
        if bound := bound_of(probe.instruction.opcode):
            steps = element.steps(good_bits, bad_bits)
            error = np.abs(good - bad)
            allowed |= bound.covers(error, np.abs(good), steps)
            if family(probe.instruction) in OF_AN_ANGLE:
                for applies, wider in wider_bounds(_angles(probe, operands)):
                    allowed |= applies & wider.covers(error, np.abs(good), steps)
    everywhere: Array = allowed.all(axis=1)
    return everywhere


def _angles(probe: Probe, operands: Array) -> Array:
    """What a sine or a cosine was taken of, as a column. A literal is not in the trace."""
    angle = probe.instruction.operands[-1]
    if isinstance(angle, Number):
        operands = np.array([[literal(angle, "f32")]], np.uint32)
    return operands[:, :1].view(np.float32)
