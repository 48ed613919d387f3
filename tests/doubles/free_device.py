"""A test double of a translator that uses every freedom of the PTX ISA, and can have a fault.

It rewrites each module and runs it on the CPU device. As with a real compiler, a choice depends on
the seed, the statement and its operands, so it survives tracing, but a product that gains a reader
may no longer be fused. As on a real GPU, the order of atomics changes from run to run.

It shares no analysis with `pytest_d4r.diagnose`, which it is there to test.
"""

import re
import zlib
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from itertools import count, product
from unittest import mock

import numpy as np

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.devices.cpu.numerics.sampling import Sampling
from pytest_d4r.devices.protocol import DeviceInfo, LoadedModule
from pytest_d4r.errors import DeviceError
from pytest_d4r.model import Module
from pytest_d4r.ptx.parser import parse
from pytest_d4r.ptx.rewrite import Editor, guard_of, reachable
from pytest_d4r.ptx.syntax import Name, family, flatten, spell, split_operands

FREEDOMS = ("fusing", "approximations", "atomics", "nans", "tensor", "filter")
_UNROUNDED = re.compile(r"(add|sub|mul)((?:\.ftz)?)\.(b?f16(?:x2)?|f32|f64)")
_MAKES_NANS = re.compile(r"(add|sub|mul|fma|div|sqrt|rsqrt|rcp|ex2|lg2)\.(?!.*sat).*f(32|64)")
_FLOAT_PRODUCT = re.compile(r"mma\..*\.(f16|f32)|wmma\.mma\..*\.(f16|f32)")
_OTHER_NAN = {"32": "0xFFC00123", "64": "0x7FF8000000000123"}


class FreeDevice:
    """`faults` maps a statement, as `ParsedModule.statement` spells it, to what is run for it.

    A module that holds one of the opcodes in `refuses` does not compile.
    """

    info = DeviceInfo("cpu", "a test double that makes random legal choices")

    def __init__(self, seed=0, *, freedoms=FREEDOMS, faults=None, refuses=()):
        self._seed = seed
        self._freedoms = freedoms
        self._faults = faults or {}
        self._refuses = refuses
        self._cpu = CpuDevice(nearest="approximations" in freedoms, cores=1)
        self._runs = count()
        self._translated = lru_cache(maxsize=8)(self._translate)

    def load(self, module, kernel):
        if any(re.search(rf"(?<![\w.]){re.escape(e)}\s", module.ptx) for e in self._refuses):
            raise DeviceError("cuModuleLoadData failed with CUDA_ERROR_UNKNOWN")
        return LoadedModule(module)

    def run(self, launch, *, surface_fill=0, timeout=0):
        self.load(launch.module, launch.kernel)
        has_atomics = "atomics" in self._freedoms and re.search(
            r"\b(atom|red)\.", launch.module.ptx
        )
        order = next(self._runs) if has_atomics else 0
        launch = replace(launch, module=self._translated(launch.module, launch.kernel, order))
        linear = _unrounded_filter if "filter" in self._freedoms else Sampling.linear
        with mock.patch.object(Sampling, "linear", linear):
            return self._cpu.run(
                launch, surface_fill=surface_fill, timeout=timeout or 60, undefined_fill=0x5C
            )

    def close(self):
        self._cpu.close()

    def _translate(self, module, kernel, order):
        parsed = parse(planted(module, kernel, self._faults))
        editor = Editor(parsed)
        for function in reachable(parsed, kernel):
            _Translation(editor, function, self._seed, self._freedoms, order).rewrite()
        return Module(editor.text(), module.origin)


def planted(module, kernel, faults):
    """A fault in a statement is also one where that statement has a guard."""
    if not faults:
        return module
    parsed = parse(module)
    editor = Editor(parsed)
    for function in reachable(parsed, kernel):
        for each in parsed.body(function).instructions:
            statement = parsed.statement(each)
            for old, new in faults.items():
                if statement in (old, guard_of(each) + old):
                    editor.splice(each.start, each.end, statement.replace(old, new))
    return Module(editor.text(), module.origin)


class _Translation:
    def __init__(self, editor, function, seed, freedoms, order):
        self._editor = editor
        self._function = function
        self._seed = seed
        self._freedoms = freedoms
        self._order = order
        self._body = editor.parsed.body(function)
        self._saved = {}  # for each product that is fused, the name of its saved factors

    def _chance(self, instruction):
        return zlib.crc32(f"{self._seed} {self._editor.parsed.statement(instruction)}".encode())

    def rewrite(self):
        fusions = self._fusions() if "fusing" in self._freedoms else {}
        for each in self._body.instructions:
            statements = fusions.get(each) or self._free(each)
            if each in self._saved:
                name, kind = self._saved[each]
                factors = map(spell, each.operands[1:])
                statements = [
                    *(f"mov.{kind} {name}{n}, {f};" for n, f in enumerate(factors)),
                    *statements,
                ]
                declaration = f".reg .{kind} {name}<3>;"
                self._editor.insert(self._function.body_span[0], declaration)
            if "nans" in self._freedoms and (match := _MAKES_NANS.fullmatch(each.opcode)):
                target, bits = spell(each.operands[0]), match[2]
                statements = statements or [self._editor.parsed.statement(each)]
                held = f", {spell(each.guard)}" if each.guard else ""
                statements += [
                    ".reg .pred free_n;",
                    f"setp.nan{'.and' * bool(held)}.f{bits} free_n, {target}, {target}{held};",
                    f"@free_n mov.b{bits} {target}, {_OTHER_NAN[bits]};",
                ]
            if statements:
                self._editor.replace(each, statements)

    def _fusions(self):
        """Each sum that is fused, with the statements for it."""
        labels = {index for scope in self._body.scopes for index in scope.labels.values()}
        instructions = self._body.instructions
        other_uses = Counter(
            name
            for each in instructions
            if family(each) not in ("add", "sub")
            for name in split_operands(each)[1]
        )
        last_writers, fusions = {}, {}
        for index, each in enumerate(instructions):
            if index in labels:
                last_writers.clear()
            match = _UNROUNDED.fullmatch(each.opcode)
            chance = self._chance(each) if match and match[1] != "mul" else 0
            for term in [chance >> 4 & 1, ~chance >> 4 & 1] if chance % 4 else ():
                operand = each.operands[1 + term]
                source = last_writers.get(operand)
                is_product = source and source.opcode == f"mul{match[2]}.{match[3]}"
                if is_product and not source.guard and not (chance & 32 and other_uses[operand]):
                    fusions[each] = self._fused(each, term, source, match)
                    break
            last_writers |= dict.fromkeys(split_operands(each)[0], each)
        return fusions

    def _fused(self, total, term, source, match):
        operation, ftz, kind = match.groups()
        register = kind if kind in ("f32", "f64") else f"b{32 if 'x2' in kind else 16}"
        name, _ = self._saved.setdefault(source, (f"free_{source.start}_", register))
        first, addend = f"{name}0", spell(total.operands[2 - term])
        statements = []
        if operation == "sub":
            statements = [f"neg.{kind} {name}2, {first if term else addend};"]
            first, addend = (f"{name}2", addend) if term else (first, f"{name}2")
        target = spell(total.operands[0])
        return [
            *statements,
            f"{guard_of(total)}fma.rn{ftz}.{kind} {target}, {first}, {name}1, {addend};",
        ]

    def _free(self, instruction):
        """The statements in its place, or none to leave it as it is."""
        opcode = instruction.opcode
        if _UNROUNDED.fullmatch(opcode) and "fusing" in self._freedoms:
            return [_spelled(instruction, opcode.replace(".", ".rn.", 1))]
        if instruction.guard:
            return []
        if re.fullmatch(r"\w+\.(approx|full)(\.ftz)?\.f32", opcode):
            return self._approximate(instruction) if "approximations" in self._freedoms else []
        if family(instruction) in ("atom", "red") and "atomics" in self._freedoms:
            return self._in_two_turns(instruction)
        if (match := _FLOAT_PRODUCT.fullmatch(opcode)) and "tensor" in self._freedoms:
            return _with_addend_last(instruction, match[1] or match[2])
        return []

    def _approximate(self, instruction):
        """The nearest value, moved by as much as leaves it inside the ISA's bound."""
        name = family(instruction)
        target = spell(instruction.operands[0])
        chance = self._chance(instruction)
        if name in ("rcp", "sqrt"):
            mode = ("rz", "rp", "rm")[chance % 3]
            directed = instruction._replace(operands=(Name("free_r"), instruction.operands[1]))
            return [
                ".reg .f32 free_r; .reg .pred free_p;",
                _spelled(directed, instruction.opcode.replace("approx", mode)),
                _spelled(instruction),
                f"testp.finite.f32 free_p, {target}; @free_p mov.f32 {target}, free_r;",
            ]
        statements = [
            ".reg .b32 free_r, free_s; .reg .pred free_p;",
            _spelled(instruction),
            f"mov.b32 free_r, {target}; mul.lo.u32 free_s, free_r, {chance | 1};",
            "bfe.u32 free_r, free_r, 23, 8; sub.u32 free_r, free_r, 2;",
            "setp.lt.u32 free_p, free_r, 252;",  # zeros, denormals, infinities and NaNs stay
            f"mov.b32 free_r, {target}; shr.s32 free_s, free_s, 31; or.b32 free_s, free_s, 1;",
        ]
        if name == "rsqrt":  # its bound is relative, and has room for a step in a binade's top half
            statements.append("bfe.u32 free_r, free_r, 22, 1; mul.lo.s32 free_s, free_s, free_r;")
        elif name == "tanh":
            statements.append("mul.lo.s32 free_s, free_s, 1000;")
        return [
            *statements,
            f"mov.b32 free_r, {target}; add.s32 free_r, free_r, free_s;",
            f"@free_p mov.b32 {target}, free_r;",
        ]

    def _in_two_turns(self, instruction):
        """The CPU device serves threads in the order of their numbers."""
        factor = zlib.crc32(f"{self._seed} {self._order}".encode()) | 1
        return [
            ".reg .b32 free_r, free_s; .reg .pred free_p;",
            "mov.u32 free_r, %ctaid.x; mov.u32 free_s, %tid.x;",
            f"mad.lo.u32 free_r, free_r, 1031, free_s; mul.lo.u32 free_r, free_r, {factor};",
            "setp.lt.s32 free_p, free_r, 0;",
            f"@free_p {_spelled(instruction)} @!free_p {_spelled(instruction)}",
        ]


def _spelled(instruction, opcode=""):
    operands = ", ".join(map(spell, instruction.operands))
    return f"{guard_of(instruction)}{opcode or instruction.opcode} {operands};"


def _with_addend_last(instruction, kind):
    """The products are summed from zero, and that sum is then added to the accumulator."""
    d, a, b, c = instruction.operands
    if len(flatten(d)) != len(flatten(c)):
        return []
    sums = [Name(f"free_d{n}") for n in range(len(flatten(d)))]
    zeros = replace(c, items=tuple(sums))
    add = "add.rn.f16x2" if kind == "f16" else "add.rn.f32"
    return [
        f".reg .b32 free_d<{len(sums)}>;",
        *(f"mov.b32 {each.text}, 0;" for each in sums),
        _spelled(instruction._replace(operands=(zeros, a, b, zeros))),
        *(f"{add} {s.text}, {s.text}, {spell(e)};" for s, e in zip(sums, flatten(c), strict=True)),
        *(f"mov.b32 {spell(e)}, {s.text};" for s, e in zip(sums, flatten(d), strict=True)),
    ]


def _unrounded_filter(sampling, place, offset):
    """The CUDA guide's formula, with weights that are not cut to eight bits."""
    sides = [side if sampling._is_normalized else 1 for side in sampling._sides]
    centred = [at * side - 0.5 for at, side in zip(place, sides, strict=False)]
    total = 0
    for corner in product((0, 1), repeat=len(place)):
        taps = [np.floor(at) + step for at, step in zip(centred, corner, strict=True)]
        weight = np.prod([1 - abs(at - tap) for at, tap in zip(centred, taps, strict=True)], axis=0)
        middles = [(tap + 0.5) / side for tap, side in zip(taps, sides, strict=False)]
        total = total + weight[:, None] * sampling.point(middles, offset).view(np.float32)
    return total.astype(np.float32).view(np.uint32)
