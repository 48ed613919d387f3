"""`-n auto`."""

import os
from contextlib import closing, suppress

import pytest

from pytest_d4r.errors import D4rError
from pytest_d4r.plugin.host import Host
from pytest_d4r.run.capacity import worker_count


def auto_worker_count(config: pytest.Config) -> int | None:
    """None leaves the choice to xdist."""
    if config.getoption("collectonly") or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    with suppress(D4rError):  # the run meets it again, where it can be reported properly
        host = Host(config)
        if host.settings.compile_only:
            return None
        with closing(host.session) as session:
            return worker_count(host.plan, session.candidate(host.plan.switch_sets[0]))
    return None
