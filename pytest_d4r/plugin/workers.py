"""`-n auto`."""

import os
from contextlib import closing

import pytest

from pytest_d4r.plugin import options
from pytest_d4r.plugin.run import usage_errors
from pytest_d4r.replay.capacity import worker_count
from pytest_d4r.replay.preparation import Preparation
from pytest_d4r.replay.rig import Rig
from pytest_d4r.settings import Settings


def auto_worker_count(config: pytest.Config) -> int | None:
    """None leaves the choice to xdist."""
    if config.getoption("collectonly") or os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None
    with (
        usage_errors(),
        closing(Rig(Settings.from_plain(config.rootpath, options.plain_settings(config)))) as rig,
    ):
        return worker_count(rig, Preparation(rig, "").device(None))
