"""Replay of 400 large launches on an NVIDIA GPU, beside two baselines in C. It needs nvcc."""

import statistics
import subprocess
import tempfile
import xml.etree.ElementTree as ElementTree
from pathlib import Path

from benchmarks.common import report, run_pytest, seconds
from benchmarks.large_capture import WRONG_MODULE, write_large_capture
from pytest_d4r.build.nvcc import find_nvcc

LAUNCHES, DISTINCT, SAMPLED = 400, 40, 10


def item_seconds(folder, *words, status):
    run_pytest(folder, *words, "--d4r-frame=1-40", "--junitxml=items.xml", status=status)
    return statistics.median(
        float(case.get("time")) for case in ElementTree.parse(folder / "items.xml").iter("testcase")
    )


def main(folder):
    files = write_large_capture(folder / "large", LAUNCHES, DISTINCT)
    program, source = folder / "bare_replay", Path(__file__).with_name("bare_replay.c")
    subprocess.run([find_nvcc(), "-O2", source, "-o", program, "-lcuda"], check=True)

    def bare(chosen):
        command = [
            program,
            folder / "large" / "modules" / "layer.ptx",
            *(f for each in chosen for f in each),
        ]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    bare(files[:DISTINCT])  # so that every side finds the files and the compiled module cached
    words = "--d4r-capture=large", "--d4r-device=cuda"
    _, _, few_bytes = run_pytest(folder, *words, "--d4r-frame=1-100")
    process = statistics.median(seconds(lambda each=each: bare([each])) for each in files[:SAMPLED])
    report("a process for each launch", f"{process * 1e3:.0f} ms a launch")
    loop = bare(files)
    report("the bare serial loop", f"{loop:.2f} s, {loop / LAUNCHES * 1e3:.1f} ms a launch")
    one, _, all_bytes = run_pytest(folder, *words)
    report(
        "pytest, one worker, with start-up", f"{one:.2f} s, {one / LAUNCHES * 1e3:.1f} ms a launch"
    )
    report("  against the bare loop", f"{one / loop:.2f}x its time", "at most 1.2x")
    report("  against a process for each launch", f"{process * LAUNCHES / one:.1f}x faster", "20x")
    four = run_pytest(folder, *words, "-n4")[0]
    report("pytest -n 4, with start-up", f"{four:.2f} s")
    report("  against a process for each launch", f"{process * LAUNCHES / four:.1f}x faster", "40x")
    report(
        "peak private memory, 100 and 400 launches",
        f"{few_bytes / 1e6:.0f} and {all_bytes / 1e6:.0f} MB",
    )
    (folder / "wrong.ptx").write_text(WRONG_MODULE)
    same, wrong = (
        item_seconds(folder, *words, status=0),
        item_seconds(folder, *words, "--d4r-ptx=wrong.ptx", status=1),
    )
    report(
        "a launch that differs everywhere",
        f"{wrong * 1e3:.0f} ms, {wrong / same:.1f}x an identical one",
        "5x",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
