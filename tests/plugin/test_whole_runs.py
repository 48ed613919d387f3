"""Seeded whole runs, each held to the rule in docs/gating.md. The oracle imports none of our code.

Set WHOLE_RUNS to draw more than usual.
"""

import json
import os
import random
import shutil
import tomllib
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomli_w

from tests.helpers import d4r, run_forked
from tests.offline.corpus import build_compiler
from tests.plugin import words

SEEDS = range(int(os.environ.get("WHOLE_RUNS", "16")))
KERNELS = ("ka", "kb", "kc", "kd", "ke", "kf")
STATEMENTS = {
    "right": words.SOUND,
    "near": words.NEAR,
    "far": words.FAR,
    "crashes": words.CRASHES,
    "refused": words.REFUSED,
}
ERROR = {"right": 0, "near": 1, "far": 2}  # of those that run to their end
STEP = {"refused": 1, "crashes": 2} | dict.fromkeys(ERROR, 3)
COMPARES = "def test_own(d4r_replay, d4r_tolerance):\n    "
USERS_TESTS = {
    "": "",
    "compares": f"{COMPARES}assert d4r_replay == d4r_tolerance",
    "forgets to assert": f"{COMPARES}d4r_replay == d4r_tolerance",
    "expects to fail": f"@pytest.mark.xfail\n{COMPARES}assert d4r_replay == d4r_tolerance",
    "only looks": "def test_own(d4r_launch):\n    assert d4r_launch.grid",
    "skips ka": f"{COMPARES}if d4r_replay.launch.kernel == 'ka':\n        pytest.skip()\n"
    "    assert d4r_replay == d4r_tolerance",
}
CALLS = """
import numpy as np, pytest
@pytest.mark.parametrize("name", {names})
def test_call(d4r_kernel, name):
    data = np.array([5000, 0], "u4")
    d4r_kernel("words/modules/module.ptx", name)[1, 1](data)
    assert {is_gate} or data[1] == 5001
"""
# A test double of a plugin that gives each failed test a second try, as pytest-rerunfailures does.
RERUNS = """
from _pytest.runner import runtestprotocol
def pytest_runtest_protocol(item, nextitem):
    for is_last in (False, True):
        reports = runtestprotocol(item, nextitem=nextitem, log=False)
        is_again = not is_last and any(report.failed for report in reports)
        for report in reports:
            if report.failed and is_again:
                report.outcome = "rerun"
            item.ihook.pytest_runtest_logreport(report=report)
        if not is_again:
            return True
"""


@dataclass
class Launch:
    kernel: str
    data: str  # sound, empty (its output is there already) or unreadable
    new: str
    old: str | None  # None with no gate
    listed: str | None  # what the known failure was made from

    @property
    def behaviour(self):
        return "unreadable" if self.data == "unreadable" else self.new

    @property
    def is_compared(self):
        return self.behaviour in ERROR and (self.data, self.new) != ("empty", "right")

    @property
    def is_pinned(self):
        return self.listed == self.behaviour or (self.listed, self.behaviour) == ("far", "near")

    @property
    def is_green(self):
        if self.behaviour == "unreadable":
            return self.is_pinned
        if self.old is None:
            return not self.listed if self.new == "right" else self.is_pinned
        if STEP[self.new] < STEP[self.old]:
            return False
        if STEP[self.new] > STEP[self.old]:
            return self.new == "right" or self.is_pinned
        return self.new not in ERROR or ERROR[self.new] <= ERROR[self.old]


def draw_launch(chance, kernel, is_gate, health=7):
    data = chance.choices(["sound", "empty", "unreadable"], [8, 1, 1])[0]
    new = chance.choices(list(STATEMENTS), [health, 1, 1, 1, 1])[0]
    old = chance.choices([new, *STATEMENTS], [health, 1, 1, 1, 1, 1])[0] if is_gate else None
    launch = Launch(kernel, data, new, old, None)
    if data != "empty" and chance.random() < (0.1 if launch.behaviour == "right" else 0.75):
        launch.listed = chance.choice([*STATEMENTS][1:])
        if launch.behaviour != "right" and chance.random() < 0.7:
            launch.listed = launch.behaviour
    return launch


def write_launches(launches):
    words.write_capture(**dict.fromkeys(KERNELS, words.SOUND))
    for sequence, launch in enumerate(launches, 1):
        folder = Path("words", f"replay-{sequence:06}-{launch.kernel}")
        if launch.data == "empty":
            shutil.copy(folder / "gpu-output" / "alloc-0.bin", folder)
        elif launch.data == "unreadable":
            (folder / "alloc-0.bin").write_bytes(b"cut")
    words.source("new.ptx", **{each.kernel: STATEMENTS[each.new] for each in launches})
    if launches[0].old:
        olds = {each.kernel: STATEMENTS[each.old] for each in launches}
        words.source("old.ptx", "// the baseline", **olds)


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """The known failure of each launch, for each way to fail."""
    made = {}
    for way in (*list(STATEMENTS)[1:], "unreadable"):
        data, new = (way, "right") if way == "unreadable" else ("sound", way)
        with chdir(tmp_path_factory.mktemp(way)):
            write_launches([Launch(kernel, data, new, None, None) for kernel in KERNELS])
            run_forked(*REPLAY, "--d4r-json=run.json").expect(1)
            d4r("known-failures", "run.json", "known.toml").expect(0)
            made[way] = tomllib.loads(Path("known.toml").read_text())
    return made


REPLAY = "--d4r-capture=words", "--d4r-device=cpu", "--d4r-ptx=new.ptx"


def id_of(kernel):
    return f"words-{KERNELS.index(kernel) + 1:06}-{kernel}"


def narrowing(chance, may_name_items):
    """The kernels that stay, and the words that say so."""
    kept = sorted(chance.sample(KERNELS, chance.randint(2, 5)))
    ways = {
        "all": [],
        "option": [f"--d4r-kernel={kernel}" for kernel in kept],
        "keyword": ["-k", " or ".join(map(id_of, kept))],
    }
    if may_name_items:
        item = {kernel: f"pytest-d4r.py::test_replay[{id_of(kernel)}]" for kernel in KERNELS}
        ways["ids"] = [item[kernel] for kernel in kept]
        ways["deselect"] = [f"--deselect={item[each]}" for each in KERNELS if each not in kept]
    way = chance.choice(["all", *ways])
    return KERNELS if way == "all" else kept, ways[way], way


def results_of(*command):
    done = run_forked(*command, "--d4r-json=run.json")
    return done, json.loads(Path("run.json").read_text())["results"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_replay_or_a_gate_is_green_just_when_the_rule_says(seed, entries):
    chance = random.Random(seed)
    is_gate = chance.random() < 0.6
    health = 7 if seed % 2 else 0.5  # or few runs would be green, or few would mix their failures
    launches = [draw_launch(chance, kernel, is_gate, health) for kernel in KERNELS]
    write_launches(launches)
    command = [*REPLAY, *["--d4r-against=old.ptx"] * is_gate]
    known = {
        id_of(each.kernel): entries[each.listed]["profiles"]["cpu"][id_of(each.kernel)]
        for each in launches
        if each.listed
    }
    if known:
        Path("known.toml").write_text(tomli_w.dumps(entries["far"] | {"profiles": {"cpu": known}}))
        command.append("--d4r-known-failures=known.toml")
    users_test = chance.choice(["", "", *USERS_TESTS])
    if users_test:
        Path("test_own.py").write_text(f"import pytest\n{USERS_TESTS[users_test]}\n")
        command.append("test_own.py")
    kept, picks, way = narrowing(chance, may_name_items=not users_test)
    command += picks
    repeats = chance.choice(["", "", "plugin", "--lf", "shards"])

    asked = [each for each in launches if each.kernel in kept]
    failing = {each.kernel for each in asked if not each.is_green}
    is_green = not failing and any(each.is_compared for each in asked)

    if repeats == "shards" and way in ("all", "option"):
        for number in (1, 2):
            run_forked(*command, f"--d4r-shard={number}/2", f"--d4r-json={number}.json")
        done = d4r("merge", "1.json", "2.json", "--json=run.json")
        results = json.loads(Path("run.json").read_text())["results"]
    else:
        if repeats == "plugin":
            Path("conftest.py").write_text(RERUNS)
        done, results = results_of(*command)
    story = f"{launches}\n{command}\n{users_test} {repeats}\n{done.text}"
    assert done.status == (0 if is_green else 1), story
    assert sorted(each["kernel"] for each in results) == list(kept), story
    failed = {each["kernel"] for each in results if each["verdict"] == "failed"}
    assert failed == failing, story
    if repeats == "--lf" and (is_gate or failed):  # which a gate never takes for all
        assert run_forked(*command, "--lf").status == done.status, story


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_run_of_calls_is_green_just_when_the_rule_says(seed):
    chance = random.Random(seed)
    is_gate = chance.random() < 0.7
    launches = [draw_launch(chance, kernel, is_gate) for kernel in KERNELS[:2]]
    write_launches(launches)
    Path("test_calls.py").write_text(CALLS.format(names=KERNELS[:2], is_gate=is_gate))
    gate = ["--d4r-against=old.ptx"] * is_gate
    done, results = results_of("test_calls.py", *REPLAY[1:], *gate)
    # A call has no capture: only a baseline that runs can say what to expect of it.
    failing = [each.new not in ERROR or each.new != (each.old or "right") for each in launches]
    assert done.status == int(any(failing)), f"{launches}\n{done.text}"
    assert [each["outcome"] == "failed" for each in results] == failing


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    """Each refuses one instruction."""
    folder = tmp_path_factory.mktemp("compilers")
    return [build_compiler(folder / name, UNKNOWN=name) for name in ("popc", "brev")]


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_compile_only_run_is_green_just_when_the_rule_says(seed, compilers):
    chance = random.Random(seed)
    is_gate = chance.random() < 0.7
    uses = [chance.choice([(), (), ("popc",), ("brev",), ("popc", "brev")]) for _ in KERNELS[:3]]
    for kernel, opcodes in zip(KERNELS, uses, strict=False):
        statements = "\n".join(f"{opcode}.b32 word, word;" for opcode in opcodes)
        words.source(f"modules/{kernel}.ptx", **{kernel: statements})
    sides = [f"--d4r-zluda={compilers[0]}", *[f"--d4r-against={compilers[1]}"] * is_gate]
    done, results = results_of("--d4r-compile-only=gfx1100", "--d4r-modules=modules", *sides)
    failing = ["popc" in each and not (is_gate and "brev" in each) for each in uses]
    is_proved = any("popc" not in each and not (is_gate and each) for each in uses)
    assert done.status == int(any(failing) or not is_proved), f"{uses}\n{done.text}"
    assert [each["outcome"] == "failed" for each in results] == failing
