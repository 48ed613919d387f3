"""`roundf` without an explicit rounding mode, one of which slows a whole kernel under ZLUDA.

Compilers emit `add.rz t, x, h` with h = copysign(0.5, x), and then `cvt.rzi d, t`. The rewrite
adds to nearest, finds that sum's exact error, and steps toward zero where it rounded outward.
That is `add.rz` bit for bit for any operands, so nothing needs to be proved about h.
"""

from pytest_d4r.ptx.rewrite import Editor, guard_of
from pytest_d4r.ptx.syntax import Function, Instruction, names_in, spell

_SUMS = {"add.rz.f32", "add.rz.ftz.f32", "add.ftz.rz.f32"}
_TRUNCATIONS = {"cvt.rzi.f32.f32", "cvt.rzi.ftz.f32.f32"}


def replace_roundf(editor: Editor, function: Function) -> int:
    instructions = editor.parsed.body(function).instructions
    truncated = {each.operands[1:] for each in instructions if each.opcode in _TRUNCATIONS}
    sums = [
        each
        for each in instructions
        if each.opcode in _SUMS
        and len(each.operands) == 3
        and each.operands[:1] in truncated
        and names_in(each.operands[0])
    ]
    for each in sums:
        editor.replace(each, _sum_toward_zero(each))
    return len(sums)


def _sum_toward_zero(add: Instruction) -> list[str]:
    target, a, b = map(spell, add.operands)
    ftz = ".ftz" if ".ftz" in add.opcode else ""
    # `.rn` is the default mode. It is spelled out so that no product is fused into these sums.
    return [
        ".reg .b32 d4r_a, d4r_b, d4r_big, d4r_small, d4r_sum, d4r_part; .reg .pred d4r_p;",
        f"mov.f32 d4r_a, {a}; mov.f32 d4r_b, {b};",
        f"add.rn{ftz}.f32 d4r_sum, d4r_a, d4r_b;",
        "abs.f32 d4r_big, d4r_a; abs.f32 d4r_small, d4r_b;",
        "setp.ge.f32 d4r_p, d4r_big, d4r_small;",
        "selp.b32 d4r_big, d4r_a, d4r_b, d4r_p; selp.b32 d4r_small, d4r_b, d4r_a, d4r_p;",
        # With |big| >= |small|, sum - big is exact: it is what the sum took from `small`.
        f"sub.rn{ftz}.f32 d4r_part, d4r_sum, d4r_big;",
        "and.b32 d4r_a, d4r_sum, 0x80000000;",
        "xor.b32 d4r_part, d4r_part, d4r_a; xor.b32 d4r_small, d4r_small, d4r_a;",
        f"setp.gt{ftz}.f32 d4r_p, d4r_part, d4r_small;",
        "xor.b32 d4r_a, d4r_sum, d4r_a; setp.ne.and.u32 d4r_p, d4r_a, 0, d4r_p;",
        "@d4r_p sub.u32 d4r_sum, d4r_sum, 1;",
        f"{guard_of(add)}mov.b32 {target}, d4r_sum;",
    ]
