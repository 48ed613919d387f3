"""Starts a worker, perhaps under the wrapper of --d4r-wrap, asks it things, and survives its death.

A wrapper may use the standard streams itself and close other descriptors, so the worker finds its
channel by name: a Unix socket in a private folder, or a named pipe on Windows.
"""

import os
import pickle
import queue
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from pytest_d4r.errors import DeviceError, TimeLimitError, UsageError
from pytest_d4r.support.processes import kill_tree, split_command

START_SECONDS = 120
_END_SECONDS = 10
_LOG_BYTES = 16 << 10
_WINDOWS_STATUSES = {
    0xC0000005: "access violation",
    0xC00000FD: "stack overflow",
    0xC0000409: "abort",
}


class WorkerCrashed(DeviceError):
    """The worker ended in the middle of a request."""


class WorkerProcess:
    """`log` is what was printed during the last request, or under a wrapper since the start."""

    def __init__(self, environment: Mapping[str, str], wrapper: str = "") -> None:
        self.log = ""
        self._is_wrapped = bool(wrapper)
        self._command = wrapper_command(wrapper) if wrapper else []
        # Starting OpenBLAS's pool is most of NumPy's import time.
        self._environment = {**environment, "OPENBLAS_NUM_THREADS": "1"}
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Any = None

    def start(self, descriptor: int | None) -> None:
        """The worker gets a copy of `descriptor`, on systems where memory is shared by one."""
        with closing(Rendezvous()) as rendezvous:
            script = Path(__file__).with_name("start.py")
            self._process = subprocess.Popen(
                [*self._command, sys.executable, "-P", str(script), rendezvous.address],
                stdin=subprocess.PIPE if self._is_wrapped else subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=self._environment,
                # The keeper must outlive a signal to our whole group, to clean up after it.
                start_new_session=self._is_wrapped,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            self._connection = rendezvous.wait(lambda: self.is_alive, START_SECONDS)
        if not self._connection:
            if self.is_alive:
                raise self._timed_out("start-up", START_SECONDS)
            if self._is_wrapped:
                problem = f"the wrapper ended before it started the worker: {self._ending()}"
                raise DeviceError(self._with_log(problem))
            raise self._crashed("start-up")
        with suppress(OSError):  # a dead worker shows at the first request
            self._connection.send([os.path.abspath(path) for path in sys.path if path])
            if descriptor is not None:
                send_handle(self._connection, descriptor, self._process.pid)

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ask(self, doing: str, method: str, *arguments: Any, timeout: float = 0) -> Any:
        self.send(doing, method, *arguments, timeout=timeout)
        return self.receive(doing, timeout)

    def send(self, doing: str, method: str, *arguments: Any, timeout: float = 0) -> None:
        """The first half of `ask`. The next call must be `receive`."""
        with self._exchanging(doing):
            if not self._send((method, arguments), timeout):
                raise self._timed_out(doing, timeout)

    def receive(self, doing: str, timeout: float) -> Any:
        with self._exchanging(doing):
            if not self._connection.poll(timeout or None):
                raise self._timed_out(doing, timeout)
            succeeded, value = self._connection.recv()
        if succeeded:
            self._read_log()
            return value
        if self._is_wrapped:
            # What the wrapper says of this failure may come only at its end, and would otherwise
            # be held against the next launch.
            self._wind_up(_END_SECONDS)
        value.args = (self._with_log(str(value)),)
        raise value

    @contextmanager
    def _exchanging(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise self._crashed(doing) from None
        except DeviceError:
            raise
        except BaseException:
            self.kill()  # Ctrl-C or pytest-timeout: the worker may be stuck for good
            raise

    def finish(self, timeout: float) -> None:
        """Lets the worker and its wrapper end by themselves, and raises the wrapper's finding."""
        assert self._process
        seconds = max(timeout, _END_SECONDS) if timeout else None
        self.ask("the release of memory", "release", timeout=seconds or 0)
        has_ended = self._wind_up(seconds)
        self._read_log()
        if summary := summary_of_findings(self.log):
            problem = f"the wrapper reported a fault: {summary}"
        elif not has_ended:
            problem = f"Timeout: the wrapper did not end within {seconds:.3g} s and was stopped"
        elif self._process.returncode:
            problem = f"the wrapper reported a fault: {self._ending()}"
        else:
            return
        raise DeviceError(self._with_log(problem))

    def kill(self) -> None:
        if not (process := self._process):
            return
        if process.stdin:
            process.stdin.close()  # at which the keeper ends the wrapper and all that it started
            self._wait(_END_SECONDS)
        kill_tree(process)

    def close(self) -> None:
        self.kill()
        if self._connection:
            self._connection.close()
        self._output.close()

    def _send(self, request: object, timeout: float) -> bool:
        """False if the time ran out, as it does when a debugger has stopped the worker."""
        if not (self._is_wrapped and timeout):
            send_request(self._connection, request)
            return True
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            self.kill()

        watchdog = threading.Timer(timeout, give_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            send_request(self._connection, request)
        except OSError:
            if not is_late.is_set():
                raise
        finally:
            watchdog.cancel()
        return not is_late.is_set()

    def _wind_up(self, seconds: float | None) -> bool:
        """Whether everything ended by itself in time."""
        try:
            with suppress(OSError):
                send_request(self._connection, None)
            return self._wait(seconds)
        finally:
            self.kill()

    def _wait(self, seconds: float | None) -> bool:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return not self.is_alive

    def _timed_out(self, doing: str, seconds: float) -> DeviceError:
        self.kill()
        problem = f"Timeout: {doing} did not end within {seconds:.3g} s and was stopped"
        return TimeLimitError(self._with_log(problem))

    def _crashed(self, doing: str) -> WorkerCrashed:
        self._wait(_END_SECONDS)  # a debugger has yet to print its backtrace
        self.kill()
        return WorkerCrashed(self._with_log(f"the driver crashed during {doing}: {self._ending()}"))

    def _ending(self) -> str:
        assert self._process
        status = self._process.returncode
        if status in _WINDOWS_STATUSES:
            return _WINDOWS_STATUSES[status]
        if sys.platform != "win32":
            with suppress(ValueError):
                return signal.Signals(status - 128 if self._is_wrapped else -status).name
        return f"exit status {status}"

    def _with_log(self, problem: str) -> str:
        self._read_log()
        heading = "The wrapper's output" if self._is_wrapped else "The driver's stderr"
        return f"{problem}\n{heading}:\n{self.log}" if self.log else problem

    def _read_log(self) -> None:
        """Of a long log, both ends: a checker's first finding, and a crash's last words."""
        size = os.fstat(self._output.fileno()).st_size
        if not size:
            self.log = ""
            return
        self._output.seek(0)
        data = self._output.read(min(size, 2 * _LOG_BYTES))
        if size > 2 * _LOG_BYTES:
            self._output.seek(size - _LOG_BYTES)
            data = data[:_LOG_BYTES] + b"\n[...]\n" + self._output.read(_LOG_BYTES)
        self.log = data.decode(errors="replace").replace("\r\n", "\n").strip()
        if not self._is_wrapped:  # a wrapper may be writing at this very moment
            self._output.truncate(0)
        self._output.seek(0, os.SEEK_END)  # on Windows, the writers share this position


_LONGEST_TEMPORARY_FOLDER = 70  # a socket's whole path must fit about 100 bytes
_POLL_SECONDS = 0.05


def send_request(connection: Any, request: object) -> None:
    """A request may hold a whole arena. A socket takes it as a stream, which spares two copies."""
    if sys.platform == "win32":
        connection.send_bytes(pickle.dumps(request, pickle.HIGHEST_PROTOCOL))
    else:
        with open(connection.fileno(), "wb", closefd=False) as stream:
            pickle.dump(request, stream, pickle.HIGHEST_PROTOCOL)


class Rendezvous:
    """Takes one connection. Once it is closed, nothing of it is left on disk."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self.address = self._new_address()
        self._listener = self._cleanup.enter_context(Listener(self.address))
        self._accepted: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A thread, because a Listener cannot wait with a time limit.
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def wait(self, is_coming: Callable[[], bool], seconds: float) -> Any:
        """The connection, or None if the worker is no longer coming or the time is up."""
        deadline = time.monotonic() + seconds
        while is_coming() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self._accepted.get(timeout=_POLL_SECONDS)
        return None

    def close(self) -> None:
        if self._thread.is_alive():
            with suppress(OSError), Client(self.address):  # wakes the thread
                self._thread.join(1)
        self._cleanup.close()

    def _accept(self) -> None:
        with suppress(OSError):
            self._accepted.put(self._listener.accept())

    def _new_address(self) -> str:
        if sys.platform == "win32":
            return rf"\\.\pipe\d4r-{secrets.token_hex(16)}"
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > _LONGEST_TEMPORARY_FOLDER:
            parent = "/tmp"
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="d4r-", dir=parent))
        return os.path.join(folder, "worker")


# These exit with 0 whatever they find, unless they are told otherwise.
_CHECKERS = ("compute-sanitizer", "valgrind")
_EXIT_OPTION = "--error-exitcode"
# Their last line also tells, even when a script starts them and drops the exit status.
_SUMMARY_OF_FINDINGS = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: [1-9].*")


def wrapper_command(wrapper: str) -> list[str]:
    """The words that go before the worker's own."""
    words = split_command(wrapper)
    program = shutil.which(words[0]) if words else None
    if not program:
        raise UsageError(f"--d4r-wrap: {wrapper!r} does not start with a program that can be run")
    options = words[1:]
    if Path(program).stem in _CHECKERS and not any(w.startswith(_EXIT_OPTION) for w in options):
        options.insert(0, f"{_EXIT_OPTION}=1")
    keeper = Path(__file__).with_name("keeper.py")
    return [sys.executable, "-P", str(keeper), program, *options]


def summary_of_findings(output: str) -> str:
    match = _SUMMARY_OF_FINDINGS.search(output)
    return match[0].strip() if match else ""
