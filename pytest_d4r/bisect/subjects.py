"""What a search through commits builds and tests: ZLUDA's library, or its offline compiler."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from pytest_d4r.bisect.judge import CannotTell, Judge, nothing_to_bisect
from pytest_d4r.devices.compiler.compilers import compiler_in, find_compiler
from pytest_d4r.judge.evidence import Evidence
from pytest_d4r.judge.known_failures import KnownFailures
from pytest_d4r.judge.outcome import outcome
from pytest_d4r.judge.words import Direction
from pytest_d4r.run import compile_results as results
from pytest_d4r.run.bench import Bench
from pytest_d4r.run.device import Side
from pytest_d4r.run.rerun import rerun_command
from pytest_d4r.run.session import Session
from pytest_d4r.run.units import Unit, find_units
from pytest_d4r.support import progress
from pytest_d4r.support.text import counted
from pytest_d4r.zluda.discovery import library_in


@dataclass(frozen=True)
class Failure:
    id: str  # of the launch or the module
    reason: str
    command: str  # shows it again
    kept: tuple[Path, Path] | None = None  # the good and the bad module, where no library differs


class Subject(Protocol):
    """Each path is what the build of one commit made."""

    def start(self, good: Path, bad: Path) -> list[str]:
        """Chooses the failure to follow. Returns remarks on that choice."""

    def failure_of(self, built: Path) -> Failure | None:
        """Raises `CannotTell` if another failure hides it."""

    def close(self) -> None: ...


def subject_of(session: Session) -> "_Compiles | _Replays":
    """Its `product_in` finds what a build made in a worktree."""
    return _Compiles(session) if session.plan.targets else _Replays(session)


class _Replays:
    def __init__(self, session: Session) -> None:
        self.product_in: Callable[[Path], Path | None] = library_in
        self._session = session
        self._good: Side | None = None

    def _open(self, library: Path) -> Side:
        plan = self._session.plan
        choice = plan.candidate.other_side(str(library), "--build")
        return self._session.open(choice, plan.only_switches)

    def start(self, good: Path, bad: Path) -> list[str]:
        self._good = self._open(good)
        self._settings = replace(self._session.plan.settings, against=str(good))
        self._judge = Judge(self._session, self._good, self._open(bad))
        return self._judge.remarks

    def failure_of(self, built: Path) -> Failure | None:
        device = self._open(built)
        if found := self._judge.shown_by(device):
            command = rerun_command(found.case, device, self._settings)
            return Failure(found.case.id, found.reason, command)
        return None

    def close(self) -> None:
        if self._good:
            self._good.close()


class _Compiles:
    """Follows the first module that stops compiling, or else the first that grows too much."""

    def __init__(self, session: Session) -> None:
        self.product_in: Callable[[Path], Path | None] = compiler_in
        self._plan = session.plan

    def _bench(self, built: Path) -> Bench:
        candidate = find_compiler(str(built), "--library")
        return Bench(self._plan, self._plan.only_switches, candidate, self._good, KnownFailures({}))

    def start(self, good: Path, bad: Path) -> list[str]:
        self._good = find_compiler(str(good), "--library")
        bench = self._bench(bad)
        units, _ = find_units(self._plan)
        jobs = [(unit, target) for target in self._plan.targets for unit in units]
        failing: dict[Direction, tuple[Unit, str, Evidence]] = {}
        for unit, target in jobs:
            evidence = bench.examine(unit, target).evidence
            if direction := outcome(evidence).direction:
                failing.setdefault(direction, (unit, target, evidence))
            if direction is Direction.NEW_ERROR:
                break
        worst = failing.get(Direction.NEW_ERROR) or failing.get(Direction.GREW)
        if not worst:
            raise nothing_to_bisect(counted(len(jobs), "compile"))
        self._unit, self._target, self._evidence = worst
        progress.show(f"following {self._unit.id} on {self._target}")
        return ["no kernel ran, and no output was compared"]

    def failure_of(self, built: Path) -> Failure | None:
        bench = self._bench(built)
        evidence = bench.examine(self._unit, self._target).evidence
        verdict = outcome(evidence)
        if verdict.direction not in (Direction.NEW_ERROR, Direction.GREW):
            return None
        reason = verdict.reasons[0].partition("\n")[0]
        if _kind(evidence) == _kind(self._evidence):
            command = results.rerun_command(bench, self._unit, self._target)
            return Failure(self._unit.id, reason, command)
        if verdict.direction is Direction.NEW_ERROR:
            raise CannotTell(f"{self._unit.id}: {reason}")
        return None

    def close(self) -> None:
        pass


def _kind(evidence: Evidence) -> str:
    return evidence.fault.kind if evidence.fault else ""
