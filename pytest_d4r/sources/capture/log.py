"""`run.log`, the only place that holds sampler state."""

import heapq
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from pytest_d4r.model import Blob
from pytest_d4r.sources.capture.store import open_blob
from pytest_d4r.support.digests import digest, stamp
from pytest_d4r.support.files import cache_root, write_atomic
from pytest_d4r.support.locks import exclusive
from pytest_d4r.support.owned import mark_cache

# What the log last said of a handle: the line's `key=value` fields, and `size` for a linear one.
Fields = dict[str, str]
Handles = dict[int, dict[int, Fields]]

_CHUNK = 4 << 20
_LONGEST_LINE = 1024
_WORTH_CACHING = 32 << 20
_CACHE_VERSION = "1"
# Three patterns, because one that starts with plain text is searched for many times faster.
_LAUNCH = re.compile(rb"launch\[(\d{1,18})\] ")
_CREATED = re.compile(
    rb"cuTexObjectCreate (?P<fields>[^\r\n]{0,400}? "
    rb"result=0 object=0x(?P<handle>[0-9a-fA-F]{1,16}))"
)
_LINEAR = re.compile(
    rb"d4rRegisterLinearTexture object=0x(?P<handle>[0-9a-fA-F]{1,16}) "
    rb"(?P<fields>[^\r\n]{0,200})"
)
_FIELD = re.compile(r"(\w+)=(\S+)")


def read_handles(log: Blob, wanted: Mapping[int, list[int]], cache_dir: Path | None) -> Handles:
    """For each wanted sequence number, the state of its texture handles at that launch."""
    if log.path is None or log.size < _WORTH_CACHING:
        with open_blob(log) as stream:
            return scan(stream, wanted)
    # Parallel workers and later runs share one pass over a large log.
    identity = (_CACHE_VERSION, log.path, stamp(log.path), wanted)
    cached = mark_cache(cache_root(cache_dir) / "logs" / digest(repr(identity))) / "handles.json"
    with exclusive(cached.with_suffix(".lock")):
        try:
            return {sequence: dict(rows) for sequence, rows in json.loads(cached.read_bytes())}
        except (OSError, ValueError, TypeError):
            with open_blob(log) as stream:
                handles = scan(stream, wanted)
            # As pairs, since JSON would turn the numbers that are keys into strings.
            pairs = [(sequence, list(rows.items())) for sequence, rows in handles.items()]
            write_atomic(cached, json.dumps(pairs))
            return handles


def scan(stream: BinaryIO, wanted: Mapping[int, list[int]]) -> Handles:
    tracked = {handle for handles in wanted.values() for handle in handles}
    lines: dict[int, bytes] = {}
    found: Handles = {}
    for chunk in _whole_lines(stream):
        matches = (pattern.finditer(chunk) for pattern in (_LAUNCH, _CREATED, _LINEAR))
        for match in heapq.merge(*matches, key=re.Match.start):
            if match.re is _LAUNCH:
                sequence = int(match[1])
                if sequence in wanted and sequence not in found:
                    logged = [handle for handle in wanted[sequence] if handle in lines]
                    found[sequence] = {handle: _fields(lines[handle]) for handle in logged}
            elif (number := int(match["handle"], 16)) in tracked:
                fields = match["fields"]
                if match.re is _LINEAR:  # it adds a size to the sampler that the handle has
                    sampler = lines.get(number, b"").partition(b" size=")[0]
                    fields = sampler + b" size=" + fields
                lines[number] = fields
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
        # A log with no line ends must not pile up in `rest`.
        cut = max(data.rfind(b"\n") + 1, len(data) - _LONGEST_LINE)
        rest = data[cut:]
        yield data[:cut]
    yield rest
