"""Runs pytest in a fork of a process that has the slow imports behind it.

A fresh interpreter spends most of a short run importing. Tests of what is imported when, and of
signals, start a real one with `helpers.run`.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
from pathlib import Path

# pytest warns of each plugin that was imported before it could rewrite that plugin's asserts.
_QUIET = "-Wignore::pytest.PytestAssertRewriteWarning"
_SECONDS = 400


def start_server():
    """Before any test changes the folder or the environment, which the server would keep."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a fork would not get its threads
    multiprocessing.set_forkserver_preload(["tests.forked", "tests.warm"])
    multiprocessing.forkserver.ensure_running()


def pytest_main(words):
    """Its exit status and its output."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        arguments = list(map(str, words)), dict(os.environ), log
        child = multiprocessing.get_context("forkserver").Process(target=_run, args=arguments)
        child.start()
        try:
            child.join(_SECONDS)
        finally:
            child.kill()
        return child.exitcode, log.read_text(errors="replace")


def _run(words, environment, log):
    import pytest

    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.dont_write_bytecode = False
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.exit(int(pytest.main([_QUIET, *words])))
