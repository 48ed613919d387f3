"""A series shaped like d4r's: it edits a submodule, and the build rewrites a tracked file."""

import sys
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_d4r.bisect.git import Builder, commit_series, worktree
from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.support.outputs import is_cache
from tests.bisect import history
from tests.bisect.history import git
from tests.helpers import d4r, edit

# The "library" is the text of all that went into it.
BUILD = "cp helpers.cpp helpers.bc && cat helpers.bc ext/llvm/*.cpp > libnvcuda.so"


def repository_of(name, files):
    Path(name).mkdir()
    git(name, "init")
    for file, text in files.items():
        Path(name, file).write_text(f"{text}\n")
    git(name, "add", "--all")
    git(name, "commit", "--message=Base")
    return Path(name).absolute()


def edit_of(file, old, new):
    return f"--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


@pytest.fixture
def repository():
    """Its submodule's origin is gone, so only the user's copy can serve."""
    llvm = repository_of("llvm", {"sink.cpp": "sink0"})
    folder = repository_of("repo", {"helpers.cpp": "helpers0", "helpers.bc": "prebuilt"})
    git(folder, "-c", "protocol.file.allow=always", "submodule", "add", llvm, "ext/llvm")
    git(folder, "commit", "--message=Add LLVM")
    llvm.rename("gone")
    return folder


@pytest.fixture
def patches():
    texts = {
        "0002.patch": edit_of("helpers.cpp", "helpers0", "helpers1"),
        "0003.patch": edit_of("helpers.cpp", "helpers1", "helpers2")
        + edit_of("ext/llvm/sink.cpp", "sink0", "sink1")
        + "--- /dev/null\n+++ b/ext/llvm/added.cpp\n@@ -0,0 +1 @@\n+added\n",
        "0004.patch": edit_of("ext/llvm/sink.cpp", "sink1", "sink2"),
    }
    for name, text in texts.items():
        Path(name).write_text(text)
    return [Path(name).absolute() for name in texts]


def test_each_step_builds_with_just_its_patches_and_the_users_checkout_stays(repository, patches):
    Path("repo/ext/llvm/sink.cpp").write_text("work in progress")
    configuration = Path("repo/.git/config").read_text()
    with worktree(repository, "HEAD") as tree:
        commits = {name: commit for commit, name in commit_series(tree, patches).items()}
        builder = Builder(tree, BUILD, "", Path("kept").absolute())
        for name, expected in [
            ("0004.patch", "helpers2 added sink2"),
            ("0002.patch", "helpers1 sink0"),
            ("0003.patch", "helpers2 added sink1"),
        ]:
            library = builder.build(commits[name])
            assert library.read_text().split() == expected.split()
            assert is_cache(library.parent)
    assert Path("repo/ext/llvm/sink.cpp").read_text() == "work in progress"
    assert git("repo/ext/llvm", "status", "--short") == "M sink.cpp"
    assert Path("repo/.git/config").read_text() == configuration


def test_a_wrong_base_is_named(repository, patches):
    with worktree(repository, "HEAD") as tree, pytest.raises(UsageError, match="Is --base the"):
        commit_series(tree, patches[1:])


def test_a_kept_library_is_not_used_once_the_build_script_has_changed(tmp_path):
    script = tmp_path / "my build.py"
    with worktree(repository_of("repo", {"a": ""}), "HEAD") as tree:
        for text in ("first", "second"):
            script.write_text(f"open('libnvcuda.so', 'w').write('{text}')")
            builder = Builder(tree, f'"{sys.executable}" "{script}"', "", tmp_path / "kept")
            assert builder.build("HEAD").read_text() == text


def test_a_library_behind_a_link_is_neither_deleted_nor_taken_for_new(tmp_path):
    Path("mine/release").mkdir(parents=True)
    Path("mine/release/libnvcuda.so").write_text("mine")
    with worktree(repository_of("repo", {"a": ""}), "HEAD") as tree:
        (tree / "target").symlink_to(tmp_path / "mine")
        with pytest.raises(BuildError, match="did not write"):
            Builder(tree, "true", "", tmp_path / "kept").build("HEAD")
    assert Path("mine/release/libnvcuda.so").read_text() == "mine"


@pytest.mark.parametrize("has_copy", [False, True])
def test_a_submodule_that_the_user_lacks_comes_from_its_origin(
    repository, patches, monkeypatch, has_copy
):
    Path("gone").rename("llvm")
    git("llvm", "commit", "--allow-empty", "--message=Newer than the user's copy")
    newer = git("llvm", "rev-parse", "HEAD")
    git("repo", "update-index", "--cacheinfo", f"160000,{newer},ext/llvm")
    git("repo", "config", "--file=.gitmodules", "submodule.ext/llvm.shallow", "true")
    git("repo", "add", ".gitmodules")
    git("repo", "commit", "--message=Update LLVM")
    if not has_copy:
        git("repo", "submodule", "deinit", "--force", "--all")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    configuration = Path("repo/.git/config").read_text()
    with worktree(repository, "HEAD") as tree:
        *_, last = commit_series(tree, patches)
        library = Builder(tree, BUILD, "", Path("kept").absolute()).build(last)
        assert git(tree / "ext/llvm", "rev-parse", "HEAD") == newer
    assert library.read_text().split() == ["helpers2", "added", "sink2"]
    assert Path("repo/.git/config").read_text() == configuration


def test_the_patch_that_breaks_a_submodule_is_found(capture, host_driver, tmp_path):
    history.write_history(tmp_path / "repo", host_driver, "", count=1, unbuildable=(), culprit=1)
    llvm = repository_of("llvm", {"fault.h": "// none"})
    git("repo", "-c", "protocol.file.allow=always", "submodule", "add", llvm, "ext/llvm")
    edit(Path("repo/driver.c"), "// revision 0", '#include "ext/llvm/fault.h"')
    git("repo", "commit", "--all", "--message=Add LLVM")
    Path("series").mkdir()
    steps = ["// none", "// harmless", '#define FAULT "mul.rn.f32=>mul.rz.f32"']
    for number, (old, new) in enumerate(pairwise(steps), 2):
        Path(f"series/000{number}.patch").write_text(edit_of("ext/llvm/fault.h", old, new))
    words = "--repo=repo", "--patches=series", f"--build={history.BUILD}", "--capture=capture"
    d4r("bisect", "patches", *words, "--frame=2").expect(0, "the first bad patch is 0003.patch")
