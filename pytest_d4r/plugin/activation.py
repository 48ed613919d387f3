"""Registers our hooks with a pytest run that uses us."""

import sys
import threading
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin.collection import Collection
from pytest_d4r.plugin.host import Host
from pytest_d4r.plugin.items import ItemHooks
from pytest_d4r.plugin.remote import RemoteWorkers
from pytest_d4r.plugin.reports import ReportFiles
from pytest_d4r.plugin.startup import Startup
from pytest_d4r.plugin.summary import Summary
from pytest_d4r.support import progress
from pytest_d4r.support.processes import sigterm_as_interrupt
from pytest_d4r.support.text import printable

_HOST = pytest.StashKey[Host]()
_ONE_LINE_AT_A_TIME = threading.Lock()


def activate(config: pytest.Config) -> Host:
    if _HOST not in config.stash:
        try:
            config.stash[_HOST] = _register(config)
        except D4rError as error:
            raise pytest.UsageError(printable(str(error))) from None
    return config.stash[_HOST]


def _register(config: pytest.Config) -> Host:
    reports = None if hasattr(config, "workerinput") else ReportFiles.claim(config)
    signals = ExitStack()
    signals.enter_context(sigterm_as_interrupt())
    config.add_cleanup(signals.close)
    host = Host(config)
    plugins: list[object] = [host]
    if host.settings.compile_only:
        from pytest_d4r.plugin.compile_items import CompileRun

        host.compiles = CompileRun(host)
        plugins.append(host.compiles)
    else:
        plugins += [Collection(host), ItemHooks(host)]
    if reports:
        startup = Startup(host)
        startup.check_options()
        plugins += [startup, Summary(host, startup, reports)]
        if host.has_remote_workers:
            plugins.append(RemoteWorkers())
    if host.request.is_standalone:
        config.args = []
    for plugin in plugins:
        config.pluginmanager.register(plugin)
    config.add_cleanup(progress.redirect(partial(_show_progress, config)))
    return host


def _show_progress(config: pytest.Config, line: str) -> None:
    capture = config.pluginmanager.get_plugin("capturemanager")
    with _ONE_LINE_AT_A_TIME, capture.global_and_fixture_disabled() if capture else nullcontext():
        print(printable(line), file=sys.stderr, flush=True)
