"""Every approximate form, its numbered inputs, and kernels that run it on them.

Input `n` is a 64-bit word. A 16-bit or 32-bit operand is taken from its upper half, and a divisor
from its lower half. The words of a swept form have `n` as their upper half. Those of a sampled
form are random, with edge values in about half of the operands.
"""

import os
from dataclasses import dataclass

import numpy as np

from pytest_d4r.devices.driver.device import DriverDevice, DriverSetup
from pytest_d4r.model import Allocation, Blob, Launch, Module, Pointer

BLOCK = 1 << 16  # inputs under one digest
_GOLDEN = 0x9E3779B97F4A7C15
_MIXER = 0xBF58476D1CE4E5B9
_THREADS = 256

# Zero, denormals, the ends of the normal range, 1, 2**126, infinity and NaN, of f32 and of f64.
_EDGES = [0, 1, 2, 0x7FFFFF, 0x800000, 0x800001, 0x3F7FFFFF, 0x3F800000, 0x3F800001, 0x7E7FFFFF]
_EDGES += [0x7E800000, 0x7E800001, 0x7F000000, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000]
_EDGES += [0xFFFFF, 0x100000, 0x3FF00000, 0x7FEFFFFF, 0x7FF00000, 0x7FF80000, 0x7FFFFFFF]
_EXPONENTS = [0, 1, 126, 127, 128, 252, 253, 254]
# A sampled operand keeps the random bits of one row's first column, and gets those of its second.
_PATTERNS = np.array(
    [(0x80000000, edge) for edge in _EDGES]
    + [(0x807FFFFF, exponent << 23) for exponent in _EXPONENTS]
    + [(0xFFFFFFFF, 0)] * 32,
    np.uint32,
)


@dataclass(frozen=True)
class Form:
    opcode: str
    is_sampled: bool = False

    @property
    def bits(self):
        return {"f64": 64, "f16": 16, "bf16": 16}.get(self.opcode.rpartition(".")[2], 32)

    @property
    def count(self):
        if self.is_sampled:
            return 1 << 30
        return 1 << min(self.bits, 32)

    @property
    def is_binary(self):
        return self.opcode.startswith("div")

    def operands(self, numbers):
        """Of the inputs with these numbers, which are uint32."""
        if not self.is_sampled and self.bits < 64:
            return [numbers.astype(f"u{self.bits // 8}", copy=False)]
        random = scramble(numbers.astype(np.uint64))
        upper = numbers
        lower = random.astype(np.uint32)
        if self.is_sampled:
            choice = scramble(random)
            upper = _patterned((random >> 32).astype(np.uint32), choice >> 58)
            lower = _patterned(lower, (choice >> 52) & 63)
        if self.is_binary:
            return [upper, lower]
        return [(upper.astype(np.uint64) << 32) | lower]


FORMS = [
    *(
        Form(f"{name}.approx{ftz}.f32")
        for name in ("rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos")
        for ftz in (".ftz", "")
    ),
    *(Form(f"tanh.approx.{kind}") for kind in ("f32", "f16", "f16x2", "bf16", "bf16x2")),
    *(Form(f"ex2.approx.{kind}") for kind in ("f16", "f16x2", "ftz.bf16", "ftz.bf16x2")),
    Form("rcp.approx.ftz.f64"),
    Form("rsqrt.approx.ftz.f64"),
    Form("rsqrt.approx.f64", is_sampled=True),
    *(
        Form(f"div.{how}{ftz}.f32", is_sampled=True)
        for how in ("approx", "full")
        for ftz in (".ftz", "")
    ),
]


def scramble(words):
    words = (words + 1) * _GOLDEN
    words = (words ^ (words >> 29)) * _MIXER
    return words ^ (words >> 32)


def _patterned(random, rows):
    rows = rows.view(np.int64)
    return (random & _PATTERNS[:, 0].take(rows)) | _PATTERNS[:, 1].take(rows)


_WEIGHTS = scramble(np.arange(BLOCK, dtype=np.uint64)) | 1


def digest(results):
    """Of one block. The weights are odd, so no single wrong result can leave it unchanged."""
    if results.itemsize == 8:
        results = results ^ (results >> 32)
    return np.dot(results.astype(np.uint64, copy=False), _WEIGHTS)


def _scramble_ptx(result, source):
    return f"""add.u64 {result}, {source}, 1; mul.lo.u64 {result}, {result}, {_GOLDEN};
    shr.u64 t, {result}, 29; xor.b64 {result}, {result}, t; mul.lo.u64 {result}, {result}, {_MIXER};
    shr.u64 t, {result}, 32; xor.b64 {result}, {result}, t;"""


def _pattern_ptx(word, shift):
    return f"""shr.u64 t, choice, {shift}; and.b64 t, t, 63;
    mov.u64 at, patterns; mad.lo.u64 at, t, 8, at; ld.const.v2.u32 {{kept, given}}, [at];
    and.b32 {word}, {word}, kept; or.b32 {word}, {word}, given;"""


def _evaluate_ptx(form):
    """From the input's number `n` to `result`."""
    lines = ["cvt.u64.u32 random, n;", _scramble_ptx("random", "random")]
    lines.append("mov.b64 {lower, upper}, random;")
    if form.is_sampled:
        lines.append(_scramble_ptx("choice", "random"))
        lines += [_pattern_ptx("upper", 58), _pattern_ptx("lower", 52)]
    else:
        lines.append("mov.b32 upper, n;")
    if form.bits == 64:
        lines.append(f"mov.b64 t, {{lower, upper}}; {form.opcode} result, t;")
    elif form.bits == 16:
        lines.append(f"cvt.u16.u32 half, upper; {form.opcode} half, half;")
        lines.append("cvt.u64.u16 result, half;")
    else:
        sources = "upper, lower" if form.is_binary else "upper"
        lines.append(f"{form.opcode} upper, {sources}; cvt.u64.u32 result, upper;")
    return "\n".join(lines)


def _module(form):
    start = """(.param .u64 out, .param .u32 first, .param .u32 step) {
    .reg .b16 half; .reg .b32 i, n, block, upper, lower, kept, given; .reg .pred more;
    .reg .b64 t, at, random, choice, result, weight, sum;
    mov.u32 block, %ctaid.x; mov.u32 i, %tid.x;"""
    fold = "shr.u64 t, result, 32; xor.b64 result, result, t;"
    text = f""".version 8.0\n.target sm_90\n.address_size 64
    .const .align 8 .u32 patterns[] = {{{", ".join(map(str, _PATTERNS.ravel()))}}};
    .visible .entry results{start}
    mad.lo.u32 i, block, {_THREADS}, i;
    ld.param.u32 n, [first]; ld.param.u32 given, [step]; mad.lo.u32 n, i, given, n;
    {_evaluate_ptx(form)}
    ld.param.u64 at, [out]; mad.wide.u32 at, i, 8, at; st.global.u64 [at], result;
    ret; }}
    .visible .entry digests{start}
    mov.u64 sum, 0;
    again:
    ld.param.u32 n, [first]; add.u32 n, n, i; mad.lo.u32 n, block, {BLOCK}, n;
    {_evaluate_ptx(form)}
    {fold if form.bits == 64 else ""}
    cvt.u64.u32 weight, i; {_scramble_ptx("weight", "weight")} or.b64 weight, weight, 1;
    mad.lo.u64 sum, result, weight, sum;
    add.u32 i, i, {_THREADS}; setp.lt.u32 more, i, {BLOCK}; @more bra again;
    ld.param.u64 at, [out]; mad.wide.u32 at, block, 8, at; red.global.add.u64 [at], sum;
    ret; }}"""
    return Module(text, form.opcode)


def _run(device, form, kernel, *, blocks, words, first, step):
    launch = Launch(
        _module(form),
        kernel,
        grid=(blocks, 1, 1),
        block=(_THREADS, 1, 1),
        args=np.array([0, 0, first, step], np.uint32).tobytes(),
        allocations=(Allocation(0, 0, Blob.of(bytes(8 * words))),),
        pointers=(Pointer(0, 0, 0),),
    )
    return device.run(launch).allocations[0].view(np.uint64).copy()


def results_on(device, form, first, count, step=1):
    blocks = count // _THREADS
    words = _run(device, form, "results", blocks=blocks, words=count, first=first, step=step)
    return words.astype(f"u{form.bits // 8}")


def digests_on(device, form, count):
    blocks = count // BLOCK
    return _run(device, form, "digests", blocks=blocks, words=blocks, first=0, step=1)


def open_gpu():
    return DriverDevice(DriverSetup("cuda", ("libcuda.so.1",), dict(os.environ)))
