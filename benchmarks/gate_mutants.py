"""Mutation testing of the comparison and of the functions that decide pass or fail.

python -m benchmarks.gate_mutants [--all] [--seconds S] [--only FILE] [MODULE ...]

The mutations are mutmut's, and a few more. Its runner is not used: it leaves out properties and all
that stands outside functions, and it starts pytest for each mutant. Here each mutant gets a fork of
one process, in which the tests that reach its lines are called, the likeliest killer first.

The exit status is 1 if a mutant survives that `gate_mutants.toml` does not explain.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
import tomllib
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from itertools import product, zip_longest
from pathlib import Path
from types import CodeType, FunctionType

import libcst as cst
from libcst.metadata import MetadataWrapper, WhitespaceInclusivePositionProvider
from mutmut.mutation.mutators import mutation_operators

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "pytest_d4r"
TARGETS = sorted(PACKAGE.glob("judge/[a-z]*.py"))
TESTS = sorted(f"tests.judge.{path.stem}" for path in ROOT.glob("tests/judge/test_*.py"))
FRESH = ("pytest_d4r.judge", "tests.judge")
JUDGED = Path(__file__).with_suffix(".toml")
OPPOSITES = {"any": "all", "all": "any", "min": "max", "max": "min", "argmax": "argmin"}
SAME_AS_WRAPPING = ("string.lower", "string.upper")
MEMORY_LIMIT = 4 << 30
SLOW = 0.01  # seconds; such tests come last


@dataclass(frozen=True)
class Mutant:
    path: Path
    function: str  # the outermost one around it; empty for code that runs on import
    lines: range
    change: str
    source: str

    @property
    def key(self):
        """It has no line number, so that it outlasts edits elsewhere."""
        return f"{self.path.stem}.{self.function}: {self.change}"


def variants(node):
    for kind, name, operator in mutation_operators:
        if isinstance(node, kind) and name not in SAME_AS_WRAPPING:
            yield from operator(node)
    if isinstance(node, cst.Name) and node.value in OPPOSITES:
        yield node.with_changes(value=OPPOSITES[node.value])
    if isinstance(node, cst.BooleanOperation):
        for operand in (node.left, node.right):
            yield node.with_changes(left=operand, right=operand)
    if isinstance(node, cst.If):
        yield node.with_changes(test=cst.Name("False"))


def walk(node, scope=(), function=""):
    """Each node that can change what the code does, with the function around it."""
    if isinstance(node, cst.Annotation | cst.Decorator | cst.Assert | cst.Import | cst.ImportFrom):
        return
    yield node, function
    if isinstance(node, cst.ClassDef):
        scope = (*scope, node.name.value)
    for child in node.children:
        if isinstance(node, cst.FunctionDef) and child is node.body and not function:
            yield from walk(child, scope, ".".join((*scope, node.name.value)))
        else:
            yield from walk(child, scope, function)


def describe(old, new):
    """The change from one text to another, with a little of what stands around it."""
    start = len(os.path.commonprefix([old, new]))  # noqa: RUF071
    tail = len(os.path.commonprefix([old[start:][::-1], new[start:][::-1]]))  # noqa: RUF071
    before = old[:start].rpartition("\n")[2][-24:]
    after = old[len(old) - tail :].partition("\n")[0][:12]
    removed = old[start : len(old) - tail]
    added = new[start : len(new) - tail]
    words = [" ".join(text.split())[:40] for text in (removed, added)]
    return f"{before}«{words[0]}→{words[1]}»{after}".strip()


def mutants_of(path):
    text = path.read_text()
    starts = [0, 0]
    for line in text.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    wrapper = MetadataWrapper(cst.parse_module(text))
    places = wrapper.resolve(WhitespaceInclusivePositionProvider)
    seen = {text}
    for node, function in walk(wrapper.module):
        for variant in variants(node):
            old, new = (node.test, variant.test) if isinstance(node, cst.If) else (node, variant)
            place = places[old]
            start = starts[place.start.line] + place.start.column
            stop = starts[place.end.line] + place.end.column
            source = text[:start] + wrapper.module.code_for_node(new) + text[stop:]
            if source not in seen:
                seen.add(source)
                lines = range(place.start.line, place.end.line + 1)
                yield Mutant(path, function, lines, describe(text, source), source)


@cache
def tests_of(module_name):
    """Each test with its parameters, by its module, its function and a number.

    One that takes a fixture is left out, as only pytest can call it.
    """
    tests = {}
    for name, function in vars(importlib.import_module(module_name)).items():
        if name.startswith("test_"):
            marks = [m for m in getattr(function, "pytestmark", ()) if m.name == "parametrize"]
            for number, groups in enumerate(product(*(_parameters(*mark.args) for mark in marks))):
                keywords = {key: value for group in groups for key, value in group.items()}
                if len(keywords) == function.__code__.co_argcount:
                    tests[module_name, name, number] = partial(function, **keywords)
    return tests


def _parameters(names, rows):
    if isinstance(names, str):
        return [{names: row} for row in rows]
    return [dict(zip(names, row, strict=True)) for row in rows]


def trace_tests(tests, paths):
    """Runs them on the sound code. By file and line, the tests that reach it; and their times."""
    files = set(map(str, paths))
    reached = defaultdict(set)
    seconds = {}

    def tracer(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        reached[frame.f_code.co_filename, frame.f_lineno].add(name)
        return tracer

    threading.settrace(tracer)
    sys.settrace(tracer)
    for name, test in tests.items():
        started = time.process_time()
        test()
        seconds[name] = time.process_time() - started
    sys.settrace(None)
    threading.settrace(None)
    return reached, seconds


def in_turns(names, seconds):
    """The fastest case of every test function, then the second fastest of each, and so on."""
    by_function = defaultdict(list)
    for name in sorted(names, key=seconds.get):
        by_function[name[:2]].append(name)
    turns = [name for turn in zip_longest(*by_function.values()) for name in turn if name]
    return sorted(turns, key=lambda name: seconds[name] > SLOW)


def code_named(code, qualified_name):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if inner.co_qualname == qualified_name:
                return inner
            if found := code_named(inner, qualified_name):
                return found
    return None


class Bench:
    def __init__(self, budget, paths):
        self.budget = budget
        tests = {name: test for module in TESTS for name, test in tests_of(module).items()}
        self.reached, self.seconds = trace_tests(tests, paths)
        self.killers = defaultdict(list)  # by function, the latest first
        self.functions = {
            (each.__code__.co_filename, each.__code__.co_qualname): each
            for each in gc.get_objects()
            if isinstance(each, FunctionType)
        }
        ours = [module for name, module in sys.modules.items() if name.startswith("pytest_d4r")]
        # Neither a cached answer of the sound code nor a thread pool may reach a fork.
        for module in ours:
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
        gc.freeze()

    def order(self, mutant):
        file = str(mutant.path)
        names = set().union(*(self.reached[file, line] for line in mutant.lines))
        if not names:
            names = set().union(*(each for at, each in self.reached.items() if at[0] == file))
        likely = [name for name in self.killers[file, mutant.function] if name in names]
        # Any test may see a declaration, with no call into its file.
        others = [] if mutant.function else in_turns(self.seconds, self.seconds)
        return list(dict.fromkeys([*likely[:4], *in_turns(names, self.seconds), *others]))

    def plant(self, mutant):
        code = compile(mutant.source, str(mutant.path), "exec")
        if mutant.function:
            function = self.functions[str(mutant.path), mutant.function]
            mutated = code_named(code, mutant.function)
            function.__code__ = mutated
            return
        # Code that runs on import needs a fresh judge. Each test's module follows when it is due.
        tests_of.cache_clear()
        for name in list(sys.modules):
            if name.startswith(FRESH) and name != "tests.judge.oracle":
                del sys.modules[name]
        get_code = SourceFileLoader.get_code
        SourceFileLoader.get_code = lambda loader, name: (
            code if loader.path == str(mutant.path) else get_code(loader, name)
        )

    def try_tests(self, mutant, order):
        """In the fork. 0 if it survives, and else 1 more than the killer's place, or 250."""
        self.plant(mutant)
        place = 249
        try:
            importlib.import_module(f"pytest_d4r.judge.{mutant.path.stem}")
            deadline = time.process_time() + self.budget
            for place, name in enumerate(order):  # noqa: B007
                if time.process_time() + self.seconds[name] > deadline:
                    continue
                test = tests_of(name[0])[name]
                # A loop that never ends is a failure too.
                signal.setitimer(signal.ITIMER_PROF, 0.5 + 4 * self.seconds[name])
                test()
                signal.setitimer(signal.ITIMER_PROF, 0)
        except BaseException:
            return 1 + min(place, 249)
        return 0

    def survives(self, mutant):
        order = self.order(mutant)
        child = os.fork()
        if not child:
            status = 255
            try:
                resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
                status = self.try_tests(mutant, order)
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 255:
            raise RuntimeError(f"cannot plant {mutant.key}")
        if 0 < status < 250:
            killers = self.killers[str(mutant.path), mutant.function]
            killers[:] = dict.fromkeys([order[status - 1], *killers])
        return status == 0


def _adopt(bench):
    global _bench
    _bench = bench


def _survives(mutant):
    return _bench.survives(mutant)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("modules", nargs="*", help="such as metrics; all by default")
    parser.add_argument("--all", action="store_true", help="try the explained survivors too")
    parser.add_argument("--only", type=Path, help="try only those that an earlier output lists")
    parser.add_argument("--seconds", type=float, default=10, help="of tests, for each mutant")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    judged = {
        key: group["kind"]
        for group in tomllib.loads(JUDGED.read_text()).get("survivors", ())
        for key in group["mutants"]
    }
    by_name = {path.stem: path for path in TARGETS}
    paths = [by_name[name] for name in options.modules or by_name]
    mutants = [mutant for path in paths for mutant in mutants_of(path)]
    if options.only:
        listed = options.only.read_text()
        mutants = [mutant for mutant in mutants if f" {mutant.key}\n" in listed]
    warnings.simplefilter("ignore")
    bench = Bench(options.seconds, paths)
    # If these died, a broken bench would be counting every mutant as killed.
    for function in ("", mutants[-1].function):
        path = mutants[-1].path
        if not bench.survives(Mutant(path, function, range(1), "", path.read_text())):
            sys.exit("the tests fail in a fork of the sound code")
    tried = [mutant for mutant in mutants if options.all or mutant.key not in judged]
    tally = Counter(judged[each.key] for each in mutants if not options.all and each.key in judged)
    with multiprocessing.get_context("fork").Pool(options.jobs, _adopt, (bench,)) as pool:
        for mutant, survives in zip(tried, pool.imap(_survives, tried, 20), strict=True):
            kind = judged.get(mutant.key, "unexplained") if survives else "killed"
            if kind == "unexplained":
                print(f"survives at line {mutant.lines[0]}: {mutant.key}", flush=True)
            tally[kind] += 1
    counts = ", ".join(f"{count:,} {kind}" for kind, count in tally.most_common())
    print(f"{len(mutants):,} mutants: {counts}")
    return 1 if tally["unexplained"] else 0


if __name__ == "__main__":
    sys.exit(main())
