"""`run.log`, the only place that holds sampler state."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from pytest_d4r.capture.store import open_blob
from pytest_d4r.launch import Blob
from pytest_d4r.support.digests import digest
from pytest_d4r.support.files import cache_root, write_atomic
from pytest_d4r.support.locks import exclusive

# What the log last said of a handle: the line's `key=value` fields, and `size` for a linear one.
Fields = dict[str, str]
Handles = dict[int, dict[int, Fields]]

_CHUNK = 4 << 20
_LONGEST_LINE = 1024
_WORTH_CACHING = 32 << 20
_CACHE_VERSION = "1"
_LINE = re.compile(
    rb"launch\[(\d{1,18})\] "
    rb"|cuTexObjectCreate ([^\r\n]{0,400}? result=0 object=0x([0-9a-fA-F]{1,16}))"
    rb"|d4rRegisterLinearTexture object=0x([0-9a-fA-F]{1,16}) ([^\r\n]{0,200})"
)
_FIELD = re.compile(r"(\w+)=(\S+)")


def read_handles(log: Blob, wanted: Mapping[int, list[int]]) -> Handles:
    """For each wanted sequence number, the state of its texture handles at that launch."""
    if log.path is None or log.size < _WORTH_CACHING:
        with open_blob(log) as stream:
            return scan(stream, wanted)
    # Parallel workers and later runs share one pass over a large log.
    identity = (_CACHE_VERSION, log.path, log.size, log.path.stat().st_mtime_ns, wanted)
    cached = cache_root() / "logs" / f"{digest(repr(identity))}.json"
    with exclusive(cached.with_suffix(".lock")):
        try:
            return {sequence: dict(rows) for sequence, rows in json.loads(cached.read_bytes())}
        except (OSError, ValueError, TypeError):
            with open_blob(log) as stream:
                handles = scan(stream, wanted)
            write_atomic(cached, json.dumps([[n, [*rows.items()]] for n, rows in handles.items()]))
            return handles


def scan(stream: BinaryIO, wanted: Mapping[int, list[int]]) -> Handles:
    tracked = {handle for handles in wanted.values() for handle in handles}
    lines: dict[int, bytes] = {}
    found: Handles = {}
    for chunk in _whole_lines(stream):
        for launch, created, handle, linear_handle, linear in _LINE.findall(chunk):
            if launch:
                if (sequence := int(launch)) in wanted and sequence not in found:
                    found[sequence] = {h: _fields(lines[h]) for h in wanted[sequence] if h in lines}
            elif (number := int(handle or linear_handle, 16)) in tracked:
                earlier = lines.get(number, b"").partition(b" size=")[0]
                lines[number] = created or earlier + b" size=" + linear
        if len(found) == len(wanted):
            break
    return found


def _fields(line: bytes) -> Fields:
    return dict(_FIELD.findall(line.decode("latin-1")))


def _whole_lines(stream: BinaryIO) -> Iterator[bytes]:
    rest = b""
    while chunk := stream.read(_CHUNK):
        # Dropping NULs turns UTF-16 lines into ASCII, also where encodings are mixed.
        data = rest + chunk.replace(b"\0", b"")
        cut = max(data.rfind(b"\n") + 1, len(data) - _LONGEST_LINE)
        rest = data[cut:]
        yield data[:cut]
    yield rest
