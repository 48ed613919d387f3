"""On the controller, before any test: finds wrong use, opens the devices, and briefs workers."""

from contextlib import suppress
from typing import Any

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin import options
from pytest_d4r.plugin.host import Host
from pytest_d4r.run.destinations import claim_outputs
from pytest_d4r.support.outputs import Output
from pytest_d4r.support.text import printable


class Startup:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._device_name = ""  # what `auto` chose here
        self.header: list[str] = []
        self.shown: list[str] = []  # what of it was known in time for pytest's header

    @property
    def _lets_workers_start_first(self) -> bool:
        """With `auto`, one choice must be made here for all of them."""
        settings = self._host.settings
        is_named = settings.device != "auto" or bool(settings.zluda or settings.compile_only)
        return (
            is_named
            and bool(self._host.worker_specs)
            and not (settings.install or settings.texture)
        )

    def check_options(self) -> None:
        host = self._host
        host.request.refuse_idle_options(host.config)
        claim_outputs([Output(*named) for named in host.destinations().items()], host.settings)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if not self._lets_workers_start_first:
            self._open()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        if not self._lets_workers_start_first:
            return
        config = self._host.config
        try:
            self._open()
        except pytest.UsageError:
            config.option.no_summary = True  # or syrupy warns of workers that never ran
            raise
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal and terminal.showheader and self.header:
            terminal.write("".join(f"\n{line}" for line in self.pytest_report_header()) + "\n")

    def _open(self) -> None:
        host = self._host
        is_wanted = options.is_asked(host.config) or host.request.asked.gate or host.compiles
        if not is_wanted or host.has_remote_workers:
            return
        if host.compiles:
            self.header += host.compiles.header()
            return
        with host.ending_the_run():
            plan = host.plan
            if host.settings.capture or host.settings.recipe:
                self.header += plan.selection.remarks
        if host.only_collects:
            return
        for switches in plan.switch_sets:
            candidate = host.sides(switches)[0]
            self._device_name = candidate.name
            self.header += host.describe(candidate)
        if host.worker_specs:
            host.session.close()  # the workers open their own

    def pytest_report_header(self) -> list[str]:
        self.shown = list(dict.fromkeys(self.header))
        return [printable(f"d4r {line}") for line in self.shown]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        from pytest_d4r.support.snapshot_files import read_snapshot_files

        request = self._host.request.to_plain()
        if self._device_name:  # so that no worker makes another choice
            request["values"] = request["values"] | {"device": self._device_name}
        envelopes = read_snapshot_files(self._host.settings.snapshot_folder)
        node.workerinput["d4r"] = {"request": request, "envelopes": envelopes}
        host = self._host
        if node.gateway.spec.popen and host.reports_a_shard and not host.compiles:
            with suppress(D4rError):  # the run meets it again, where it can be reported properly
                node.workerinput["d4r"]["launches_digest"] = host.launches_digest
