"""Kills runs while they write snapshots, cache entries and reports, and looks at what is left.

python -m benchmarks.kills [COUNT]
"""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.common import report
from pytest_d4r.judge.envelopes import read_envelope
from pytest_d4r.support.digests import digest
from tests import doubles, samples
from tests.helpers import PYTEST, processes_in

_RECIPE = f"""version = 1
source = "capture/modules/sample.ptx"
passes = ["strip_line_info"]
defines.N = "$N"
matrix.N = {list(range(12))}
buffers.data = {{ type = "f32", shape = 32, fill = 1 }}
images.image = {{ width = 8, height = 4, channels = 1, format = "f32" }}
[[launch]]
kernel = "mix_kernel"
grid = 4
block = 8
args = [{{ struct = ["data", {{ texture = "image" }},
    {{ surface = "image" }}, "data", {{ f32 = 2 }}] }}]
"""


def _database_is_whole(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("pragma integrity_check").fetchone() == ("ok",)


_IS_WHOLE = {
    ".envelope": lambda path: read_envelope(path.read_text(), "").outputs,
    ".entry": lambda path: digest(path.read_bytes()[32:]).encode() == path.read_bytes()[:32],
    ".json": lambda path: json.loads(path.read_text()),
    ".html": lambda path: path.read_text().endswith("</html>\n"),
    ".md": lambda path: path.read_text().endswith("\n"),
    ".db": _database_is_whole,
}


def _files(folder):
    return sum(len(names) for _, _, names in os.walk(folder))


def kill_often(folder, count):
    """Each kill comes once a random number of files has appeared, so it falls among writes."""
    zluda = doubles.build_zluda_like(folder, doubles.build_host_driver(folder))
    samples.write_bridge(folder / "capture", dict.fromkeys(range(1, 13), "blend_kernel"))
    edited = samples.KERNEL.replace("NAME", "blend_kernel").replace("mul.rn", "mul.rz")
    (folder / "edited.ptx").write_text(samples.HEAD + edited)
    (folder / "recipe.toml").write_text(_RECIPE)
    command = [
        *PYTEST,
        "--d4r-capture=capture",
        "--d4r-recipe=recipe.toml",
        f"--d4r-zluda={zluda}",
        "--d4r-ptx=edited.ptx",
    ]
    command += [
        "--snapshot-update",
        "--d4r-cache-dir=out/cache",
        "--d4r-snapshots=out/envelopes",
        "-p",
        "no:cacheprovider",
    ]
    command += [
        f"--d4r-{kind}=out/report.{suffix}"
        for kind, suffix in (("json", "json"), ("html", "html"), ("markdown", "md"))
    ]
    out, tally, chance = folder / "out", Counter(), random.Random(0)
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    most = _files(out)
    while tally["kills"] < count:
        shutil.rmtree(out)
        wanted = chance.randint(1, most) if chance.random() < 0.7 else most - chance.randint(0, 2)
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while process.poll() is None and _files(out) < wanted:
                time.sleep(0.0002)
            process.kill()
        tally["kills"] += process.returncode < 0
        deadline = time.monotonic() + 5
        while processes_in(folder) and time.monotonic() < deadline:
            time.sleep(0.02)
        tally["stray processes"] += len(processes_in(folder))
        tally["kills inside a write"] += any(out.rglob("*.partial"))
        for path in (path for path in out.rglob("*") if path.suffix in _IS_WHOLE):
            tally[f"{path.suffix} files checked"] += 1
            try:
                tally["damaged files"] += not _IS_WHOLE[path.suffix](path)
            except Exception:
                tally["damaged files"] += 1
    return tally


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, value in sorted(kill_often(Path(scratch), int((*sys.argv, 200)[1])).items()):
            report(name, value)
