"""Holds the CPU device's fusions to those of an NVIDIA GPU, on random kernels.

python -m benchmarks.fusions [COUNT] [--record FILE]

Each kernel is a tangle of products and sums that leave their rounding open, with the things that
sway ptxas between them: copies, other uses, constants, guards and branches.
"""

import argparse
import json
import random
import zlib
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.model import Allocation, Blob, Launch, Module, Pointer
from pytest_d4r.run.devices import open_device
from pytest_d4r.run.side import DeviceChoice

_TYPES = ("f32", "f16", "f32", "f64", "f16x2", "f32", "bf16", "f32", "bf16x2", "f32")
_ELEMENTS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_THREADS = 64
_INPUTS = 5
_SLOTS = 48  # of 8 bytes, for each thread


class _Kernel:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self.type = _TYPES[seed % len(_TYPES)]
        self.element = np.dtype(_ELEMENTS[self.type.removesuffix("x2")])
        self._lanes = 2 if self.type.endswith("x2") else 1
        self._bits = 8 * self.element.itemsize * self._lanes
        self._flushes = self.type in ("f32", "f16", "f16x2") and self._chance(0.4)
        self._values = [f"v{number}" for number in range(_INPUTS)]  # those that are in reach
        self._unused: list[str] = []
        self._emitted: set[tuple[str, ...]] = set()
        self._registers = self._slots = _INPUTS
        self._lines = [
            f"ld.global.b{self._bits} v{number}, [at+{8 * number}];" for number in range(_INPUTS)
        ]
        for _ in range(8 + self._below(10)):
            self._region() if self._chance(0.06) else self._step()
        self._store_unused()

    def text(self) -> str:
        body = "\n  ".join(self._lines)
        return f""".version 8.0
.target sm_90
.address_size 64
.visible .entry k(.param .u64 data, .param .b64 scale) {{
  .reg .b{self._bits} v<{self._registers}>, s; .reg .b64 at; .reg .b32 n; .reg .pred p;
  ld.param.u64 at, [data]; ld.param.b{self._bits} s, [scale];
  mov.u32 n, %tid.x; mad.wide.u32 at, n, {8 * _SLOTS}, at; setp.lt.u32 p, n, {_THREADS // 2};
  {body}
  ret;
}}
"""

    def numbers(self, count: int) -> np.ndarray:
        sizes = [self._pick([-1, 1]) * (0.6 + self._random.random()) for _ in range(count)]
        return np.array(sizes).astype(self.element)

    # Only `random()` gives the same numbers in every version of Python.
    def _chance(self, share: float) -> bool:
        return self._random.random() < share

    def _below(self, count: int) -> int:
        return int(self._random.random() * count)

    def _pick(self, options: list | tuple):
        return options[self._below(len(options))]

    def _operand(self) -> str:
        value = self._pick(self._values[-4:] if self._chance(0.65) else self._values)
        if value in self._unused:
            self._unused.remove(value)
        return value

    def _fresh(self) -> str:
        self._registers += 1
        return f"v{self._registers - 1}"

    def _constant(self) -> str:
        if self._chance(0.4):
            return "s"
        bits = int.from_bytes(self.numbers(self._lanes).tobytes(), "little")
        name = self._fresh()
        self._lines.append(f"mov.b{self._bits} {name}, {bits:#x};")
        return name

    def _emit(self, name: str, *operands: str, guard: str = "") -> None:
        flushes = self._flushes != (self.type == "f32" and self._chance(0.04))
        opcode = f"{name}{'.ftz' if flushes else ''}.{self.type}"
        key = name.removesuffix(".rn"), *sorted(operands)
        if key in self._emitted:  # compilers leave no such twins, and ptxas would merge them
            return
        self._emitted.add(key)
        result = self._fresh()
        if guard:
            self._lines.append(f"mov.b{self._bits} {result}, v0;")
        if name == "mov":
            opcode = f"mov.b{self._bits}"
        self._lines.append(f"{guard}{opcode} {result}, {', '.join(operands)};")
        self._values.append(result)
        self._unused.append(result)

    def _step(self) -> None:
        draw = self._random.random()
        a = self._operand()
        if draw < 0.36:
            name = "mul"
            if self.type == "f32" and self._chance(0.2):
                name = self._pick(("div.approx", "div.full"))
            b = self._constant() if self._chance(0.3) else self._pick(self._values[:_INPUTS])
            self._emit(name, a, b)
        elif draw < 0.8:
            guard = "@p " if self._chance(0.06) else ""
            self._emit(self._pick(("add", "add", "sub")), a, self._operand(), guard=guard)
        elif draw < 0.89:
            self._emit(self._pick(("neg", "neg", "mov", "abs")), a)
        elif draw < 0.95:
            self._emit(self._pick(("add.rn", "mul.rn", "max")), a, self._operand())
        else:
            self._store(a, guard=self._pick(("", "@p ")))

    def _region(self) -> None:
        """Half of the threads jump over it."""
        label = f"skip{len(self._lines)}"
        values, unused = list(self._values), self._unused
        self._unused = []
        self._lines.append(f"@p bra {label};")
        for _ in range(2 + self._below(4)):
            self._step()
        self._store_unused()
        self._lines.append(f"{label}:")
        self._values, self._unused = values, unused

    def _store(self, value: str, guard: str = "") -> None:
        if self._slots < _SLOTS:
            self._lines.append(f"{guard}st.global.b{self._bits} [at+{8 * self._slots}], {value};")
            self._slots += 1

    def _store_unused(self) -> None:
        for value in self._unused:
            self._store(value)


def launch_of(seed: int) -> Launch:
    kernel = _Kernel(seed)
    per_slot = 8 // kernel.element.itemsize
    data = np.zeros((_THREADS, _SLOTS * per_slot), kernel.element)
    data[:, : _INPUTS * per_slot] = kernel.numbers(_THREADS * _INPUTS * per_slot).reshape(
        _THREADS, -1
    )
    return Launch(
        Module(kernel.text(), f"seed-{seed}.ptx"),
        "k",
        (1, 1, 1),
        (_THREADS, 1, 1),
        0,
        bytes(8) + kernel.numbers(per_slot).tobytes(),
        (Allocation(0, 0, Blob.of(data.view(np.uint8))),),
        (Pointer(0, 0, 0),),
    )


def checksum(device, seed: int) -> int:
    return zlib.crc32(device.run(launch_of(seed)).allocations[0])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int, nargs="?", default=2000)
    parser.add_argument("--record", type=Path, help="write the GPU's checksums, by seed")
    arguments = parser.parse_args()
    seeds = range(arguments.count)
    with closing(open_device(DeviceChoice("cuda"))) as gpu:
        expected = [checksum(gpu, seed) for seed in seeds]
        if arguments.record:
            arguments.record.write_text(json.dumps({"gpu": gpu.info.name, "crc32": expected}))
    for name, device in (("cpu", CpuDevice()), ("cpu:unfused", CpuDevice(unfused=True))):
        differing = [seed for seed in seeds if checksum(device, seed) != expected[seed]]
        print(f"{name}: {len(seeds) - len(differing)} of {len(seeds)}; not {differing[:20]}")


if __name__ == "__main__":
    main()
