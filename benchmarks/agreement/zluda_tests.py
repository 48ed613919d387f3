"""Runs ZLUDA's own instruction tests on the CPU device, from a checkout that you name.

python -m benchmarks.agreement.zluda_tests ZLUDA/ptx/src/test/spirv_run
"""

import ast
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from pytest_d4r.devices.cpu.device import CpuDevice
from pytest_d4r.errors import D4rError
from pytest_d4r.launch import Allocation, Blob, Launch, Module, Pointer

_TYPE = r"([uif])(8|16|32|64)"
_TEST = re.compile(r"^test_ptx(?:_with_32|(_warp))?!\(\s*(\w+),(.*?)\);", re.MULTILINE | re.DOTALL)


def value_of(text, dtype):
    """A Rust literal's bytes. Raises ValueError or SyntaxError for an expression."""
    text = text.replace("max_value()", "MAX").removeprefix("half::")
    if half := re.fullmatch(r"f16::from_f\d+\((.*)\)", text):
        return value_of(half[1], dtype)
    if text == "f16::NAN.to_bits()":
        return value_of("f16::NAN", np.dtype("f2"))
    if angle := re.fullmatch(r"std::f32::consts::PI( / 2f32)?", text):
        return np.float32(np.pi / (2 if angle[1] else 1)).tobytes()
    if bits := re.fullmatch(r"f(\d+)::from_bits\((.*)\)", text):
        return value_of(bits[2], np.dtype(f"u{int(bits[1]) // 8}"))
    if named := re.fullmatch(rf"(-?)(?:std::)?{_TYPE}::(\w+)", text):
        info = (np.finfo if dtype.kind == "f" else np.iinfo)(dtype)
        number = {
            "MAX": info.max,
            "MIN": info.min,
            "NAN": np.nan,
            "INFINITY": np.inf,
            "NEG_INFINITY": -np.inf,
        }[named[4]]
        return np.array(-number if named[1] else number, dtype).tobytes()
    suffix = r"[ui](8|16|32|64)$" if text.startswith("0x") else f"{_TYPE}$"
    number = ast.literal_eval(re.sub(suffix, "", text).replace("_", ""))
    return np.array(number, dtype).tobytes()


def array_of(text):
    kind = re.search(
        r"(?:(?<!\w)|(?<=[\d_.]))(f)(16|32|64)\b|([ui])(8|16|32|64)\b",
        re.sub(r"0x[\dA-Fa-f_]+", "0", text),
    )
    letter, bits = (
        (kind[1] or kind[3], kind[2] or kind[4])
        if kind
        else ("f", 64)
        if "." in text
        else ("i", 32)
    )
    dtype = np.dtype(f"{letter}{int(bits) // 8}")
    items, _, repeats = text.partition(";")
    return b"".join(
        value_of(item.strip(), dtype) for item in items.split(",") if item.strip()
    ) * int(repeats or 1), dtype


def outcome(folder, is_warp, name, arguments):
    try:
        *inputs, (expected, dtype) = map(array_of, re.findall(r"\[([^\]]*)\]", arguments))
    except (ValueError, SyntaxError, KeyError, OverflowError):
        return "not read", "its values are Rust expressions"
    buffers = [*(data for data, _ in inputs), bytes(len(expected))]
    launch = Launch(
        Module((folder / f"{name}.ptx").read_text(), f"{name}.ptx"),
        name,
        (1, 1, 1),
        (64 if is_warp else 1, 1, 1),
        1024,
        bytes(8 * len(buffers)),
        tuple(Allocation(n, 0, Blob.of(data)) for n, data in enumerate(buffers)),
        tuple(Pointer(8 * n, n, 0) for n in range(len(buffers))),
    )
    try:
        actual = CpuDevice().run(launch, timeout=10).allocations[len(inputs)].view(dtype)
    except D4rError as error:
        return "refused", str(error).splitlines()[0]
    wanted = np.frombuffer(expected, dtype)
    if actual.tobytes() == expected:
        return "agree", ""
    at = np.flatnonzero(actual != wanted)[:4]
    return "differ", f"at {at}: {actual[at]} for {wanted[at]}"


if __name__ == "__main__":
    folder, counts = Path(sys.argv[1]), Counter()
    for is_warp, name, arguments in _TEST.findall(
        re.sub(r"//.*", "", (folder / "mod.rs").read_text())
    ):
        state, detail = outcome(folder, is_warp, name, arguments)
        counts[state] += 1
        if detail:
            print(f"{state}: {name}: {detail}")
    print(dict(counts))
