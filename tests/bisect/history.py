"""A repository of the ZLUDA test double, in which one commit starts to miscompile."""

import shlex
import subprocess

from tests import doubles

BUILD = "sh build.sh"
CULPRIT, UNBUILDABLE = 21, (15, 16)


def git(folder, *words):
    identity = "-c", "user.name=test", "-c", "user.email=test"
    return subprocess.run(
        ["git", "-C", folder, *identity, *words], check=True, capture_output=True, text=True
    ).stdout.strip()


def write_history(folder, target, fault, count=32, unbuildable=UNBUILDABLE, culprit=CULPRIT):
    """Returns the commits, oldest first. Each build adds a line to `builds` beside `folder`."""
    folder.mkdir()
    git(folder, "init")
    command = shlex.join(
        doubles.compile_command("driver.c", "target/release/libnvcuda.so", TARGET=target)
    )
    (folder / "build.sh").write_text(
        f"echo >> {folder.parent / 'builds'}\nmkdir -p target/release && {command}\n"
    )
    commits = []
    for number in range(count):
        head = (
            f"// revision {number}\n"
            + f'#define FAULT "{fault}"\n' * (number >= culprit)
            + "#error broken\n" * (number in unbuildable)
        )
        (folder / "driver.c").write_text(head + (doubles.FOLDER / "zluda_like.c").read_text())
        git(folder, "add", "--all")
        git(folder, "commit", "--message", f"Revision {number}")
        commits.append(git(folder, "rev-parse", "HEAD"))
    return commits
