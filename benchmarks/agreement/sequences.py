"""Random programs made of the conformance suite's exact forms, under guards, branches and loops."""

import random
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from suites.conformance import conversions, floats, integers
from suites.conformance.form import Form
from suites.conformance.values import KINDS

PROGRAMS, LENGTH, POOL = 200, 24, 4
_NANS = {"f16": "0x7FFF", "f32": "0x7FFFFFFF", "f64": "0x7FFFFFFFFFFFFFFF"}
_NEVER_GUARDED = ("testp.", "set.")  # ptxas 13.0 loses their guards
_LOOSE = re.compile(r"approx|full|^fns|^bf[ei]\.|^(add|sub|mul)(\.ftz|\.sat)*\.b?f|\+")


def launches(first=0, count=PROGRAMS):
    forms = [
        form
        for family in (integers, floats, conversions)
        for form in family.forms()
        if not form.body and not _LOOSE.search(form.name)
    ]
    for seed in range(first, first + count):
        body = "\n".join(_program(random.Random(seed), forms))
        operands = "f16*4 f32*4 f64*4 s32*4 s64*4"
        yield Form(f"sequence-{seed}", f"u64*{LENGTH}", operands, body, lanes=128, sm=90).launch(
            seed, 1
        )


def _program(chance, forms):
    pools = {
        "b16": [f"a{n}" for n in range(POOL)],
        "b32": [f"{name}{n}" for name in "be" for n in range(POOL)],
        "b64": [f"{name}{n}" for name in "cf" for n in range(POOL)],
        "pred": [f"flag{n}" for n in range(POOL)],
    }
    yield f".reg .pred flag<{POOL}>; .reg .b32 turns;"
    yield from (f"setp.lt.s32 flag{n}, e{n}, 2;" for n in range(POOL))
    yield from (f"mov.b64 d{n}, 0;" for n in range(LENGTH))
    closers = {}
    for step in range(LENGTH):
        yield from closers.pop(step, ())
        if not closers and step < LENGTH - 5 and chance.random() < 0.3:
            end = step + chance.randint(1, 4)
            if chance.random() < 0.5:
                yield f"@{chance.choice(pools['pred'])} bra past{step};"
                closers[end] = [f"past{step}:"]
            else:
                yield f"and.b32 turns, {chance.choice(pools['b32'])}, 3; again{step}:"
                closers[end] = [
                    f"setp.ne.u32 p0, turns, 0; sub.u32 turns, turns, 1; @p0 bra again{step};"
                ]
        form = chance.choice(forms)
        kinds = [KINDS[kind].register for kind in (form.results, *form.operands.split())]
        target, *sources = (chance.choice(pools[kind]) for kind in kinds)
        guard = f"@{chance.choice(('', '!'))}{chance.choice(pools['pred'])} " * (
            chance.random() < 0.2
        )
        guard *= not form.name.startswith(_NEVER_GUARDED)
        yield f"{guard}{form.name} {', '.join([target, *sources])};"
        if form.results in _NANS:  # which NaN comes out depends on how ptxas orders the operands
            nan, width = _NANS[form.results], kinds[0]
            yield (
                f"setp.nan.{form.results} p0, {target}, {target}; @p0 mov.{width} {target}, {nan};"
            )
        if kinds[0] == "pred":
            yield f"selp.b64 d{step}, 1, 0, {target};"
        else:
            yield f"cvt.u64.u{kinds[0][1:]} d{step}, {target};"
