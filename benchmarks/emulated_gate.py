"""A cold gate over all shipped suites on the emulated GPU, beside the compile-only one.

python -m benchmarks.emulated_gate NEW_BUILD OLD_BUILD GFX [FOLDER_FOR_THE_REPORTS]
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import report
from pytest_d4r.support.suites import shipped_suites


def cold_gate(name, results, *words):
    """The CPU seconds of pytest and of all that it starts."""
    suites = [f"--d4r-suite={suite}" for suite in shipped_suites()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", *suites, *words]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(results or folder, f"{name}.json").absolute()
        command += [f"--d4r-cache-dir={Path(folder, 'cache')}", f"--d4r-json={file}"]
        before = os.times()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        after = os.times()
        assert done.returncode in (0, 1), done.stdout + done.stderr
        directions = Counter(each["direction"] for each in json.loads(file.read_text())["results"])
    seconds = sum(after[2:4]) - sum(before[2:4])
    report(name, f"{seconds:.0f} CPU-s, {dict(directions)}")
    return seconds


def main(new, old, target, results=None):
    sides = f"--d4r-zluda={Path(new).absolute()}", f"--d4r-against={Path(old).absolute()}"
    emulated = cold_gate("emulated", results, *sides, f"--d4r-emulate={target}")
    compiled = cold_gate("compile-only", results, *sides, f"--d4r-compile-only={target}")
    report("emulated, beside compile-only", f"{emulated / compiled:.2f}", "2")


if __name__ == "__main__":
    main(*sys.argv[1:])
