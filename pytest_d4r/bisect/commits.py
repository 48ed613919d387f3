"""The commit, or the patch of a series, that breaks a launch."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_d4r.bisect.answer import Answer
from pytest_d4r.bisect.judge import Judge, Regression
from pytest_d4r.bisect.worktree import Builder, git, resolve, worktree
from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.replay.devices import OpenDevice, open_device, side_settings
from pytest_d4r.replay.rig import Rig
from pytest_d4r.replay.trial import rerun_command
from pytest_d4r.support import progress
from pytest_d4r.support.files import cache_root, leaves_folder
from pytest_d4r.support.tables import listing


@dataclass(frozen=True)
class Project:
    repository: Path
    build: str
    library: str = ""

    def __post_init__(self) -> None:
        if leaves_folder(self.library):
            raise UsageError(
                "--library takes a path inside the repository, such as target/release/libnvcuda.so"
            )


def bisect_commits(rig: Rig, project: Project, good: str, bad: str) -> Answer:
    good, bad = resolve(project.repository, good), resolve(project.repository, bad)
    if good == bad or git(project.repository, "merge-base", good, bad) != good:
        raise UsageError("--good must be an ancestor of --bad")
    with worktree(project.repository, bad) as tree:
        search = _Search(
            rig, project, tree, lambda commit: git(tree, "log", "-1", "--format=%h %s", commit)
        )
        return search.run("commit", good, bad)


def bisect_patches(
    rig: Rig, project: Project, base: str, places: Sequence[Path], good: str
) -> Answer:
    patches = [file for place in places for file in _patch_files(place)]
    with worktree(project.repository, resolve(project.repository, base)) as tree:
        names = {resolve(tree, "HEAD"): f"{base} with no patch"}
        for patch in patches:
            git(tree, "apply", "--index", "--whitespace=nowarn", str(patch))
            git(tree, "commit", "--no-gpg-sign", "--allow-empty", "--message", patch.name)
            names[resolve(tree, "HEAD")] = patch.name
        *earlier, last = names
        if not (starts := [commit for commit in earlier if good in ("", names[commit])]):
            raise UsageError(
                "--good takes a patch before the last one: "
                f"{listing([p.name for p in patches[:-1]])}"
            )
        return _Search(rig, project, tree, names.__getitem__).run("patch", starts[0], last)


def _patch_files(place: Path) -> list[Path]:
    files = [place] if place.is_file() else sorted([*place.glob("*.patch"), *place.glob("*.diff")])
    if not files:
        raise UsageError(f"{place} is no patch, and holds no .patch or .diff file")
    return files


class _Search:
    def __init__(
        self, rig: Rig, project: Project, tree: Path, name_of: Callable[[str], str]
    ) -> None:
        self._rig, self._tree, self._name_of = rig, tree, name_of
        self._builder = Builder(
            tree, project.build, project.library, cache_root(rig.settings.cache_dir) / "bisect"
        )

    def _open(self, commit: str) -> OpenDevice:
        settings = side_settings(self._rig.settings, str(self._builder.build(commit)))
        return open_device(settings, self._rig.only_switches())

    def _endpoint(self, commit: str) -> OpenDevice:
        try:
            return self._open(commit)
        except BuildError as error:
            raise UsageError(
                f"both ends must build, and {self._name_of(commit)} does not: {error}"
            ) from None

    def _mark(self, *words: str) -> None:
        with suppress(UsageError):  # git fails once only skipped commits are left
            git(self._tree, "bisect", *words)

    def run(self, noun: str, good: str, bad: str) -> Answer:
        cases, goods = self._rig.selection.cases, [good]
        skipped: list[str] = []
        with closing(self._endpoint(good)) as baseline:
            judge = Judge(cases, baseline, self._endpoint(bad))
            git(self._tree, "bisect", "start", "--no-checkout", bad, good)
            while set(suspects := git(self._tree, "rev-list", bad, "--not", *goods).split()) - {
                bad,
                *skipped,
            }:
                commit = resolve(self._tree, "BISECT_HEAD")
                if commit in (bad, *goods, *skipped):
                    raise BuildError(f"git bisect is stuck at {commit}")
                try:
                    verdict = "bad" if judge.first_regression(self._open(commit)) else "good"
                except (BuildError, UsageError) as error:
                    verdict = "skip"
                    progress.show(str(error))
                progress.show(f"{verdict}: {self._name_of(commit)}")
                self._mark(verdict, commit)
                if verdict == "bad":
                    bad = commit
                else:
                    (goods if verdict == "good" else skipped).append(commit)
            regression = judge.first_regression(culprit := self._open(bad))
        if not regression:
            return Answer(
                False,
                [
                    f"{self._name_of(bad)} failed once and then passed. Look for a flaky launch "
                    "with --d4r-repeat."
                ],
            )
        return self._answer(noun, suspects, regression, baseline, culprit, skipped)

    def _answer(
        self,
        noun: str,
        suspects: list[str],
        found: Regression,
        good: OpenDevice,
        bad: OpenDevice,
        skipped: list[str],
    ) -> Answer:
        names = list(map(self._name_of, suspects))
        lines = [f"the first bad {noun} is {names[0]}"]
        if len(names) > 1:
            lines = [
                f"the first bad {noun} is one of these, and all but the first do not build:",
                *names,
            ]
        settings = replace(self._rig.settings, against=str(good.info.library))
        facts = {
            noun: suspects[0] if noun == "commit" else names[0],
            "suspects": names,
            "launch": found.case.id,
        }
        facts |= {
            "skipped": list(map(self._name_of, skipped)),
            "good_library": str(good.info.library),
            "bad_library": str(bad.info.library),
        }
        return Answer(
            len(names) == 1,
            [*lines, f"{found.case.id}: {found.reason}"],
            rerun_command(found.case, bad, settings),
            facts,
        )
