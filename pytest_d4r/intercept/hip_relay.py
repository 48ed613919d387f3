"""Gives a captured program an emulated GPU, which runs in our process and not in its own.

The program may have no Python, or another one. So hip_relay.c sends us each call of HIP, and reads
and writes the program's memory as we ask.
"""

import os
import select
import socket
import struct
import threading
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from pytest_d4r.devices.emulator.hip.environment import (
    EmulatedGpu,
    emulated_environment,
    emulated_libraries,
)
from pytest_d4r.devices.emulator.hip.memory import release_all
from pytest_d4r.devices.emulator.hip.runtime import Runtime, Status, require
from pytest_d4r.devices.emulator.hip.server import ARGUMENT_BYTES, answer
from pytest_d4r.errors import UsageError
from pytest_d4r.model import Array
from pytest_d4r.support import progress
from pytest_d4r.support.programs import ProgramKind, program_kind
from pytest_d4r.support.text import printable
from pytest_d4r.zluda import discovery
from pytest_d4r.zluda.switches import Switches

_CALL = struct.Struct(f"<120sQ{ARGUMENT_BYTES}s")
_REQUEST = struct.Struct("<3Q")
_DRIVER = "libcuda.so.1"


def program_environment(gpu: EmulatedGpu, build: str | None) -> dict[str, str]:
    """Ours, changed so that a program loads that ZLUDA, and ZLUDA the emulated ROCm."""
    searched = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if each]
    drivers = [path for folder in searched if (path := Path(folder, _DRIVER)).is_file()]
    if build is None:
        build = str(drivers[0].absolute()) if drivers else ""
    elif not build:
        raise UsageError("--zluda needs a value. Is a shell variable unset?")
    zluda, _ = discovery.require(build)
    home = zluda.cache_home(Switches(), None)
    # A build that `cargo` made has no file of the name that programs ask for.
    link = home / "driver" / _DRIVER
    link.parent.mkdir(exist_ok=True)
    if link.resolve() != zluda.library.resolve():
        link.unlink(missing_ok=True)
        with suppress(FileExistsError):  # another capture was quicker
            link.symlink_to(zluda.library)
    folders = [str(link.parent), str(zluda.library.parent)]
    # Its cuBLAS and the like are linked to ROCm's maths libraries, and must at least load.
    others = sorted({path.resolve() for path in zluda.library.parent.glob("lib*.so*")})
    binaries = [
        path for path in others if path.is_file() and program_kind(path) is ProgramKind.BINARY
    ]
    environment = emulated_environment(
        discovery.with_library_folders(dict(os.environ), folders),
        [gpu],
        [zluda.library, *binaries],
        home,
    )
    # By name, since a path with a space cannot be preloaded.
    preloaded = [path.name for path in emulated_libraries(environment)]
    environment["LD_PRELOAD"] = " ".join([*preloaded, environment.get("LD_PRELOAD", "")]).strip()
    return environment


class _Verb(IntEnum):
    READ = 0
    WRITE = 1
    MAP = 2
    UNMAP = 3
    RETURN = 4


class _Gone(BaseException):
    """The program has ended. It is no `Exception`, which the runtime would take for its own bug."""


class _Thread:
    """One of the program's."""

    def __init__(self, connection: socket.socket) -> None:
        self.ordinal = 0
        self.capture_mode = 0
        self._connection = connection

    def ask(self, verb: _Verb, address: int, number: int, data: memoryview | bytes = b"") -> None:
        try:
            self._connection.sendall(_REQUEST.pack(verb, address, number))
            self._connection.sendall(data)
        except OSError:
            raise _Gone from None

    def read(self, address: int, size: int) -> bytes:
        self.ask(_Verb.READ, address, size)
        return _receive(self._connection, size)

    def read_into(self, target: Array, address: int) -> None:
        self.ask(_Verb.READ, address, target.nbytes)
        _receive_into(self._connection, target.data)

    def write(self, address: int, data: Array) -> None:
        self.ask(_Verb.WRITE, address, data.nbytes, data.data)

    def map(self, address: int, size: int, descriptor: int) -> None:
        self.ask(_Verb.MAP, address, size)
        with suppress(OSError):  # which shows below
            socket.send_fds(self._connection, [b"\0"], [descriptor])
        require(any(_receive(self._connection, 1)), Status.OUT_OF_MEMORY)

    def unmap(self, address: int, size: int) -> None:
        self.ask(_Verb.UNMAP, address, size)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    _receive_into(connection, memoryview(data))
    return bytes(data)


def _receive_into(connection: socket.socket, room: memoryview) -> None:
    while room:
        try:
            count = connection.recv_into(room)
        except OSError:
            count = 0
        if not count:
            raise _Gone
        room = room[count:]


def serve(environment: Mapping[str, str], connection: socket.socket) -> None:
    """One process of the program, until it ends, though a kernel of its may never."""
    hip = Runtime(environment, lambda line: progress.show(printable(line)))
    threading.Thread(target=_answer_calls, args=(hip, connection.dup()), daemon=True).start()
    ending = select.poll()
    ending.register(connection, select.POLLHUP)
    ending.poll()


def _answer_calls(hip: Runtime, connection: socket.socket) -> None:
    threads: dict[int, _Thread] = {}
    with connection, suppress(_Gone):
        while True:
            name, number, arguments = _CALL.unpack(_receive(connection, _CALL.size))
            thread = threads.setdefault(number, _Thread(connection))
            had_failed = hip.failure
            status = answer(hip, thread, name.rstrip(b"\0").decode(), arguments)
            if hip.failure and not had_failed:
                hip.say(f"d4r: {hip.failure}")
            thread.ask(_Verb.RETURN, 0, status)
    release_all(hip)
