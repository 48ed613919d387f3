"""`wmma`. The ISA keeps its fragments opaque. The f16 ones are laid out as measured on Hopper."""

import numpy as np

from pytest_d4r.devices.cpu.batch import Lanes
from pytest_d4r.devices.cpu.fragments import BITS, Fragment, require_whole_warps
from pytest_d4r.devices.cpu.instructions.matrices import product_rule, take_shape
from pytest_d4r.devices.cpu.instructions.moves import take_space
from pytest_d4r.devices.cpu.lanes import WARP
from pytest_d4r.devices.cpu.memory import Place
from pytest_d4r.devices.cpu.rules import Decoder, Opcode, Rule, RuleKind, Unsupported
from pytest_d4r.model import Array

# With the types that the factors can have.
_SHAPES = {
    (16, 16, 16): "f16 bf16 s8 u8",
    (32, 8, 16): "f16 bf16 s8 u8",
    (8, 32, 16): "f16 bf16 s8 u8",
    (16, 16, 8): "tf32",
    (8, 8, 4): "f64",
    (8, 8, 32): "s4 u4",
    (8, 8, 128): "b1",
}


def _fragment(role: str, name: str, shape: tuple[int, int, int]) -> Fragment:
    """`role` is the matrix's letter in `d = a @ b + c`."""
    m, n, k = shape
    if role in ("c", "d"):
        if n == 32:
            return Fragment(name, rows=n, columns=m, run=2, transposed=True)
        return Fragment(name, rows=m, columns=n, run=2)
    rows = m if role == "a" else n
    run = max(32 // BITS[name], 1)
    if name not in _SHAPES[shape].split():
        raise Unsupported(f"this shape does not take .{name}")
    return Fragment(
        name,
        rows=rows,
        columns=k,
        run=run,
        transposed=role == "b",
        paired=role == "a" or n == 32,
        copies=32 // rows if name == "f16" else 1,  # an f16 factor always has eight registers
    )


def _elements(
    lanes: Lanes, fragment: Fragment, *, by_rows: bool, place: Place, stride: tuple[Array, ...]
) -> tuple[Lanes, Place, Array]:
    """For every element of every warp's matrix: a lane, its address, and its bit in that byte."""
    require_whole_warps(lanes)
    rows, columns = fragment.shape
    row, column = np.divmod(np.arange(rows * columns)[:, None], columns)
    outer, inner = (row, column) if by_rows else (column, row)
    packed_step = columns if by_rows else rows
    step = lanes.spread(stride[0])[::WARP] if stride else packed_step
    bit: Array = (outer * step + inner) * BITS[fragment.type]
    base = lanes.spread(place.base)[::WARP].astype(np.uint64) + (bit >> 3).astype(np.uint64)
    leaders = lanes.subset(np.tile(np.arange(0, lanes.count, WARP), rows * columns))
    return leaders, place._replace(base=base.reshape(-1)), (bit & 7).astype(np.uint8)


def _transfer(op: Opcode, shape: tuple[int, int, int], *, loads: bool) -> Rule:
    fragment = _fragment(op.choose(("a", "b", "c") if loads else ("d",)), op.choose(BITS), shape)
    by_rows = op.choose(("row", "col")) == "row"
    space = take_space(op)
    bits = BITS[fragment.type]
    stride = " u32" if len(op.shapes) == 3 else ""
    dtype = np.dtype(f"u{max(bits // 8, 1)}")

    def load(lanes: Lanes, place: Place, *step: Array) -> list[Array]:
        leaders, places, shifts = _elements(
            lanes, fragment, by_rows=by_rows, place=place, stride=step
        )
        values = lanes.memory.load(leaders, places, dtype).reshape(len(shifts), -1)
        return fragment.registers((values >> shifts) & ((1 << bits) - 1))

    def store(lanes: Lanes, place: Place, registers: list[Array], *step: Array) -> None:
        leaders, places, _ = _elements(lanes, fragment, by_rows=by_rows, place=place, stride=step)
        lanes.memory.store(leaders, places, [fragment.matrix(lanes, registers).reshape(-1)])

    if loads:
        return Rule(fragment.kind, f"[{space}]{stride}", load, RuleKind.WARP)
    return Rule("", f"[{space}] {fragment.kind}{stride}", store, RuleKind.WARP)


def _wmma(op: Opcode) -> Rule:
    action = op.choose(("load", "store", "mma"))
    shape = take_shape(op, [f"m{m}n{n}k{k}" for m, n, k in _SHAPES])
    if action != "mma":
        return _transfer(op, shape, loads=action == "load")
    op.ignore("row", "col")
    types = [op.choose(BITS), op.choose(BITS)]
    if third := op.choose(BITS, ""):
        types += [third, op.choose(BITS)]
    else:  # with f16 factors, only the types of d and c are written
        types[1:1] = ["f16", "f16"]
    d, a, b, c = (_fragment(role, name, shape) for role, name in zip("dabc", types, strict=True))
    return product_rule(op, d=d, a=a, b=b, c=c)


DECODERS: dict[str, Decoder] = {"wmma": _wmma}
