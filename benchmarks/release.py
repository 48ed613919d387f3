"""The rig's own costs, beside those of an earlier release in the same run.

The launches are tiny, so that little but the rig is measured.

python -m benchmarks.release CHECKOUT [DEVICE]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, report, seconds
from tests import samples

LAUNCHES = 500
ROUNDS = 3
CALLS = f"""
import numpy as np
def test_calls(d4r_kernel):
    kernel = d4r_kernel({samples.HEAD!r} + ".visible .entry k(.param .u64 p) {{ .reg .b64 a; "
                        "ld.param.u64 a, [p]; st.global.u32 [a], 1; ret; }}", "k")
    for _ in range(2000):
        kernel[1, 1](np.zeros(1, "u4"))
"""
JOBS = {
    f"replaying {LAUNCHES} launches from a folder": ["--d4r-capture=folder"],
    f"replaying {LAUNCHES} launches from a pack": ["--d4r-capture=pack"],
    "2,000 calls": ["test_calls.py"],
    "collecting the conformance suite": ["--d4r-suite=conformance", "--collect-only"],
}


def python(checkout, folder, *words):
    """Its seconds by the clock and on the processor."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", *words]
    before = sum(os.times()[2:4])
    elapsed = seconds(
        lambda: subprocess.run(
            command, cwd=folder, env=environment, check=True, capture_output=True
        )
    )
    return elapsed, sum(os.times()[2:4]) - before


def main(earlier, device="cpu"):
    earlier = Path(earlier).absolute()
    with tempfile.TemporaryDirectory() as folder:
        samples.write_bridge(Path(folder, "folder"), dict.fromkeys(range(LAUNCHES), "mix_kernel"))
        python(earlier, folder, "pytest_d4r", "pack", "folder", "pack")
        Path(folder, "test_calls.py").write_text(CALLS)
        for name, words in JOBS.items():
            command = "pytest", "-q", f"--d4r-device={device}", *words
            rounds = [
                [python(checkout, folder, *command) for checkout in (earlier, ROOT)]
                for _ in range(ROUNDS)
            ]
            figures = []
            for clock, title in enumerate(("by the clock", "of processor time")):
                old, new = (min(each[side][clock] for each in rounds) for side in (0, 1))
                figures.append(f"{new:.2f} s to {old:.2f} s {title} ({new / old:.2f}x)")
            report(name, "; ".join(figures), "at most 1.15x")


if __name__ == "__main__":
    main(*sys.argv[1:])
