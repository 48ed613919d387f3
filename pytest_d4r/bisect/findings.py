"""Reads two traces side by side, for instructions whose results differ though operands agree."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pytest_d4r.bisect.tracing import Window
from pytest_d4r.launch import ELEMENTS, Array, Element
from pytest_d4r.ptx.bounds import bound_of
from pytest_d4r.ptx.effects import family, register_type, split_operands, types_in
from pytest_d4r.ptx.probes import Probe, Register
from pytest_d4r.ptx.syntax import Name, Operand

_WARP = 32
_ACROSS_A_WARP = {"shfl", "vote", "match", "redux", "mma", "wmma", "movmatrix"}
_READS_MORE = re.compile(
    r"(ld|ldu|ldmatrix|atom|suld|bar|barrier|addc|subc|madc|activemask|wmma\.load)\."
)
_STABLE = re.compile(r"%(n?tid|n?ctaid|laneid|lanemask_\w+|dynamic_smem_size)\b")
_ADDITIVE = re.compile(r"(add|sub|mad\.lo|mad\.wide)\.[su](32|64)")


class Evidence(IntEnum):
    """Strongest first. Weaker kinds count only if no stronger one is found anywhere."""

    RESULT = 0  # everything that the result depends on agrees
    EDITED = 1  # the text differs, it ran, and it has no result to compare
    STORE = 2  # its address holds something else afterwards
    READ = 3  # it also reads memory or other state, which was not traced
    SURFACE_STORE = 4  # it ran, and wrote to a surface that differs


@dataclass(frozen=True)
class Finding:
    evidence: Evidence
    probe: Probe
    thread: int  # counted over the grid
    operands: Array  # the good side's words, for each lane that takes part
    results: tuple[Array, Array]
    lane: int  # which of those differs
    image: int | None  # the index of the texture or surface that it names


def is_across_a_warp(probe: Probe) -> bool:
    return family(probe.instruction) in _ACROSS_A_WARP


def float_result(probe: Probe) -> Element | None:
    types = types_in(probe.instruction)
    name = (types or [""])[
        0 if family(probe.instruction) in ("cvt", "set", "mma", "tex", "tld4") else -1
    ]
    element = ELEMENTS.get(name.removesuffix("x2"))
    return element if element and element.is_float and probe.results[0].type != "pred" else None


def values_of(words: Array, registers: tuple[Register, ...]) -> list[Array]:
    """A column of uint64 for each register."""
    columns, at = [], 0
    for register in registers:
        low = words[:, at].astype(np.uint64)
        columns.append(
            low | words[:, at + 1].astype(np.uint64) << 32 if register.words == 2 else low
        )
        at += register.words
    return columns


class Reader:
    def __init__(
        self, block_threads: int, differing_images: set[int], *, pass_approximate: bool
    ) -> None:
        self._threads, self._differing_images, self._pass_approximate = (
            block_threads,
            differing_images,
            pass_approximate,
        )
        self.passed_over = 0

    def findings(self, window: Window, probes: Mapping[int, Probe]) -> Iterator[Finding]:
        """In the order of a lockstep run: the threads at the earliest instruction go first."""
        good, bad = window.traces
        rows = np.arange(len(good.counts))
        warps = rows // self._threads * _WARP + rows % self._threads // _WARP
        position, doubtful = np.zeros(len(rows), np.int64), np.zeros(warps[-1] + 1, bool)
        ends, done = np.minimum(good.counts, bad.counts), max(probes) + 1
        upcoming = np.zeros(len(rows), np.int64)

        def look_ahead(at: Array) -> None:
            numbers = good.records[at, position[at]], bad.records[at, position[at]]
            goes_on = (
                (position[at] < ends[at]) & (numbers[0] == numbers[1]) & (numbers[0] - 1 < done - 1)
            )
            upcoming[at] = np.where(goes_on, numbers[0], done)
            # Once a thread's paths part or its trace is cut, its warp's exchanges prove nothing.
            is_whole = (
                (good.counts[at] == position[at])
                & (bad.counts[at] == position[at])
                & (numbers[0] == 0)
            )
            doubtful[warps[at[~goes_on & ~is_whole]]] = True

        look_ahead(rows)
        while (number := int(upcoming.min())) in probes:
            at, probe = np.flatnonzero(upcoming == number), probes[number]
            columns = position[at, None] + np.arange(1, probe.words)
            words = good.records[at[:, None], columns], bad.records[at[:, None], columns]
            if found := self._examine(probe, window, at, warps[at], doubtful, words):
                yield found
            position[at] += probe.words
            look_ahead(at)

    def _examine(
        self,
        probe: Probe,
        window: Window,
        at: Array,
        warps: Array,
        doubtful: Array,
        words: tuple[Array, Array],
    ) -> Finding | None:
        (ran, other_ran), split = (each[:, 0] != 0 for each in words), 1 + probe.operand_words
        operands, results = (
            [each[:, 1:split] for each in words],
            [each[:, split:] for each in words],
        )
        suspect, evidence = (
            ran | other_ran if probe.is_edited else ran & other_ran,
            _evidence(probe),
        )
        if probe.results:
            suspect &= (results[0] != results[1]).any(axis=1)
        if evidence is None or not suspect.any():
            return None
        values = [values_of(each, probe.operands) for each in operands]
        agree, images = _operands_agree(probe, window, at, values, results)
        if is_across_a_warp(probe):
            agree = ~np.isin(warps, warps[~agree]) & ~doubtful[warps]
        suspect &= agree
        if evidence is Evidence.SURFACE_STORE:
            suspect &= np.isin(images, list(self._differing_images))
        if self._pass_approximate and not probe.is_edited and probe.results and suspect.any():
            allowed = _is_allowed(probe, *results)
            self.passed_over += int((suspect & allowed).sum())
            suspect &= ~allowed
        if not suspect.any():
            return None
        first = int(suspect.argmax())
        lanes = (
            np.flatnonzero(warps == warps[first]) if is_across_a_warp(probe) else np.array([first])
        )
        thread = window.first_block * self._threads + int(at[first])
        image = int(images[first]) if images[first] >= 0 else None
        return Finding(
            evidence,
            probe,
            thread,
            operands[0][lanes],
            (results[0][lanes], results[1][lanes]),
            first - int(lanes[0]),
            image,
        )


def _is_unstable(probe: Probe, operand: Operand) -> bool:
    """An address, or a special register that differs from run to run."""
    is_register = register_type(probe.instruction, operand)
    return isinstance(operand, Name) and not is_register and not _STABLE.match(operand.text)


def _evidence(probe: Probe) -> Evidence | None:
    instruction = probe.instruction
    if not probe.results:
        return Evidence.EDITED if probe.is_edited else Evidence.SURFACE_STORE
    if probe.reads_back:
        return Evidence.STORE
    if _READS_MORE.match(instruction.opcode):
        if probe.is_edited:
            return Evidence.EDITED
        return None if probe.results[0].type == "b64" and not float_result(probe) else Evidence.READ
    makes_address = family(instruction) in ("cvta", "isspacep", "createpolicy")
    if makes_address or any(_is_unstable(probe, each) for each in split_operands(instruction)[1]):
        return Evidence.EDITED if probe.is_edited else None
    return Evidence.RESULT


def _operands_agree(
    probe: Probe, window: Window, at: Array, values: list[list[Array]], results: list[Array]
) -> tuple[Array, Array]:
    """Which lanes had like operands, and which image each of them names (or -1)."""
    agree, images = np.ones(len(at), bool), np.full(len(at), -1)
    equal = [a == b for a, b in zip(*values, strict=True)]
    name = family(probe.instruction)
    if (
        name in ("tex", "tld4", "txq", "sust", "suld", "suq")
        and equal
        and window.traces[0].handles.size
    ):
        named = [
            t.handles[at] == v[0].astype(np.uint32)[:, None]
            for t, v in zip(window.traces, values, strict=True)
        ]
        equal[0] = (both := named[0] & named[1]).any(axis=1)
        images = np.where(equal[0], both.argmax(axis=1), -1)
    elif name in ("ld", "ldu", "ldmatrix", "st", "atom", "red") and equal:
        equal[0] = agree  # an address
    for each in equal:
        agree = agree & each
    if not probe.is_edited and _ADDITIVE.fullmatch(probe.instruction.opcode):
        agree |= _moves_otherwise(probe, equal, values, results)
    return agree, images


def _moves_otherwise(
    probe: Probe, equal: list[Array], values: list[list[Array]], results: list[Array]
) -> Array:
    """Addresses differ between runs, but a sum must differ by as much as its address does."""
    terms = [
        each.text if isinstance(each, Name) else "" for each in split_operands(probe.instruction)[1]
    ]
    added = {"add": terms, "sub": terms[:1], "mad": terms[2:]}[family(probe.instruction)]
    good, bad = (values_of(each, probe.results)[0] for each in results)
    mask, wrong = np.uint64(2 ** (32 * probe.results[0].words) - 1), np.zeros(len(good), bool)
    for n, register in enumerate(probe.operands):
        if register.name in added and terms.count(register.name) == 1:
            others = np.logical_and.reduce([*equal[:n], *equal[n + 1 :], ~equal[n]])
            wrong |= others & ((good - bad - values[0][n] + values[1][n]) & mask != 0)
    return wrong


def _is_allowed(probe: Probe, good: Array, bad: Array) -> Array:
    """Inside the ISA's bound, or NaNs that differ only in their payloads."""
    element, bound = float_result(probe), bound_of(probe.instruction.opcode)
    if not element or family(probe.instruction) in ("mov", "selp", "ld", "st"):
        return np.zeros(len(good), bool)
    a, b = (np.ascontiguousarray(each).view(element.bits) for each in (good, bad))
    with np.errstate(all="ignore"):
        x, y = element.values(a), element.values(b)
        allowed = (a == b) | (np.isnan(x) & np.isnan(y))
        if bound:
            allowed |= bound.covers(np.abs(x - y), np.abs(x), element.steps(a, b))
    everywhere: Array = allowed.all(axis=1)
    return everywhere
