"""Stopping child processes."""

import subprocess
from contextlib import suppress
from typing import Any

import psutil


def kill_tree(process: "subprocess.Popen[Any]") -> None:
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()
