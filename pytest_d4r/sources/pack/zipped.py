"""Version 1 of a pack, which is read and no longer written."""

import json
import zipfile
import zlib
from pathlib import Path

from pytest_d4r.model import Blob
from pytest_d4r.sources.pack.frames import damaged
from pytest_d4r.support import limits
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import reason
from pytest_d4r.support.tables import Table

_VERSION = 1
_INDEX = "index.json"
_ZIP_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


class ZipArchive:
    """A zip file that holds each distinct content once, and an index from names to contents."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._zip = zipfile.ZipFile(path)
            data = json.loads(self._member(_INDEX, limits.TEXT_BYTES))
        except _ZIP_ERRORS as error:
            raise damaged(path, reason(error)) from None
        index = Table({"index": data}, str(path)).table("index")
        index.check_version(_VERSION)
        files = index.table("files")
        self.files = {name: files.text(name) for name in files}

    def blob(self, name: str, limit: int) -> Blob:
        try:
            return Blob.of(self._member(self.files[name], limit))
        except _ZIP_ERRORS as error:
            raise damaged(self._path, reason(error)) from None

    def contents_name(self, name: str) -> str:
        return self.files[name]  # a member is named by its digest

    def verify(self) -> None:
        """Any zip tool can add a member, so that counts as a change too."""
        members = set(self.files.values())
        try:
            for name in (set(self._zip.namelist()) - {_INDEX}) | members:
                if name not in members or digest(self._member(name)) != name:
                    raise ValueError(f"{name} was added or changed")
        except _ZIP_ERRORS as error:
            raise damaged(self._path, reason(error)) from None

    def close(self) -> None:
        self._zip.close()

    def _member(self, name: str, limit: int = limits.ALLOCATION_BYTES) -> bytes:
        size = self._zip.getinfo(name).file_size
        limits.check(size, min(limit, limits.ALLOCATION_BYTES), f"a member of {self._path}")
        return self._zip.read(name)
