"""A search through the commits of a kernel's source, on one device."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pytest_d4r.bisect.git import complete_checkout, worktree
from pytest_d4r.bisect.judge import CannotTell, Judge
from pytest_d4r.bisect.subjects import Failure
from pytest_d4r.errors import BuildError, InputError, UsageError
from pytest_d4r.model import Module
from pytest_d4r.run.cases import Case, Inputs
from pytest_d4r.run.edits import Edit
from pytest_d4r.run.plan import Plan
from pytest_d4r.run.rerun import rerun_command
from pytest_d4r.run.selection import select
from pytest_d4r.run.session import Session
from pytest_d4r.support.files import cache_root, staged_folder, write_atomic
from pytest_d4r.support.outputs import mark_cache


def cases_with(plan: Plan, candidate: Edit, baseline: Edit | None = None) -> dict[str, Case]:
    """The plan's cases by id, as if --d4r-ptx and --d4r-against had named these files."""
    inputs = Inputs(plan.settings)
    inputs.forced = candidate
    inputs.baseline_edit = baseline
    return {case.id: case for case in select(inputs, plan.narrowing).cases}


class Sources:
    """Both the builder and the subject of such a search. What it builds is a commit's source file.

    Each commit gets a worktree, so that its source is compiled with that commit's headers.
    """

    def __init__(self, session: Session, repository: Path, source: str) -> None:
        if session.plan.settings.ptx or session.plan.targets:
            raise UsageError("--source cannot be used with --ptx or --compile-only")
        self._session = session
        self._repository = repository
        self._source = source
        self._worktrees = ExitStack()
        self._trees: dict[str, Path] = {}  # by commit
        self._edits: dict[Path, Edit] = {}

    def build(self, commit: str) -> Path:
        if commit not in self._trees:
            self._trees[commit] = self._worktrees.enter_context(worktree(self._repository, commit))
            complete_checkout(self._trees[commit], self._repository)
        tree = self._trees[commit]
        path = tree / self._source
        try:
            edit = Edit(path, self._session.plan.settings, moved=(self._repository, tree))
            cases_with(self._session.plan, edit)
        except (InputError, UsageError) as error:
            raise BuildError(str(error)) from None
        self._edits[path] = edit
        return path

    def _cases(self, built: Path) -> dict[str, Case]:
        return cases_with(self._session.plan, self._edits[built], self._edits[self._good])

    def start(self, good: Path, bad: Path) -> list[str]:
        self._good = good
        self._device = self._session.checked_candidate()
        cases = [each for each in self._cases(bad).values() if each.edited and each.baseline_edited]
        self._judge = Judge(self._session, self._device, self._device, cases)
        return self._judge.remarks

    def failure_of(self, built: Path) -> Failure | None:
        cases = self._cases(built)
        if not cases[self._judge.worst.case.id].edited:
            raise CannotTell(f"{self._source} does not define {self._judge.worst.case.kernel}")
        found = self._judge.shown_by(self._device, cases)
        if not found:
            return None
        case = found.case
        assert case.baseline_edited
        good = self._keep(case.baseline_edited(self._device.info))
        bad = self._keep(case.module(self._device))
        settings = replace(self._session.plan.settings, ptx=bad, against=str(good))
        command = rerun_command(case, self._device, settings)
        return Failure(case.id, found.reason, command, kept=(good, bad))

    def _keep(self, module: Module) -> Path:
        """The worktrees go when the search ends, so the answer names PTX in the cache."""
        folder = cache_root(self._session.plan.settings.cache_dir) / "bisect" / module.digest
        path = folder / "module.ptx"
        if not path.is_file():
            with staged_folder(folder) as staged:
                write_atomic(mark_cache(staged) / path.name, module.image)
        return path

    def close(self) -> None:
        self._worktrees.close()
