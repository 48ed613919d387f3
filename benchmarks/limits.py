"""How soon each limit is refused, and how the parsers' time grows with their input.

`python -m benchmarks.limits [PIECES]`. Each refusal is a new process with 1 GB of address space.
"""

import contextlib
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import zstandard

from benchmarks.common import report
from pytest_d4r.support import limits
from tests import growth, samples

LAUNCH = "c/replay/replay-000001-blend_kernel"
INSPECT = ["d4r", "inspect", "c"]
RECIPE = ["d4r", "record", "r.toml", "out", "--device=cpu"]
PTX = ["d4r", "inspect", "k.ptx"]
SMALL, LARGE = 8_000, 32_000  # characters that a piece grows to


def write(name, text):
    Path(name).write_text(text)


def sparse(name, size):
    with open(name, "ab") as file:
        file.truncate(size)


def in_manifest(old, new):
    path = Path(LAUNCH, "manifest.txt")
    path.write_text(path.read_text().replace(old, new))


def recipe(head, args="[]"):
    write("k.ptx", samples.MODULE)
    launch = f'[[launch]]\nkernel = "blend_kernel"\ngrid = 1\nblock = 1\nargs = {args}\n'
    write("r.toml", f'version = 1\nsource = "k.ptx"\n{head}\n{launch}')


def kernel(body):
    write("k.ptx", f"{samples.HEAD}.entry k() {{ {body} ret; }}")


def large_fatbin():
    entry = (1, zstandard.compress(b"//"), 0x8000, limits.MODULE_BYTES + 1)
    Path("k.fatbin").write_bytes(samples.fatbin(entry))


def large_archive():
    with zipfile.ZipFile("z.zip", "w") as archive:
        for number in range(5):
            archive.writestr(f"zluda/{number}", "x")
    data = bytearray(Path("z.zip").read_bytes())
    at = -1
    while (at := data.find(b"PK\1\2", at + 1)) >= 0:
        struct.pack_into("<I", data, at + 24, 2**32 - 2)  # the size that it declares
    Path("z.zip").write_bytes(data)


def doubling_name():
    numbers = ["", *"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    name = "_Z1k1PIiiE" + "".join(f"S_IS{each}_S{each}_E" for each in numbers[1:])
    write("k.ptx", f"{samples.HEAD}.entry {name}() {{ ret; }}")


def matrix(count):
    return f"matrix.a = {list(range(count))}"


REGION = '{bytes=1,type="u8"},'
# What makes the input, the command, and the words of its refusal.
CASES = {
    "an allocation": (lambda: in_manifest(" 1024", f" {2**34 + 1}"), INSPECT, "limit"),
    "an image": (
        lambda: recipe('images.i = { width = 65536, height = 65536, format = "f32" }'),
        RECIPE,
        "limit",
    ),
    "a binary": (lambda: sparse("k.dll", 2**34 + 1), ["d4r", "inspect", "k.dll"], "limit"),
    "an unpacked archive": (large_archive, ["d4r", "zluda", "install", "--archive=z.zip"], "limit"),
    "a module": (large_fatbin, ["d4r", "extract", "k.fatbin", "out"], "limit"),
    "a file in a pack": (
        lambda: sparse(f"{LAUNCH}/alloc-0.bin", 2**34 + 1),
        ["d4r", "pack", "c", "p"],
        "limit",
    ),
    "a text": (lambda: sparse("c/d4r.toml", limits.TEXT_BYTES + 1), INSPECT, "limit"),
    "shared memory": (lambda: in_manifest("8 1 1 0", f"8 1 1 {2**20 + 1}"), INSPECT, "limit"),
    "arguments": (lambda: in_manifest("args 40", "args 32769"), INSPECT, "limit"),
    "a side": (lambda: recipe('images.i = {width=65537, height=1, format="u8"}'), RECIPE, "limit"),
    "nesting in PTX": (lambda: kernel("{" * 10**6), PTX, "64 deep"),
    "nesting in a recipe": (lambda: recipe("", "[" * 10**6), RECIPE, "nested too deeply"),
    "a dotted key": (lambda: write("c/d4r.toml", "a." * 10**6 + "a = 1"), INSPECT, "limit"),
    "launches": (lambda: recipe(f"frames = 1000\n{matrix(1000)}"), RECIPE, "limit"),
    "a recipe's values": (
        lambda: recipe(f"frames = 10000\nbuffers.x.fill = {[1] * 10**4}"),
        RECIPE,
        "limit",
    ),
    "kernel patterns": (
        lambda: write("c/d4r.toml", "".join(f"[kernels.k{n}]\n" for n in range(10_001))),
        INSPECT,
        "limit",
    ),
    "regions": (
        lambda: write("c/d4r.toml", f'[kernels."*"]\nregions = [{REGION * 20_001}]'),
        INSPECT,
        "to 20,000",
    ),
    "numbered names": (lambda: kernel(".local .b8 a<65536>;" * 1000), PTX, "limit"),
    "redeclarations": (lambda: kernel(".reg .b32 x; mov.b32 x, 1;" * 10**5), PTX, "limit"),
    "a C++ name": (doubling_name, ["d4r", "compile", "k.ptx", "--kernel=other"], "_Z1k1PIiiE"),
}


def _cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))


def refusal(command):
    """Its seconds of CPU, with its children's, and what it printed."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "D4R_DATA_DIR": os.path.abspath("d")}
    before = os.times()
    done = subprocess.run(
        [sys.executable, "-m", "pytest_d4r", *command[1:]],
        capture_output=True,
        text=True,
        env=environment,
        preexec_fn=_cap_memory,
        timeout=120,
    )
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4]), done.stdout + done.stderr


def cpu_seconds(name, piece, characters):
    started = time.process_time()
    growth.parse_grown(name, piece, characters // (piece[1] - piece[0]))
    return time.process_time() - started


def worst_growth(name, count):
    """The largest factor of time for four times the input, among the pieces that cost anything."""
    worst = (0.0, "")
    sample, _ = growth.PARSERS[name]
    for piece in growth.pieces(sample, count):
        if (large := cpu_seconds(name, piece, LARGE)) < 0.02:
            continue
        factor = large / cpu_seconds(name, piece, SMALL)
        if factor > 7:  # a collection of garbage can look like growth, but not twice
            again = cpu_seconds(name, piece, LARGE) / cpu_seconds(name, piece, SMALL)
            factor = min(factor, again)
        if factor > 9:
            report(
                f"  {sample[slice(*piece)]!r} at {piece[0]}", f"{factor:.0f} times, {large:.2f} s"
            )
        worst = max(worst, (factor, sample[slice(*piece)]))
    return worst


@contextlib.contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def main(pieces=200):
    holds = True
    for name, (make, command, words) in CASES.items():
        with scratch_folder():
            samples.write_bridge("c", {1: "blend_kernel"})
            make()
            seconds, said = refusal(command)
        is_refused = words in said and "Traceback" not in said
        holds &= is_refused and seconds < 3
        report(name, f"{seconds:.2f} s" if is_refused else f"not refused: {said[-300:]}", "3 s")
    for name in growth.PARSERS:
        with scratch_folder():
            factor, piece = worst_growth(name, pieces)
        holds &= factor <= 9
        figure = f"{factor:.1f} times, for {piece!r}" if factor else "under 20 ms"
        report(f"{name}, at four times the size", figure, "9, where a square gives 16")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
