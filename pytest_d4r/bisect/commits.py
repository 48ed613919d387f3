"""The commit, or the patch of a series, that breaks a launch."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pytest_d4r.bisect.answer import Answer
from pytest_d4r.bisect.git import Builder, commit_series, git, resolve, worktree
from pytest_d4r.bisect.judge import CannotTell
from pytest_d4r.bisect.sources import Sources
from pytest_d4r.bisect.subjects import Failure, Subject, subject_of
from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.run.session import Session
from pytest_d4r.support import progress
from pytest_d4r.support.files import cache_root, leaves_folder
from pytest_d4r.support.sources import is_source
from pytest_d4r.support.text import listing


@dataclass(frozen=True)
class Project:
    repository: Path
    build: str
    library: str = ""
    source: str = ""  # of kernels, in place of a build of ZLUDA

    def __post_init__(self) -> None:
        if bool(self.build) == bool(self.source) or (self.source and self.library):
            raise UsageError(
                "give --build for a repository of ZLUDA, or else --source for one of kernels"
            )
        if self.source and (leaves_folder(self.source) or not is_source(self.source)):
            raise UsageError(
                "--source takes a .cu file, a header or a .ptx file by its path inside the "
                "repository, such as kernels/blur.cu"
            )
        if leaves_folder(self.library):
            raise UsageError(
                "--library takes a path inside the repository, such as target/release/libnvcuda.so"
            )


def bisect_commits(session: Session, project: Project, good: str, bad: str) -> Answer:
    good = resolve(project.repository, good)
    bad = resolve(project.repository, bad)
    if good == bad or git(project.repository, "merge-base", good, bad) != good:
        raise UsageError("--good must be an ancestor of --bad")
    with worktree(project.repository, bad) as tree:
        name_of = partial(git, tree, "log", "-1", "--format=%h %s")
        search = _Search(session, project, tree, name_of)
        return search.run("commit", good, bad)


def bisect_patches(
    session: Session, project: Project, base: str, places: Sequence[Path], good: str
) -> Answer:
    patches = [file for place in places for file in _patch_files(place)]
    with worktree(project.repository, resolve(project.repository, base)) as tree:
        names = {resolve(tree, "HEAD"): f"{base} with no patch"}
        names |= commit_series(tree, patches)
        *earlier, last = names
        starts = [commit for commit in earlier if not good or names[commit] == good]
        if not starts:
            choices = listing([patch.name for patch in patches[:-1]])
            raise UsageError(f"--good takes a patch before the last one: {choices}")
        search = _Search(session, project, tree, name_of=names.__getitem__)
        return search.run("patch", starts[0], last)


def _patch_files(place: Path) -> list[Path]:
    patches = (each for each in place.glob("*") if each.suffix.lower() in (".patch", ".diff"))
    files = [place] if place.is_file() else sorted(patches)
    if not files:
        raise UsageError(f"{place} is no patch, and holds no .patch or .diff file")
    return files


class _Search:
    """Drives `git bisect` in our worktree. The builder makes what the subject then tests."""

    def __init__(
        self, session: Session, project: Project, tree: Path, name_of: Callable[[str], str]
    ) -> None:
        self._tree = tree
        self._name_of = name_of
        self._skipped: list[str] = []
        self._subject: Subject
        self._builder: Builder | Sources
        if project.source:
            top = Path(git(project.repository, "rev-parse", "--show-toplevel"))
            self._subject = self._builder = Sources(session, top, project.source)
        else:
            subject = subject_of(session)
            self._subject = subject
            self._builder = Builder(
                tree=tree,
                command=project.build,
                library=project.library,
                kept=cache_root(session.plan.settings.cache_dir) / "bisect",
                product_in=subject.product_in,
            )

    def _endpoint(self, commit: str) -> Path:
        try:
            return self._builder.build(commit)
        except BuildError as error:
            raise UsageError(
                f"both ends must build, and {self._name_of(commit)} does not: {error}"
            ) from None

    def run(self, noun: str, good: str, bad: str) -> Answer:
        with closing(self._subject) as subject:
            baseline = self._endpoint(good)
            remarks = subject.start(baseline, self._endpoint(bad))
            suspects = self._narrow(good, bad)
            culprit = self._builder.build(suspects[0])
            with suppress(CannotTell):
                if found := subject.failure_of(culprit):
                    answer = self._answer(noun, suspects, found, good=baseline, bad=culprit)
                    return replace(answer, lines=[*answer.lines, *remarks])
        name = self._name_of(suspects[0])
        line = f"{name} failed once and then did not. Look for a flaky launch with --d4r-repeat."
        return Answer(is_found=False, lines=[line])

    def _narrow(self, good: str, bad: str) -> list[str]:
        """The first bad commit, and then any before it that could not be tested."""
        goods = [good]
        git(self._tree, "bisect", "start", "--no-checkout", bad, good)
        while True:
            suspects = git(self._tree, "rev-list", "--topo-order", bad, "--not", *goods).split()
            if set(suspects) <= {bad, *self._skipped}:
                return suspects
            commit = resolve(self._tree, "BISECT_HEAD")
            if commit in (bad, *goods, *self._skipped):
                raise BuildError(f"git bisect is stuck at {commit}")
            mark = self._test(commit)
            progress.show(f"{mark}: {self._name_of(commit)}")
            with suppress(UsageError):  # git fails once only skipped commits are left
                git(self._tree, "bisect", mark, commit)
            if mark == "bad":
                bad = commit
            elif mark == "good":
                goods.append(commit)
            else:
                self._skipped.append(commit)

    def _test(self, commit: str) -> str:
        """In git bisect's words."""
        try:
            return "bad" if self._subject.failure_of(self._builder.build(commit)) else "good"
        except (BuildError, UsageError, CannotTell) as error:
            progress.show(str(error))
            return "skip"

    def _answer(
        self, noun: str, suspects: list[str], found: Failure, good: Path, bad: Path
    ) -> Answer:
        names = list(map(self._name_of, suspects))
        good, bad = found.kept or (good, bad)
        lines = [f"the first bad {noun} is {names[0]}"]
        if len(names) > 1:
            untested = "all but the first do not build, or fail in another way"
            lines = [f"the first bad {noun} is one of these, and {untested}:", *names]
        facts = {
            noun: suspects[0] if noun == "commit" else names[0],
            "suspects": names,
            "launch": found.id,
            "skipped": list(map(self._name_of, self._skipped)),
            "good_library": str(good),
            "bad_library": str(bad),
        }
        return Answer(
            is_found=len(names) == 1,
            lines=[*lines, f"{found.id}: {found.reason}"],
            reproduce=found.command,
            facts=facts,
        )
