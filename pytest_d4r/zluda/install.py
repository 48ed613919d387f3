"""Installing and removing ZLUDA builds."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from pytest_d4r.errors import BuildError, UsageError
from pytest_d4r.support import progress
from pytest_d4r.support.digests import digest, file_sha256
from pytest_d4r.support.files import reason, staged_folder
from pytest_d4r.support.locks import exclusive
from pytest_d4r.support.tables import listing
from pytest_d4r.zluda.archives import unpack
from pytest_d4r.zluda.discovery import installs_root
from pytest_d4r.zluda.download import download
from pytest_d4r.zluda.record import RECORD_NAME, Install
from pytest_d4r.zluda.releases import Release


def install(release: Release, folder: Path | None = None, sha256: str = "") -> Install:
    """Does nothing if `folder` already holds this very archive, whole."""
    sha256, folder = sha256.lower(), (folder or installs_root() / release.name).resolve()
    if not re.fullmatch(r"([0-9a-f]{64})?", sha256):
        raise UsageError(f"--sha256 takes 64 hexadecimal digits, not {sha256!r}")
    if release.place.startswith("http:") and not sha256:
        raise UsageError(
            f"{release.place} is not HTTPS, so anyone could change it. Give its --sha256."
        )
    with (
        exclusive(installs_root() / ".locks" / digest(str(folder))),
        tempfile.TemporaryDirectory() as scratch,
    ):
        old, path = (
            Install.read(folder),
            Path(scratch, "archive") if release.is_url else Path(release.place),
        )
        kept = _foreign_files(folder, old)
        wanted = sha256 if release.is_url else _verified(path, release, sha256)
        is_current = old and old.source == release.place and wanted in ("", old.sha256)
        if old and is_current and not old.missing and "cudart.dll" not in kept:
            return old
        if release.is_url:
            progress.show(f"downloading {release.place}")
            with path.open("wb") as stream:
                download(release.place, stream, release.if_missing)
            wanted = _verified(path, release, sha256)
        with staged_folder(folder) as staged:
            unpack(path, release.place, staged, flatten=release.is_fork)
            new = Install(staged, release.place, wanted, tuple(_files(staged)))
            new.write()
            for name in set(kept) - {*new.files, "cudart.dll"}:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / name, staged / name, follow_symlinks=False)
    installed = Install(folder, new.source, new.sha256, new.files)
    installed.check_whole()
    return installed


def _verified(path: Path, release: Release, sha256: str) -> str:
    if (found := file_sha256(path)) != (sha256 or found):
        raise BuildError(
            f"{release.place} has the SHA-256 {found}, not {sha256}. Nothing was installed."
        )
    return found


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _foreign_files(folder: Path, old: Install | None) -> list[str]:
    """The user's own files, which a new install keeps."""
    if old:
        return [name for name in _files(folder) if name not in (*old.files, RECORD_NAME)]
    if not folder.exists() or (folder.is_dir() and not os.listdir(folder)):
        return []
    if (folder / "cudart.dll").is_file():  # the mark of the fork's outdated layout
        return [
            name for name in _files(folder) if "/" in name or not name.endswith((".dll", ".exe"))
        ]
    raise UsageError(
        f"{folder} holds files that `d4r zluda install` did not make. Choose another with --into."
    )


def installs() -> list[Install]:
    folders = [
        *sorted(installs_root().glob("[!.]*")),
        *map(Path, filter(None, [os.environ.get("ZLUDA")])),
    ]
    return list(filter(None, map(Install.read, folders)))


def remove(place: str) -> tuple[Path, list[str]]:
    """Returns the folder, and the files in it that were not ours and stay."""
    found = Install.read(installs_root() / place) or Install.read(Path(place).absolute())
    if not found:
        names = listing([each.folder.name for each in installs()])
        raise UsageError(
            f"`d4r zluda install` did not make {place}, so it stays. Installed: {names}"
        )
    try:
        for name in (*found.files, RECORD_NAME):
            (found.folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot remove {error.filename}: {reason(error)}. Is it in use?"
        ) from None
    for inner in sorted(
        {parent for name in found.files for parent in Path(name).parents}, reverse=True
    ):
        with suppress(OSError):
            (found.folder / inner).rmdir()
    return found.folder, _files(found.folder)
