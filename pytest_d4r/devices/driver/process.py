"""Starts a worker, asks it things, and survives its death."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from pytest_d4r.errors import DeviceError
from pytest_d4r.support.processes import kill_tree

_LOG_TAIL = 16 << 10


class WorkerProcess:
    def __init__(self, environment: Mapping[str, str], descriptors: tuple[int, ...]) -> None:
        self.log = ""  # what the driver printed during the last request
        self._stderr = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pytest_d4r.devices.driver.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env={
                **environment,
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                "OPENBLAS_NUM_THREADS": "1",  # starting its pool is most of NumPy's import time
            },
            pass_fds=descriptors,
        )
        # A thread, because Windows cannot wait on a pipe with a time limit.
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        arguments = self._process.stdout, self._replies
        threading.Thread(target=_collect, args=arguments, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, doing: str, method: str, *arguments: Any, timeout: float = 0) -> Any:
        assert self._process.stdin
        try:
            with suppress(OSError):  # a dead worker shows as the end of its replies
                pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
                self._process.stdin.flush()
            reply = self._replies.get(timeout=timeout or None)
        except queue.Empty:
            kill_tree(self._process)
            reply = False, f"Timeout: {doing} did not end within {timeout:.3g} s and was stopped"
        except BaseException:
            self.close()  # Ctrl-C or pytest-timeout: the worker may be stuck for good
            raise
        succeeded, value = reply or (False, f"the driver crashed during {doing}: {self._ending()}")
        self.log = self._take_log()
        if succeeded:
            return value
        raise DeviceError(value + (f"\nThe driver's stderr:\n{self.log}" if self.log else ""))

    def kill(self) -> None:
        kill_tree(self._process)

    def close(self) -> None:
        self.kill()
        self._stderr.close()
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        kill_tree(self._process)
        status = self._process.returncode
        with suppress(ValueError):
            return signal.Signals(-status).name
        return f"exit status {status}"

    def _take_log(self) -> str:
        if not (size := self._stderr.seek(0, os.SEEK_END)):
            return ""
        self._stderr.seek(max(size - _LOG_TAIL, 0))
        text = self._stderr.read().decode(errors="replace").strip()
        self._stderr.truncate(0)
        self._stderr.seek(0)
        return text


def _collect(stream: IO[bytes], replies: "queue.SimpleQueue[Any]") -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(stream))
    replies.put(None)
