"""Kernels compiled by Triton, which needs no GPU to do so."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from pytest_d4r.ptx.parser import ParsedModule

_TYPES = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "fp8e4nv": "e4m3", "i8": "s8", "i32": "s32"}


@triton.jit
def matmul(a, b, out):
    rows, inner = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), out.dtype.element_ty)
    for start in range(0, 128, 32):
        left = tl.load(a + rows[:, None] * 128 + start + inner[None, :])
        right = tl.load(b + (start + inner[:, None]) * 64 + rows[None, :])
        total = tl.dot(left, right, total, out_dtype=out.dtype.element_ty)
    tl.store(out + tl.program_id(0) * 4096 + rows[:, None] * 64 + rows[None, :], total)


@triton.jit
def softmax(a, b, out):
    at = tl.program_id(0) * 1000 + tl.arange(0, 1024)
    inside = tl.arange(0, 1024) < 1000
    x = tl.load(a + at, inside, -float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x))
    tl.store(out + at, weights / tl.sum(weights), inside)


@triton.jit
def scan_and_sort(a, b, out):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + at, tl.cumsum(tl.load(a + at)) + tl.sort(tl.load(b + at)))


@triton.jit
def noise(a, b, out):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + at, tl.where(tl.rand(7, at) > 0.5, tl.load(a + at), tl.load(b + at)))


@triton.jit
def tally(a, b, out):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.atomic_add(out + (tl.load(a + at) & 15), tl.argmax(tl.load(b + at), 0) + at)


_CASES = (
    *((matmul, each, "fp32") for each in ("fp16", "bf16", "fp32", "fp8e4nv")),
    (matmul, "fp16", "fp16"),
    (matmul, "i8", "i32"),
    (softmax, "fp32", "fp32"),
    (softmax, "bf16", "fp16"),
    (scan_and_sort, "i32", "i32"),
    (scan_and_sort, "fp32", "fp32"),
    (noise, "fp16", "fp8e4nv"),
    (tally, "i32", "i32"),
)


def launches():
    for kernel, source, target in _CASES:
        signature = {"a": f"*{source}", "b": f"*{source}", "out": f"*{target}"}
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(3)}
        tree = triton.compiler.ASTSource(kernel, signature, attrs=aligned)
        built = triton.compile(tree, target=GPUTarget("cuda", 89, 32))
        ptx, name = built.asm["ptx"], built.metadata.name
        scratch = [0] * (len(ParsedModule(ptx, name).entry(name).parameters) - 3)
        fill = {"integers": [-100, 100]} if source[0] == "i" else {"normal": [0, 1]}
        buffers = {each: {"type": _TYPES[source], "shape": 8192, "fill": fill} for each in "ab"}
        yield {
            "name": f"{name}-{source}-{target}",
            "ptx": ptx,
            "buffers": buffers | {"out": {"type": _TYPES[target], "shape": 8192}},
            "launch": {
                "kernel": name,
                "grid": 2,
                "block": 32 * built.metadata.num_warps,
                "shared": built.metadata.shared,
                "args": ["a", "b", "out", *scratch],
            },
        }
