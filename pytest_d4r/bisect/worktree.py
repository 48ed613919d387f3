"""A git worktree of our own, and the libraries that are built in it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_d4r.build.tools import Runner
from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.support import progress
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import reason, staged_folder
from pytest_d4r.zluda.discovery import library_in

# Commits of patches need an author, and git's messages must not be translated.
_ENVIRONMENT = {
    **{f"GIT_{who}_{what}": "d4r" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
    "LC_ALL": "C",
}


def git(folder: Path, *words: str) -> str:
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *words]
    inherited = {
        k: v
        for k, v in os.environ.items()
        if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    try:
        done = subprocess.run(
            command, capture_output=True, env=inherited | _ENVIRONMENT, check=False
        )
    except OSError as error:
        raise UsageError(f"cannot run git: {reason(error)}") from None
    if done.returncode:
        said = (done.stderr + done.stdout).decode(errors="replace").strip()
        raise UsageError(f"`git {' '.join(words)}` failed in {folder}: {said}")
    return done.stdout.decode(errors="replace").strip()


def resolve(repository: Path, revision: str) -> str:
    return git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


@contextmanager
def worktree(repository: Path, commit: str) -> Iterator[Path]:
    """The user's own checkout, branches and bisection stay as they are."""
    with tempfile.TemporaryDirectory(prefix="d4r-bisect-") as scratch:
        folder = Path(scratch, "tree")
        git(repository, "worktree", "add", "--detach", str(folder), commit)
        try:
            yield folder
        finally:
            with suppress(UsageError):
                git(repository, "worktree", "remove", "--force", "--force", str(folder))


@dataclass(frozen=True)
class Builder:
    tree: Path
    command: str
    library: str  # inside the tree; empty for ZLUDA's usual places
    kept: Path

    def build(self, commit: str) -> Path:
        """The library, kept by the commit's contents. Raises `BuildError` if it does not build."""
        folder = self.kept / digest(
            git(self.tree, "rev-parse", f"{commit}^{{tree}}"), self.command, self.library
        )
        if not (folder.is_dir() and any(folder.iterdir())):
            git(self.tree, "checkout", "--force", "--detach", commit)
            while old := self._product():  # so that a build that makes nothing cannot pass
                old.unlink()
            git(self.tree, "checkout", "--force", "--detach", commit)
            progress.show(f"building {commit[:10]}")
            shell = [os.environ.get("COMSPEC", "cmd"), "/c"] if os.name == "nt" else ["sh", "-c"]
            Runner().run("the build", [*shell, self.command], folder=self.tree)
            if not (product := self._product()):
                raise BuildError(
                    f"the build made no {self.library or 'ZLUDA library'}. Name it with --library."
                )
            with staged_folder(folder) as staged:
                shutil.copy2(product, staged)
        os.utime(folder)  # pruning goes by last use
        return next(folder.iterdir())

    def _product(self) -> Path | None:
        if self.library:
            return path if (path := self.tree / self.library).is_file() else None
        return library_in(self.tree)
